// What the forward and the backward share: a thread's scratch, and its walk over tiles of scores.
#pragma once

#include "cpu/dropout.h"
#include "cpu/mask.h"
#include "cpu/matmul/products.h"
#include "cpu/matmul/sums.h"
#include "cpu/score_options.h"

namespace flash::cpu {
namespace {

// Longer sums repay a register tile's start and end, and this is a multiple of every tile's height.
constexpr Index kKeysPerBlock = 192;

template <class Products>
class Worker {
  using T = typename Products::T;

 public:
  using Unit = typename Products::Unit;

  Index scores_computed() const { return scores_computed_; }

 protected:
  Worker(const Problem& problem, BlockSize block)
      : problem_(problem),
        block_(block),
        products_(block),
        dropout_(problem.dropout, block.keys),
        scores_(block.keys, std::min(block.queries, kPanel)),
        keys_(block.keys, problem.key_width()),
        values_(block.keys, problem.value_width()),
        queries_(block.queries, problem.key_width()),
        tiles_(TileClassifier::capacity(block)) {}

  void start_task(const Task& task) {
    task_ = task;
    beyond_ = -1;
    key_ = problem_.key.at(task.head);
    value_ = problem_.value.at(task.head);
    queries_.pack(problem_.query.at(task.head).block(task.queries), problem_.scale,
                  task.sequence->queries.size());
    dropout_.start_head(task.head);
  }

  // The tiles to compute in this block of keys. If there are any, the block is made ready.
  std::span<Tile> start_keys(const TileClassifier& classifier, Range keys, Use key_use,
                             Use value_use) {
    const std::span<Tile> tiles = classifier.cover(task_.queries, keys, tiles_.data());
    Range used;
    for (const Tile& tile : tiles) used = used.hull(tile.keys);
    if (used.empty()) return tiles;
    const Index queries = std::min(task_.sequence->queries.size(), block_.queries);
    first_key_ = used.begin;
    keys_.stage(key_.block(used), key_use, queries);
    values_.stage(value_.block(used), value_use, queries);
    dropout_.start_keys(used);
    return tiles;
  }

  // Fetches the next block of keys during this one. Once the task nears its end, `beyond` may add
  // what comes after it, which is fetched when there is time.
  template <class Beyond>
  void look_ahead(Range keys, Beyond beyond) {
    constexpr Index kNear = 512;
    Lookahead& lookahead = products_.lookahead;
    if (beyond_ < 0) lookahead.clear();
    if (beyond_ < 0 && task_.keys.end - keys.begin <= kNear) {
      beyond();
      beyond_ = lookahead.size();
    }
    if (beyond_ >= 0) lookahead.clear(beyond_), beyond_ = lookahead.size();
    prefetch_keys(task_, keys.end);
  }

  void prefetch(const Operand& operand, const Task& task, Range rows) {
    if (!rows.empty()) products_.lookahead.add(operand.at(task.head).block(rows));
  }
  void prefetch_keys(const Task& task, Index first) {
    for (const Operand* operand : {&problem_.key, &problem_.value})
      prefetch(*operand, task, task.keys.piece(first, block_.keys));
  }

  // A tile's keys and queries, counted from the first that are staged.
  Range keys_of(const Tile& tile) const { return tile.keys.shifted(-first_key_); }
  Range queries_of(const Tile& tile) const { return tile.queries.shifted(-task_.queries.begin); }

  // Leaves the tile's scaled and masked scores in `scores_`, and the soft cap's derivative in
  // `cap_slopes` if given.
  void compute_scores(const Tile& tile, Rows<T> cap_slopes = {}) {
    products_.scores(keys_, keys_of(tile), queries_, queries_of(tile), scores_);
    if (problem_.softcap) apply_softcap<T>(problem_.softcap, tile, scores_, cap_slopes);
    if (problem_.slopes) {
      const Matrix slopes = problem_.slopes.at(task_.head).block(tile.queries);
      apply_alibi<T>(slopes, task_.sequence->band, tile, scores_);
    }
    apply_masks<T>(problem_, task_, tile, scores_);
    scores_computed_ += tile.queries.size() * tile.keys.size();
  }

  char apart_[kCacheLine];  // from the previous worker. Aligning instead would slow malloc down
  const Problem& problem_;
  BlockSize block_;
  Products products_;
  WeightDropout<T> dropout_;
  RowBuffer<T> scores_;
  typename Products::Block keys_, values_;

 private:
  typename Products::QueryBlock queries_;
  Scratch<Tile> tiles_;
  Task task_;
  Matrix key_, value_;
  Index first_key_ = 0, beyond_ = -1, scores_computed_ = 0;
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
    [[maybe_unused]] const typename Pass::Unit unit;
    queue.drain(worker, [&](Index task) { passes[worker].run(task); });
  });
  for (const Pass& pass : passes) counters().scores += pass.scores_computed();
  counters().workers += schedule.workers();
}

}  // namespace
}  // namespace flash::cpu
