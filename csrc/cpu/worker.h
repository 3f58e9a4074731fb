// What the forward and the backward share: a thread's scratch, and its walk over tiles of scores.
#pragma once

#include "cpu/dropout.h"
#include "cpu/mask.h"
#include "cpu/query_block.h"
#include "cpu/score_options.h"

namespace flash::cpu {
namespace {

inline Index tune(const char* n, Index d) {
  auto* e = getenv(n);
  return e ? atoi(e) : d;
}

template <class T>
class alignas(kCacheLine) Worker {
 public:
  Index scores_computed() const { return scores_computed_; }

 protected:
  Worker(const Problem& problem, BlockSize block)
      : problem_(problem),
        block_(block),
        dropout_(problem.dropout, block.keys),
        scores_(block.keys, std::min(block.queries, kPanel)),
        queries_(block.queries, problem.key_width()),
        key_buffer_(block.keys, problem.key_width()),
        value_buffer_(block.keys, problem.value_width()),
        tiles_(TileClassifier::capacity(block)) {}

  void start_task(const Task& task) {
    task_ = task;
    key_ = problem_.key.at(task.head);
    value_ = problem_.value.at(task.head);
    queries_.pack(problem_.query.at(task.head), task, problem_.scale);
    dropout_.start_head(task.head);
  }

  // The tiles to compute in this block of keys. If there are any, the block is made ready.
  std::span<Tile> start_keys(const TileClassifier& classifier, Range keys) {
    const std::span<Tile> tiles = classifier.cover(task_.queries, keys, tiles_.data());
    Range used;
    for (const Tile& tile : tiles) used = used.hull(tile.keys);
    if (used.empty()) return tiles;
    const bool reused = task_.queries.size() > kCell;
    first_key_ = used.begin;
    keys_ = stage<T>(key_.block(used), key_buffer_, reused);
    values_ = stage<T>(value_.block(used), value_buffer_, reused);
    dropout_.start_keys(used);
    return tiles;
  }

  Rows<T> keys_of(const Tile& tile) const { return keys_.from(tile.keys.begin - first_key_); }
  Rows<T> values_of(const Tile& tile) const { return values_.from(tile.keys.begin - first_key_); }

  // Leaves the tile's scaled and masked scores in `scores_`, and the soft cap's derivative in
  // `cap_slopes` if given.
  void compute_scores(const Tile& tile, Rows<T> cap_slopes = {}) {
    queries_.multiply(keys_of(tile), tile, scores_);
    if (problem_.softcap) apply_softcap<T>(problem_.softcap, tile, scores_, cap_slopes);
    if (problem_.slopes) {
      const Matrix slopes = problem_.slopes.at(task_.head).block(tile.queries);
      apply_alibi<T>(slopes, task_.sequence->band, tile, scores_);
    }
    apply_masks<T>(problem_, task_, tile, scores_);
    scores_computed_ += tile.queries.size() * tile.keys.size();
  }

  const Problem& problem_;
  BlockSize block_;
  WeightDropout<T> dropout_;
  RowBuffer<T> scores_;

 private:
  QueryBlock<T> queries_;
  RowBuffer<T> key_buffer_, value_buffer_;
  Scratch<Tile> tiles_;
  Task task_;
  Matrix key_, value_;
  Rows<T> keys_, values_;
  Index first_key_ = 0, scores_computed_ = 0;
};

// Runs all tasks of a schedule, on one `Pass(arguments...)` per worker.
template <class Pass, class... Arguments>
void run_tasks(const Schedule& schedule, const Threads& threads, Arguments&... arguments) {
  std::vector<Pass> passes;
  passes.reserve(schedule.workers());
  for (int w = 0; w < schedule.workers(); ++w) passes.emplace_back(arguments...);
  TaskQueue queue(schedule.tasks(), schedule.ordered() ? 1 : schedule.workers());
  threads.run(schedule.workers(), [&](int worker) {
    [[maybe_unused]] const FlushDenormals flush;
    queue.drain(worker, [&](Index task) { passes[worker].run(task); });
  });
  for (const Pass& pass : passes) counters().scores += pass.scores_computed();
  counters().workers += schedule.workers();
}

}  // namespace
}  // namespace flash::cpu
