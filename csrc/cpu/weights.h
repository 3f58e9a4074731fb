// A forward that also gives attention's weights, for callers who ask for them.
//
// A panel of queries keeps its tiles until its sums are known, and then adds them to the weights of
// the heads before it. No head's weights are ever stored whole.
#pragma once

#include "cpu/forward.h"

namespace flash::cpu {
namespace {

template <class Products>
class ForwardWithWeights : public Forward<Products> {
  using T = typename Products::T;
  using Base = Forward<Products>;
  using Base::problem_, Base::block_;

 public:
  ForwardWithWeights(const Problem& problem, WeightsSchedule& schedule,
                     const RunningBuffer<T>& splits, bool guarded)
      : Base(problem, schedule, splits, guarded),
        schedule_(schedule),
        kept_(problem.keys(), block_.queries),
        sums_(problem.keys(), block_.queries),
        maxima_(ceil_div(problem.keys(), kCell), block_.queries),
        tiles_(ceil_div(problem.keys(), kCell)) {}

  void run(Index index) {
    sums_.clear(problem_.keys());
    ForwardTask task;
    for (Index member = 0; member < schedule_.members(); ++member) {
      task = schedule_.task(schedule_.index_of(index, member));
      count_ = 0;
      const Running<T> running = this->own_sums();
      this->begin(schedule_.index_of(index, member), task, running);
      while (this->step(*this)) continue;
      this->write_results(task, running);
      for (Index t = 0; t < count_; ++t) add_tile(t, running);
    }
    write_weights(problem_.weights.at(task.head).block(task.queries));
  }

  // `step` calls these two for each tile.
  Rows<T> room_for(const Tile& tile) const {
    return kept_.from(tile.keys.begin, this->queries_of(tile).begin);
  }
  void keep(const Tile& tile, const T* max) {
    std::copy_n(max, round_up(tile.queries.size(), kLanes<T>), maxima_[count_]);
    tiles_[count_++] = tile;
  }

 private:
  // A tile holds exp(score - the maximum at that time). The sums have become their inverses.
  void add_tile(Index t, Running<T> running) {
    const Tile& tile = tiles_[t];
    const Range queries = this->queries_of(tile);
    const T share = T{1} / schedule_.members();
    Vec<T> factors[kPanel / kLanes<T>];
    for (Index i = 0; i < queries.size(); i += kLanes<T>) {
      const Vec<T> growth = load(maxima_[t] + i) - load(running.max + queries.begin + i);
      factors[i / kLanes<T>] =
          exp_nonpositive<T>(growth) * load(running.sum + queries.begin + i) * share;
    }
    for (Index j = tile.keys.begin; j < tile.keys.end; ++j) {
      const T* from = kept_[j] + queries.begin;
      T* to = sums_[j] + queries.begin;
      for (Index i = 0; i < queries.size(); i += kLanes<T>)
        store(to + i, load(to + i) + load(from + i) * factors[i / kLanes<T>]);
    }
  }

  void write_weights(const Matrix& out) const {
    for (Index i = 0; i < out.rows; i += kLanes<T>) {
      const Matrix some =
          sums_.from(0, i).matrix(out.cols, std::min<Index>(kLanes<T>, out.rows - i));
      for_each_column<T, T>(some, Rows<T>{out.row<T>(i), out.row_stride},
                            [](T* at, Vec<T> v, Index n) { store_as<T>(at, v, n); });
    }
  }

  const WeightsSchedule& schedule_;
  RowBuffer<T> kept_, sums_;  // one row for each key
  RowBuffer<T> maxima_;       // one row for each tile
  Scratch<Tile> tiles_;
  Index count_ = 0;
};

// Returns whether the result is finite.
template <class Products, class T = typename Products::T>
bool forward_with_weights(Problem problem, const Threads& threads, bool guarded) {
  problem.block = {kPanel, kKeysPerBlock};
  WeightsSchedule schedule(problem, threads);
  const RunningBuffer<T> no_splits(0, problem, schedule.block());
  return run_tasks<ForwardWithWeights<Products>>(schedule, threads, problem, schedule, no_splits,
                                                 guarded);
}

}  // namespace
}  // namespace flash::cpu
