// Working memory, allocated before threads start so that a failure is an ordinary exception.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/matrix.h"

namespace flash::cpu {

constexpr Index kCacheLine = 64;
constexpr Index kLastLevelBytes = 16 << 20;  // of a typical cache

// What lies unused between two threads' scratch. A core's prefetcher reads on past the end of a
// buffer, and would take from another core the lines that this is writing.
constexpr Index kGapBytes = 4096;

// Under the sanitizers, each buffer is an allocation of its own size, and starts as NaN.
#ifdef FLASH_POISON_SCRATCH
constexpr bool kPoisonsScratch = true;
#else
constexpr bool kPoisonsScratch = false;
#endif

// Uninitialised bytes from the heap, which start on a cache line.
class Allocation {
 public:
  Allocation() = default;
  // Aligned by hand: glibc's aligned allocation is several times slower, and fragments the heap.
  explicit Allocation(Index bytes) : memory_(new (std::nothrow) char[bytes + kCacheLine]) {
    if (!memory_) {
      throw std::runtime_error("flash_ext: not enough memory for " + std::to_string(bytes >> 20) +
                               " MiB of scratch");
    }
    if (kPoisonsScratch) std::memset(data(), 0xFF, bytes);  // NaN in every floating-point type
  }

  char* data() const { return memory_.get() + -std::uintptr_t(memory_.get()) % kCacheLine; }

 private:
  std::unique_ptr<char[]> memory_;
};

// While one lives, its thread's scratch comes from it, one buffer after the other. That keeps each
// worker's buffers together, and a small problem out of malloc.
class Arena {
 public:
  Arena() { current_ = kPoisonsScratch ? nullptr : this; }
  ~Arena() { current_ = nullptr; }

  // Null if there is no arena.
  static char* take(Index bytes) {
    Arena* arena = current_;
    if (!arena) return nullptr;
    if (bytes > arena->left_) {
      arena->left_ = std::max(bytes, kChunkBytes);
      arena->next_ = arena->chunks_.emplace_back(arena->left_ + 2 * kGapBytes).data() + kGapBytes;
    }
    arena->left_ -= bytes;
    return std::exchange(arena->next_, arena->next_ + bytes);
  }

 private:
  static constexpr Index kChunkBytes = 96 << 10;
  static inline thread_local Arena* current_ = nullptr;

  alignas(kCacheLine) char first_[48 << 10];
  char* next_ = first_;
  Index left_ = sizeof first_;
  std::vector<Allocation> chunks_;
};

// Uninitialised elements on cache lines of their own.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index size) {
    if (size == 0) return;
    const Index bytes = round_up(size * sizeof(T), kCacheLine);
    char* taken = Arena::take(bytes);
    data_ = reinterpret_cast<T*>(taken ? taken : (own_ = Allocation(bytes)).data());
  }

  T* data() const { return data_; }
  T& operator[](Index index) const { return data_[index]; }

 private:
  Allocation own_;
  T* data_ = nullptr;
};

// One `Worker(arguments...)` for each thread.
template <class Worker, class... Arguments>
std::vector<Worker> make_workers(Index count, Arguments&... arguments) {
  std::vector<Worker> workers;
  workers.reserve(count);
  for (Index w = 0; w < count; ++w) {
    workers.emplace_back(arguments...);
    if (count > 1) Arena::take(kGapBytes);
  }
  return workers;
}

}  // namespace flash::cpu
