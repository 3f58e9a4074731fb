// What the forward and the backward share: a thread's scratch, and its walk over tiles of scores.
#pragma once

#include "cpu/dropout.h"
#include "cpu/guard.h"
#include "cpu/key_rows.h"
#include "cpu/matmul/sums.h"
#include "cpu/score_options.h"

namespace flash::cpu {
namespace {

// Longer sums repay a register tile's start and end. Narrow tiles pass over a block of values many
// times, so there it has to stay in the first-level cache.
constexpr Index kMostKeysPerBlock = 192, kKeysPerBlock = kHasWideTiles ? kMostKeysPerBlock : 128;

template <class Products>
class Worker {
  using T = typename Products::T;

 public:
  using Unit = typename Products::Unit;

  Index scores_computed() const { return scores_computed_; }
  bool wrote_finite() const { return std::isfinite(sum_lanes<T>(load(written_))); }

 protected:
  Worker(const Problem& problem, const Schedule& schedule, bool guarded)
      : problem_(problem),
        block_(schedule.block()),
        products_(block_, {problem.dtype(), schedule.input_bytes()}),
        dropout_(problem.dropout, block_.keys),
        scores_(block_.keys, std::min(block_.queries, kPanel)),
        keys_(block_.keys, problem.key_width()),
        values_(block_.keys, problem.value_width()),
        guard_(guarded, problem, block_),
        key_(problem.key, problem.pages, block_.keys),
        value_(problem.value, problem.pages, block_.keys),
        queries_(block_.queries, problem.key_width()),
        tiles_(TileClassifier::capacity(block_)),
        bundle_(schedule.bundle()),
        prefetches_(schedule.gains_by_prefetching()) {}

  void start_task(const Task& task) {
    task_ = task;
    nears_end_ = false;
    products_.lookahead.expect_reuse(std::min(partners(), block_.keys));
    key_.start_head(task.head);
    value_.start_head(task.head);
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
    first_key_ = used.begin;
    // A few queries are bound by memory, and cannot afford a copy that joins the pages.
    reads_runs_ = problem_.pages.size >= kCell / 2 && !Products::kRoundsTiles && !guard_.is_on() &&
                  partners() <= kCell;
    if (!reads_runs_) {
      keys_.stage(key_.open(used), key_use, partners());
      values_.stage(value_.open(used), value_use, partners());
    }
    dropout_.start_keys(used);
    return tiles;
  }

  // Fetches the next block of keys during this one. Once the task nears its end, `beyond` may add
  // what comes after it, which is fetched when there is time.
  template <class Beyond>
  void look_ahead(Range keys, Beyond beyond) {
    constexpr Index kNear = 512;
    if (!prefetches_) return;
    Lookahead& lookahead = products_.lookahead;
    lookahead.clear(nears_end_);
    if (!nears_end_ && task_.keys.end - keys.begin <= kNear) {
      nears_end_ = true;
      beyond();
      lookahead.pin();
    }
    prefetch_keys(task_, keys.end);
  }

  void prefetch(const Operand& operand, const Task& task, Range rows) {
    if (prefetches_ && !rows.empty()) products_.lookahead.add(operand.at(task.head).block(rows));
  }
  void prefetch_keys(const Task& task, Index first) {
    const Index member = task.head % bundle_.heads, share = ceil_div(block_.keys, bundle_.heads);
    const Range keys = task.keys.piece(first, block_.keys).piece(first + member * share, share);
    if (!prefetches_ || keys.empty()) return;
    for (const Operand* operand : {&problem_.value, &problem_.key}) {
      Matrix all = operand->at(task.head - member);
      all.cols *= bundle_.key_heads;
      const auto add = [&](Range rows, Index) { products_.lookahead.add(all.block(rows)); };
      problem_.pages ? problem_.pages.for_each_run(keys, add) : add(keys, 0);
    }
  }

  // How many queries meet each block of keys.
  Index partners() const { return std::min(task_.sequence->queries.size(), block_.queries); }

  // Calls `multiply(rows of the block, how many of the tile's keys come before them)`, once if the
  // block is staged. Otherwise it stages each run of a paged cache in turn, where it lies.
  template <class Multiply>
  void for_each_run(const Tile& tile, typename Products::Block& block, const KeyRows& source,
                    Use use, Multiply multiply) {
    if (!reads_runs_) return multiply(keys_of(tile), 0);
    problem_.pages.for_each_run(tile.keys, [&](Range rows, Index before) {
      block.stage(source.all().block(rows), use, partners());
      multiply({0, rows.size()}, before);
    });
  }

  // A tile's keys and queries, counted from the first that are staged.
  Range keys_of(const Tile& tile) const { return tile.keys.shifted(-first_key_); }
  Range queries_of(const Tile& tile) const { return tile.queries.shifted(-task_.queries.begin); }

  // Room for a tile's scores. Those of very few queries are packed, several keys to a vector,
  // unless something has to be applied to them key by key.
  Rows<T> tightest_rows(const Tile& tile) const {
    const bool packed = queries_.can_pack(tile.queries.size()) && !problem_.softcap &&
                        !problem_.slopes && !problem_.dropout &&
                        is_all_visible(task_.sequence->band, tile);
    return {scores_.data, packed ? tile.queries.size() : scores_.stride};
  }

  // The tile's scaled and masked scores. `cap_slopes`, if given, gets the soft cap's derivative.
  void compute_scores(const Tile& tile, Rows<T> scores, Rows<T> cap_slopes = {}) {
    if (tile.queries.size() >= kCell) prefetch_masks(tile);
    for_each_run(tile, keys_, key_, kForScores, [&](Range rows, Index before) {
      products_.scores(keys_, rows, queries_, queries_of(tile), scores.from(before));
    });
    if (problem_.softcap) apply_softcap<T>(problem_.softcap, tile, scores, cap_slopes);
    if (problem_.slopes) {
      const Matrix slopes = problem_.slopes.at(task_.head).block(tile.queries);
      apply_alibi<T>(slopes, task_.sequence->band, tile, scores);
    }
    apply_masks<T>(problem_, task_, tile, scores);
    guard_.start_tile(problem_, task_, tile, scores);
    scores_computed_ += tile.queries.size() * tile.keys.size();
  }

  // Takes what `write_rows` returns.
  void note_written(Vec<T> sum) { store(written_, load(written_) + sum); }

  char apart_[kGapBytes];  // from the previous worker
  const Problem& problem_;
  BlockSize block_;
  Products products_;
  WeightDropout<T> dropout_;
  RowBuffer<T> scores_;
  typename Products::Block keys_, values_;
  Guard<Products> guard_;
  KeyRows key_, value_;

 private:
  // A tile reads a short piece of each row of a mask, which no core foresees.
  void prefetch_masks(const Tile& tile) {
    for (int m = problem_.block_map ? 1 : 0; m < kMasks; ++m) {
      if (tile.masked[m].empty() || problem_.masks[m].layout().row_stride == 0) continue;
      products_.lookahead.add(problem_.masks[m].at(task_.head).block(tile.queries, tile.masked[m]));
    }
  }

  typename Products::QueryBlock queries_;
  Scratch<Tile> tiles_;
  Bundle bundle_;
  bool prefetches_, nears_end_ = false, reads_runs_ = false;
  Task task_;
  T written_[kLanes<T>] = {};
  Index first_key_ = 0, scores_computed_ = 0;
};

// Runs all tasks of a schedule, on one `Pass(arguments...)` per worker. Returns whether their
// results are finite.
template <class Pass, class Tasks, class... Arguments>
bool run_tasks(const Tasks& schedule, const Threads& threads, Arguments&... arguments) {
  std::vector<Pass> passes = make_workers<Pass>(schedule.workers(), arguments...);
  TaskQueue queue(schedule.batches(), schedule.ordered() ? 1 : schedule.workers());
  threads.run(schedule.workers(), [&](int worker) {
    [[maybe_unused]] const FlushDenormals flush;
    [[maybe_unused]] const typename Pass::Unit unit;
    queue.drain(worker, [&](Index batch) { passes[worker].run(batch); });
  });
  for (const Pass& pass : passes) counters().scores += pass.scores_computed();
  counters().workers += schedule.workers();
  return std::ranges::all_of(passes, &Pass::wrote_finite);
}

}  // namespace
}  // namespace flash::cpu
