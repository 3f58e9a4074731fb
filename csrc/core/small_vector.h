// A vector that allocates only past a few elements. Small calls would otherwise spend much of their
// time in malloc.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <vector>

namespace flash {

template <class T, std::size_t kInline>
class SmallVector {
 public:
  SmallVector() = default;
  explicit SmallVector(std::size_t size) { resize(size); }
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  SmallVector(const T* first, const T* last) {
    while (first != last) push_back(*first++);
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return size_ > kInline ? spilled_.data() : inline_.data(); }
  const T* data() const { return size_ > kInline ? spilled_.data() : inline_.data(); }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }
  T& back() { return end()[-1]; }
  const T& back() const { return end()[-1]; }

  void push_back(const T& value) {
    if (size_ < kInline) {
      inline_[size_] = value;
    } else {
      if (size_ == kInline) spilled_.assign(inline_.begin(), inline_.end());
      spilled_.push_back(value);
    }
    ++size_;
  }
  // It only grows.
  void resize(std::size_t size, const T& value = {}) {
    while (size_ < size) push_back(value);
  }

  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }

 private:
  std::size_t size_ = 0;
  std::array<T, kInline> inline_{};
  std::vector<T> spilled_;
};

}  // namespace flash
