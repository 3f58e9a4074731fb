// Attention's weights, for callers who ask for them. They are recomputed from the forward's state.
#pragma once

#include "cpu/softmax.h"
#include "cpu/worker.h"

namespace flash::cpu {
namespace {

template <class Products>
class Weights : public Worker<Products> {
  using T = typename Products::T;
  using Base = Worker<Products>;
  using Base::problem_, Base::block_, Base::dropout_, Base::scores_;

 public:
  Weights(const Problem& problem, const Operand& weights, const WeightsSchedule& schedule)
      : Base(problem, schedule, false),
        weights_(weights),
        schedule_(schedule),
        sums_(problem.keys(), block_.queries),
        max_(block_.queries),
        factors_(block_.queries) {}

  void run(Index index) {
    const Task first = schedule_.task(index, 0);
    sums_.clear(problem_.keys());
    for (Index member = 0; member < schedule_.members(); ++member)
      add_head(schedule_.task(index, member));
    const Matrix out = weights_.at(first.head).block(first.queries);
    for (Index j = 0; j < out.cols; j += kKeysPerBlock) {
      const Range keys = Range{0, out.cols}.piece(j, kKeysPerBlock);
      for_each_column<T, T>(sums_.from(j).matrix(keys.size(), out.rows),
                            [&](Index query, Index key, Vec<T> v) {
                              store_as<T>(out.row<T>(query) + j + key, v, keys.size() - key);
                            });
    }
  }

 private:
  void add_head(const Task& task) {
    const TileClassifier classifier = schedule_.classifier(task);
    this->start_task(task);
    load_state<T>(problem_.state.at(task.head).block(task.queries), max_.data(), factors_.data(),
                  problem_.dropout.gain() / schedule_.members());
    for (Index j = task.keys.begin; j < task.keys.end; j += block_.keys) {
      const Range keys = task.keys.piece(j, block_.keys);
      for (const Tile& tile : this->start_keys(classifier, keys, kForScores, kForScores)) {
        const Index i = this->queries_of(tile).begin;
        this->compute_scores(tile, scores_);
        dropout_.with_policy(tile, [&](auto keep) {
          add_weights<T>(tile, scores_, &max_[i], &factors_[i], keep,
                         sums_.from(tile.keys.begin, i));
        });
      }
    }
  }

  const Operand& weights_;
  const WeightsSchedule& schedule_;
  RowBuffer<T> sums_;  // one row for each key
  Scratch<T> max_, factors_;
};

template <class Products>
void weights(Problem problem, const Operand& result, const Threads& threads) {
  problem.value = Operand(problem.value.layout().block({0, problem.keys()}, {0, 0}));
  problem.block = {kPanel, kKeysPerBlock};
  const WeightsSchedule schedule(problem, result, threads);
  run_tasks<Weights<Products>>(schedule, threads, problem, result, schedule);
}

}  // namespace
}  // namespace flash::cpu
