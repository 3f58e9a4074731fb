// Cuts an attention problem into tasks, and orders those that write to the same memory.
#pragma once

#include <atomic>
#include <vector>

#include "core/tiles.h"
#include "cpu/threads.h"

namespace flash::cpu {

// A block of one head's queries, against all of that head's keys.
struct Task {
  Index head = 0;
  Range queries;
};

// What both passes settle before their threads start.
class Schedule {
 public:
  Schedule(const Problem& problem, const Threads& threads, BlockSize preferred);

  int workers() const { return workers_; }
  BlockSize block() const { return block_; }
  Index tasks() const { return problem_.heads * blocks_per_head_; }
  // A head's last queries come first: under the causal rule they take longest.
  Task task(Index index) const;
  TileClassifier classifier(Index head) const { return {problem_.band, masks_, head}; }

 protected:
  const Problem& problem_;
  int workers_;
  BlockSize block_;
  Index blocks_per_head_;
  MaskSummaries masks_;
};

// The tasks that share keys form a chain, which sums the key and value gradients.
struct BackwardTask : Task {
  bool opens_chain = true, closes_chain = true;
  Index lane = 0;  // chains in one lane never overlap, so they can share a buffer for the sums
  // The tasks that last wrote to the same key gradients and to the same mask gradients, or -1.
  std::array<Index, 1 + kMasks> after;
};

// Tasks add to shared gradients one block of keys at a time, each after its predecessors have left
// that block. The order of every sum is thus fixed, and no thread needs gradients of its own. A
// predecessor is always earlier in the queue, hence running or done, so waiting cannot deadlock.
class BackwardSchedule : public Schedule {
 public:
  BackwardSchedule(const Problem& problem, const Gradients& gradients, const Threads& threads,
                   BlockSize preferred);

  const BackwardTask& task(Index index) const { return tasks_[index]; }
  // Whether any task waits for another.
  bool ordered() const { return ordered_; }
  // How many lanes need a buffer, because the gradients' own type would round partial sums.
  Index buffered_lanes() const { return buffered_lanes_; }

  // Waits until the task's predecessors are done with the keys below `key_end`.
  void await_turn(Index task, Index key_end) const;
  void finish_turn(Index task, Index key_end);

 private:
  void list_tasks(const Operand& key_gradient);
  template <class Region>
  void order_by(int output, Index regions, Region region_of);

  std::vector<BackwardTask> tasks_;
  std::vector<std::atomic<Index>> progress_;
  Index buffered_lanes_ = 0;
  bool ordered_ = false;
};

}  // namespace flash::cpu
