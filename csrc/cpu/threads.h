// How the kernels use threads that someone else owns.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "core/matrix.h"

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
  TaskQueue(Index size, int shares) : runs_(shares) {
    for (int i = 0; i < shares; ++i) {
      runs_[i].next = size * i / shares;
      runs_[i].end = size * (i + 1) / shares;
    }
  }

  template <class Task>
  [[gnu::always_inline]] void drain(int worker, Task&& task) {
    for (std::size_t turn = 0; turn < runs_.size(); ++turn) {
      Run& run = runs_[(worker + turn) % runs_.size()];
      for (Index i; (i = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) task(i);
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<Index> next;
    Index end;
  };

  std::vector<Run> runs_;
};

}  // namespace flash::cpu
