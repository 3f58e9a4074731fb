// How the kernels use threads that someone else owns.
#pragma once

#include <atomic>
#include <functional>

#include "cpu/scratch.h"

namespace flash::cpu {

struct Threads {
  int count = 1;
  // Calls `worker(0)` to `worker(n - 1)`, side by side where it can, and waits for them.
  void (*run)(int n, const std::function<void(int)>& worker) = nullptr;

  // How many are worth waking for this many multiply-adds, or work that takes as long.
  int useful_for(double work) const {
    constexpr double kLeastWork = 1 << 16;
    return static_cast<int>(std::clamp<double>(work / kLeastWork, 1, count));
  }
};

// Hands out the indices [0, size), each once, from `shares` equal runs.
//
// A worker goes through a run of its own first, and then helps with the others. Its run is the part
// of the data that torch's operators give the same thread, so it is often still in that cache. With
// one share, tasks start in order.
class TaskQueue {
 public:
  TaskQueue(Index size, int shares) : runs_(shares), shares_(shares) {
    for (int i = 0; i < shares; ++i) {
      new (&runs_[i]) Run{size * i / shares, size * (i + 1) / shares};
    }
  }

  template <class Task>
  [[gnu::always_inline]] void drain(int worker, Task&& task) {
    for (int turn = 0; turn < shares_; ++turn) {
      Run& run = runs_[(worker + turn) % shares_];
      for (Index i; (i = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) task(i);
    }
  }

 private:
  struct alignas(kCacheLine) Run {
    std::atomic<Index> next;
    Index end;
  };

  Scratch<Run> runs_;
  int shares_;
};

}  // namespace flash::cpu
