// The forward pass: O = softmax(scale * Q K^T + mask) V, for one block of queries at a time.
#pragma once

#include "cpu/softmax.h"
#include "cpu/worker.h"

namespace flash::cpu {
namespace {

template <class T>
class Forward : public Worker<T> {
  using Worker<T>::problem_, Worker<T>::block_, Worker<T>::dropout_, Worker<T>::scores_;

 public:
  Forward(const Problem& problem, const Schedule& schedule)
      : Worker<T>(problem, schedule.block()),
        schedule_(schedule),
        out_(block_.queries, problem.value_width()),
        max_(block_.queries),
        sum_(block_.queries) {}

  void run(Index index) {
    const Task task = schedule_.task(index);
    const TileClassifier classifier = schedule_.classifier(task.head);
    this->start_task(task);
    out_.clear(task.queries.size());
    std::fill_n(max_.data(), block_.queries, kNoMaximum<T>);
    std::fill_n(sum_.data(), block_.queries, T{0});

    const Range keys = problem_.band.seen_by_any(task.queries).clipped({0, problem_.keys()});
    for (Index j = keys.begin / kCell * kCell; j < keys.end; j += block_.keys) {
      for (const Tile& tile : this->start_keys(classifier, keys.piece(j, block_.keys))) {
        const Index i = tile.queries.begin - task.queries.begin;
        this->compute_scores(tile);
        alignas(kCacheLine) T decay[kPanel];
        dropout_.with_policy(tile, [&](auto keep) {
          online_softmax<T>(tile, scores_, &max_[i], &sum_[i], decay, keep);
        });
        // O = decay * O + P V
        product(transposed<T>(scores_), this->values_of(tile),
                {tile.queries.size(), problem_.value_width(), tile.keys.size()},
                add_to(out_.from(i), decay));
      }
    }
    write_results(task);
  }

 private:
  void write_results(const Task& task) {
    const Matrix state = problem_.state.at(task.head).block(task.queries);
    const T gain = problem_.dropout.gain();
    for (Index i = 0; i < state.rows; ++i) {
      state.row<T>(i)[kStateMax] = max_[i];
      state.row<T>(i)[kStateSum] = sum_[i];
      sum_[i] = normaliser(sum_[i]) * gain;
    }
    const auto factor = [factors = sum_.data()](Index i) { return factors[i]; };
    write_rows<T>(problem_.out.at(task.head).block(task.queries), out_, factor);
    if (problem_.keeps_result()) {
      write_rows<T>(state.block({0, state.rows}, {kStateResult, state.cols}), out_, factor);
    }
  }

  const Schedule& schedule_;
  RowBuffer<T> out_;
  Scratch<T> max_, sum_;
};

inline Index tune(const char* n, Index d) { auto* e = getenv(n); return e ? atoi(e) : d; }

template <class T>
void forward(const Problem& problem, const Threads& threads) {
  const Schedule schedule(problem, threads, {tune("FQ", 256), tune("FK", 96)});
  run_tasks<Forward<T>>(schedule, TaskQueue::batch_for(schedule.tasks(), schedule.workers()),
                        threads, problem, schedule);
}

}  // namespace
}  // namespace flash::cpu
