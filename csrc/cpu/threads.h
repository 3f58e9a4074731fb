// How the kernels use threads that someone else owns.
#pragma once

#include <atomic>
#include <functional>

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

// Hands out the indices [0, size) in order, each once.
class TaskQueue {
 public:
  // A worker takes `batch` indices at a time.
  TaskQueue(Index size, Index batch) : all_{0, size}, batch_(batch) {}

  // Batches that spare tiny tasks the shared counter, and still even out at the end.
  static Index batch_for(Index size, int workers) {
    return std::max<Index>(1, size / (Index{32} * workers));
  }

  Range take() { return all_.piece(next_.fetch_add(batch_, std::memory_order_relaxed), batch_); }

  template <class Task>
  [[gnu::always_inline]] void drain(Task&& task) {
    for (Range batch = take(); !batch.empty(); batch = take()) {
      for (Index i = batch.begin; i < batch.end; ++i) task(i);
    }
  }

 private:
  Range all_;
  Index batch_;
  alignas(64) std::atomic<Index> next_{0};
};

}  // namespace flash::cpu
