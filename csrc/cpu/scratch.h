// Working memory, allocated before threads start so that a failure is an ordinary exception.
#pragma once

#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "core/matrix.h"

namespace flash::cpu {

constexpr Index kCacheLine = 64;

// Uninitialised elements on cache lines of their own.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index size) {
    if (size == 0) return;
    const std::size_t bytes = round_up(size * sizeof(T), kCacheLine);
    std::size_t room = bytes + kCacheLine;
    // Aligned by hand: glibc's aligned allocation is several times slower, and fragments the heap.
    memory_.reset(new (std::nothrow) char[room]);
    if (!memory_) {
      throw std::runtime_error("flash_ext: not enough memory for " + std::to_string(room >> 20) +
                               " MiB of scratch");
    }
    void* start = memory_.get();
    data_ = static_cast<T*>(std::align(kCacheLine, bytes, start, room));
#ifdef FLASH_POISON_SCRATCH
    std::memset(start, 0xFF, bytes);  // NaN in every floating-point type
#endif
  }

  T* data() const { return data_; }
  T& operator[](Index index) const { return data_[index]; }

 private:
  std::unique_ptr<char[]> memory_;
  T* data_ = nullptr;
};

}  // namespace flash::cpu
