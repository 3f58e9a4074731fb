// Cuts an attention problem into tasks, and orders those that write to the same memory.
#pragma once

#include <atomic>
#include <vector>

#include "core/tiles.h"
#include "cpu/threads.h"

namespace flash::cpu {

// A block of one head's queries, against the keys that they can see.
struct Task {
  Index head = 0;
  const Sequence* sequence = nullptr;
  Range queries, keys;
};

// Consecutive heads whose keys lie side by side, token by token, as in most caches. One of them
// alone would read memory in short pieces. So they take turns at each block of keys, and each
// fetches ahead some whole tokens for all.
struct Bundle {
  Index heads = 1, key_heads = 1;
};

// What both passes settle before their threads start.
class Schedule {
 public:
  int workers() const { return workers_; }
  BlockSize block() const { return block_; }
  Bundle bundle() const { return bundle_; }
  Index tasks() const { return problem_.heads * std::ssize(blocks_) * splits_; }
  // What workers take from the queue: each is a run of consecutive tasks.
  Index batches() const { return tasks() / tasks_per_batch_; }
  double input_bytes() const;
  bool gains_by_prefetching() const;
  // Whether any task waits for an earlier one.
  bool ordered() const { return ordered_; }
  TileClassifier classifier(const Task& task) const {
    return {task.sequence->band, masks_, task.head};
  }

 protected:
  Schedule(const Problem& problem, const Threads& threads, Index keys_per_block);
  Task task_of(const Task& block, Index head) const;
  bool fits_in_cache() const;

  const Problem& problem_;
  int workers_;
  BlockSize block_;
  std::vector<Task> blocks_;  // of any one head, the longest first
  Index splits_ = 1, tasks_per_batch_ = 1;
  Bundle bundle_;
  MaskSummaries masks_;
  bool ordered_ = false;
};

// One of the `splits()` tasks between which a block's keys are divided.
struct ForwardTask : Task {
  Index block = 0, split = 0;  // the block's number counts through all heads
};

// With few queries, the keys are split: to occupy every worker, and into pieces that stay in the
// cache while the heads of a group take their turns.
class ForwardSchedule : public Schedule {
 public:
  ForwardSchedule(const Problem& problem, const Threads& threads, Index keys_per_block);

  Index splits() const { return splits_; }
  ForwardTask task(Index index) const;
  // Whether this was the last split of its block to finish. All their writes are then visible.
  bool finish_split(const ForwardTask& task);

 private:
  void choose_bundle();

  Index group_ = 1;
  std::vector<std::atomic<Index>> finished_;
};

// A batch is a block of queries, for all the consecutive heads that share their weights.
class WeightsSchedule : public ForwardSchedule {
 public:
  WeightsSchedule(const Problem& problem, const Threads& threads)
      : ForwardSchedule(problem, threads, problem.block.keys) {
    tasks_per_batch_ = problem.weights.run_of_heads(problem.heads);
    workers_ = static_cast<int>(std::min<Index>(batches(), workers_));
  }

  Index members() const { return tasks_per_batch_; }
  // The forward's task for one of those heads.
  Index index_of(Index index, Index member) const {
    const Index blocks = std::ssize(blocks_);
    return (index / blocks * members() + member) * blocks + index % blocks;
  }
};

// The tasks that share keys form a chain, which sums the key and value gradients.
struct BackwardTask : Task {
  Index chain = 0, link = 0;
  bool closes_chain = true;
  Index lane = 0;  // chains in one lane never overlap, so they can share a buffer for the sums
  // The tasks that last wrote to the same key gradients and to the same bias gradients, or -1.
  std::array<Index, 1 + kBiases> after;

  bool opens_chain() const { return link == 0; }
};

// Tasks add to shared gradients one block of keys at a time, each after its predecessors have left
// that block. The order of every sum is thus fixed, and no thread needs gradients of its own. A
// predecessor is always earlier in the queue, hence running or done, so waiting cannot deadlock.
class BackwardSchedule : public Schedule {
 public:
  static constexpr Index kAllKeys = INT64_MAX;

  BackwardSchedule(const Problem& problem, const Gradients& gradients, const Threads& threads,
                   Index keys_per_block);

  const BackwardTask& task(Index index) const { return tasks_[index]; }
  // How many lanes need a buffer, because the gradients' own type would round partial sums.
  Index buffered_lanes() const { return buffered_lanes_; }
  Index longest_keys() const { return longest_keys_; }

  // Waits until the task's predecessors are done with the keys below `key_end`.
  void await_turn(Index task, Index key_end) const;
  void finish_turn(Index task, Index key_end);

 private:
  void list_tasks(const Operand& key_gradient);
  template <class Region>
  void order_by(int output, Index regions, Region region_of);

  std::vector<BackwardTask> tasks_;
  std::vector<std::atomic<Index>> progress_;
  Index chains_, buffered_lanes_ = 0, longest_keys_ = 0;
};

}  // namespace flash::cpu
