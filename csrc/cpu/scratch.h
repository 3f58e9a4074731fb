// Working memory, allocated before threads start so that a failure is an ordinary exception.
#pragma once

#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/matrix.h"

namespace flash::cpu {

constexpr Index kCacheLine = 64;

// While one lives, its thread's scratch comes from it for as long as that fits. A small problem
// would otherwise spend more time in malloc than on its arithmetic.
class Arena {
 public:
  Arena() { current_ = this; }
  ~Arena() { current_ = nullptr; }

  // Null if there is no room.
  static void* take(std::size_t bytes) {
    Arena* arena = current_;
    if (!arena || bytes > kBytes - arena->used_) return nullptr;
    return arena->bytes_ + std::exchange(arena->used_, arena->used_ + bytes);
  }

 private:
#ifdef FLASH_POISON_SCRATCH
  static constexpr std::size_t kBytes = 1;  // so that the sanitizer knows each buffer's bounds
#else
  static constexpr std::size_t kBytes = 48 << 10;
#endif
  static inline thread_local Arena* current_ = nullptr;

  alignas(kCacheLine) char bytes_[kBytes];
  std::size_t used_ = 0;
};

// Uninitialised elements on cache lines of their own.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index size) {
    if (size == 0) return;
    const std::size_t bytes = round_up(size * sizeof(T), kCacheLine);
    if ((data_ = static_cast<T*>(Arena::take(bytes)))) return;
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
