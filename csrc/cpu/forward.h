// The forward pass: O = softmax(scale * Q K^T + mask) V, for one block of queries at a time.
#pragma once

#include "cpu/softmax.h"
#include "cpu/worker.h"

namespace flash::cpu {
namespace {

// For some queries, over the keys so far: the weighted sum of the values, the largest score, and
// the sum of the weights. A weight is exp(score - max).
template <class T>
struct Running {
  Rows<T> out;
  T *max, *sum;
};

// Room for the running sums of `count` blocks.
template <class T>
class RunningBuffer {
 public:
  RunningBuffer(Index count, const Problem& problem, BlockSize block)
      : queries_(block.queries),
        rows_(std::min(queries_, problem.queries())),
        out_(count * rows_, problem.value_width()),
        statistics_(2 * count * queries_) {}

  Running<T> operator[](Index i) const {
    return {out_.from(i * rows_), &statistics_[2 * i * queries_],
            &statistics_[(2 * i + 1) * queries_]};
  }

 private:
  Index queries_, rows_;
  RowBuffer<T> out_;
  Scratch<T> statistics_;
};

template <class Products>
class Forward : public Worker<Products> {
  using T = typename Products::T;
  using Base = Worker<Products>;
  using Base::products_, Base::dropout_, Base::values_, Base::value_, Base::guard_;

 public:
  // `splits` has room for every task's sums if the keys are split.
  Forward(const Problem& problem, ForwardSchedule& schedule, const RunningBuffer<T>& splits,
          bool guarded)
      : Base(problem, schedule, guarded),
        schedule_(schedule),
        splits_(splits),
        own_(schedule.splits() == 1, problem, block_) {}

  // A task is `begin`, then `step` until it returns false, and then `end`.
  void begin(Index index) {
    const ForwardTask task = schedule_.task(index);
    const Index splits = schedule_.splits();
    begin(index, task, splits == 1 ? own_[0] : splits_[task.block * splits + task.split]);
  }

  bool step() { return step(*this); }

  void end() {
    const ForwardTask& task = walk_.task;
    const Index splits = schedule_.splits(), first = task.block * splits;
    if (splits == 1) return write_results(task, own_[0]);
    if (!schedule_.finish_split(task)) return;
    for (Index s = 1; s < splits; ++s)
      merge(splits_[first], splits_[first + s], task.queries.size());
    write_results(task, splits_[first]);
  }

 protected:
  using Base::problem_, Base::block_;

  Running<T> own_sums() const { return own_[0]; }

  void begin(Index index, const ForwardTask& task, Running<T> running) {
    walk_ = {index, task.keys.begin, task, running, {running.out, problem_.value_width()}};
    this->start_task(task);
    start_sums(task, running);
  }

  // Takes one block of keys. `keeper` says where each tile's scores go, and is told when they have
  // become weights.
  template <class Keeper>
  bool step(Keeper& keeper) {
    const ForwardTask& task = walk_.task;
    if (walk_.next_key >= task.keys.end) {
      walk_.out.total(task.queries.size());
      return false;
    }
    const Range keys = task.keys.piece(walk_.next_key, block_.keys);
    const Running<T> running = walk_.running;
    walk_.next_key = keys.end;
    const std::span<Tile> tiles =
        this->start_keys(schedule_.classifier(task), keys, kForScores, kForSums);
    this->look_ahead(keys, [&] { prefetch_beyond(task, walk_.index + schedule_.bundle().heads); });
    for (const Tile& tile : tiles) {
      const Index i = tile.queries.begin - task.queries.begin;
      const Rows<T> scores = keeper.room_for(tile);
      this->compute_scores(tile, scores);
      alignas(kCacheLine) T decay[kPanel];
      dropout_.with_policy(tile, [&](auto keep) {
        online_softmax<T>(tile, scores, running.max + i, running.sum + i, decay, keep);
      });
      keeper.keep(tile, running.max + i);
      // O = decay * O + P V
      add_values(tile, scores, walk_.out.at(this->queries_of(tile), decay));
    }
    return true;
  }

  // It leaves the sums as the factors that turn exponentials into weights.
  void write_results(const Task& task, Running<T> running) {
    const Matrix state = problem_.state.at(task.head).block(task.queries);
    const Matrix lse = problem_.lse ? problem_.lse.at(task.head).block(task.queries) : Matrix{};
    for (Index i = 0; i < state.rows; ++i) {
      state.row<T>(i)[kStateMax] = running.max[i];
      state.row<T>(i)[kStateSum] = running.sum[i];
      if (lse) *lse.row<T>(i) = running.max[i] + std::log(running.sum[i]);
    }
    invert_sums<T>(running.sum, state.rows, problem_.dropout.gain());
    const auto factor = [factors = running.sum](Index i) { return factors[i]; };
    this->note_written(
        write_rows<T>(problem_.out.at(task.head).block(task.queries), running.out, factor));
    if (problem_.keeps_result()) {
      write_rows<T>(state.block({0, state.rows}, {kStateResult, state.cols}), running.out, factor);
    }
  }

 private:
  Rows<T> room_for(const Tile& tile) const { return this->tightest_rows(tile); }
  void keep(const Tile&, const T*) {}

  void add_values(const Tile& tile, Rows<T> weights, Into<T> out) {
    this->for_each_run(tile, values_, value_, kForSums, [&](Range staged, Index before) {
      const Matrix source = value_.opened(staged);
      const auto [values, rows] = guard_.finite_part({values_, staged}, source);
      products_.sum_over_keys(weights.from(before), tile.queries.size(), values, rows,
                              problem_.value_width(), before == 0 ? out : add_to(out.rows), true);
      guard_.add_rest(weights, source, out.rows, false);
    });
  }

  // What the end of a task writes, and what the start of the likely next one reads.
  void prefetch_beyond(const Task& task, Index next_index) {
    if (next_index < schedule_.tasks()) {
      const Task next = schedule_.task(next_index);
      this->prefetch_keys(next, next.keys.begin);
      this->prefetch(problem_.query, next, next.queries);
    }
    this->prefetch(problem_.out, task, task.queries);
  }

  // A sink is a first key whose value is zero.
  void start_sums(const ForwardTask& task, Running<T> running) const {
    for (Index i = 0; i < task.queries.size(); i += kLanes<T>) {
      store(running.max + i, splat(kNoMaximum<T>));
      store(running.sum + i, Vec<T>{});
    }
    if (!problem_.sinks || task.split > 0) return;
    const Matrix sinks = problem_.sinks.at(task.head).block(task.queries);
    for (Index i = 0; i < sinks.rows; ++i) {
      if (*sinks.row<T>(i) == -kInfinity<T>) continue;
      running.max[i] = *sinks.row<T>(i);
      running.sum[i] = 1 + (running.max[i] - running.max[i]);  // NaN for a sink that is not finite
    }
  }

  void merge(Running<T> into, Running<T> other, Index queries) const {
    for (Index i = 0; i < queries; ++i) {
      const T max = std::max(into.max[i], other.max[i]);
      const T ours = std::exp(into.max[i] - max), theirs = std::exp(other.max[i] - max);
      into.max[i] = max;
      into.sum[i] = ours * into.sum[i] + theirs * other.sum[i];
      for (Index d = 0; d < problem_.value_width(); d += kLanes<T>) {
        store(into.out[i] + d, ours * load(into.out[i] + d) + theirs * load(other.out[i] + d));
      }
    }
  }

  ForwardSchedule& schedule_;
  const RunningBuffer<T>& splits_;
  RunningBuffer<T> own_;
  struct {
    Index index, next_key;
    ForwardTask task;
    Running<T> running;
    Sums<T> out;
  } walk_{};
};

// Runs the tasks of a bundle's heads in step.
template <class Products, class T = typename Products::T>
class BundledForward {
  using Member = Forward<Products>;

 public:
  using Unit = typename Member::Unit;

  BundledForward(const Problem& problem, ForwardSchedule& schedule, const RunningBuffer<T>& splits,
                 bool guarded) {
    members_.reserve(schedule.bundle().heads);
    for (Index m = 0; m < schedule.bundle().heads; ++m)
      members_.emplace_back(problem, schedule, splits, guarded);
  }

  void run(Index bundle) {
    Index index = bundle * members_.size();
    for (Member& member : members_) member.begin(index++);
    for (bool goes_on = true; std::exchange(goes_on, false);) {
      for (Member& member : members_) goes_on |= member.step();
    }
    for (Member& member : members_) member.end();
  }

  Index scores_computed() const {
    Index total = 0;
    for (const Member& member : members_) total += member.scores_computed();
    return total;
  }
  bool wrote_finite() const { return std::ranges::all_of(members_, &Member::wrote_finite); }

 private:
  std::vector<Member> members_;
};

// Returns whether the result is finite.
template <class Products, class T = typename Products::T>
bool forward(const Problem& problem, const Threads& threads, bool guarded) {
  const bool streams = problem.longest(false) < kCell;  // reads each value once
  ForwardSchedule schedule(problem, threads, streams ? kMostKeysPerBlock : kKeysPerBlock);
  counters().bundled_calls += schedule.bundle().heads > 1;
  const RunningBuffer<T> splits(schedule.splits() > 1 ? schedule.tasks() : 0, problem,
                                schedule.block());
  return run_tasks<BundledForward<Products>>(schedule, threads, problem, schedule, splits, guarded);
}

}  // namespace
}  // namespace flash::cpu
