// The backward pass. It recomputes each tile's weights P, and takes five products per tile:
//
//   S = Q K^T    dP = dO V^T    dS = P * (dP - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
#pragma once

#include "cpu/bias_gradient.h"
#include "cpu/softmax.h"
#include "cpu/worker.h"

namespace flash::cpu {
namespace {

// The gradient of the keys or of the values, to which each task of a chain adds its share.
template <class T>
class ChainedSum {
 public:
  ChainedSum(const Operand& gradient, const BackwardSchedule& schedule)
      : gradient_(gradient),
        rows_(schedule.longest_keys()),
        buffered_(schedule.buffered_lanes() > 0),
        buffers_(schedule.buffered_lanes() * rows_, gradient.layout().cols) {}

  // Whether the task has to write all of its sequence's keys, even those that it does not see.
  bool writes_all(const BackwardTask& task) const {
    return task.opens_chain() || (buffered_ && task.closes_chain);
  }

  // Adds `factor * share` at `keys`.
  void add(const BackwardTask& task, Range keys, Rows<T> share, T factor) const {
    const Matrix result = gradient_.at(task.head).block(keys);
    const Index row = task.lane * rows_ + keys.begin - task.sequence->keys.begin;
    const Matrix sums = buffered_ ? buffers_.from(row).matrix(keys.size(), result.cols) : result;
    write_rows<T>(task.closes_chain ? result : sums, share, Uniform<T>{factor},
                  task.opens_chain() ? Matrix{} : sums);
  }

 private:
  const Operand& gradient_;
  Index rows_;
  bool buffered_;
  RowBuffer<T> buffers_;
};

template <class T>
class Backward : public Worker<T> {
  using Worker<T>::problem_, Worker<T>::block_, Worker<T>::dropout_, Worker<T>::scores_;

 public:
  Backward(const Problem& problem, const Gradients& gradients, BackwardSchedule& schedule,
           const ChainedSum<T>& key_sum, const ChainedSum<T>& value_sum)
      : Worker<T>(problem, schedule.block()),
        gradients_(gradients),
        schedule_(schedule),
        key_sum_(key_sum),
        value_sum_(value_sum),
        out_grads_(block_.queries, problem.value_width()),
        query_buffer_(block_.queries, problem.key_width()),
        out_grad_buffer_(block_.queries, problem.value_width()),
        score_grads_(block_.keys, std::min(block_.queries, kPanel)),
        cap_slopes_(problem.softcap ? block_.keys : 0, std::min(block_.queries, kPanel)),
        query_grad_(block_.queries, problem.key_width()),
        key_grad_(block_.keys, problem.key_width()),
        value_grad_(block_.keys, problem.value_width()),
        bias_grads_(gradients, block_),
        max_(block_.queries),
        inverse_sum_(block_.queries),
        delta_(block_.queries),
        lse_grad_(block_.queries),
        sink_grad_(block_.queries) {}

  void run(Index index) {
    const BackwardTask& task = schedule_.task(index);
    const TileClassifier classifier = schedule_.classifier(task);
    const T scale = problem_.scale, gain = problem_.dropout.gain();
    const bool writes_all = key_sum_.writes_all(task);
    load_queries(task);

    const Range range = writes_all ? task.sequence->keys : task.keys;
    for (Index j = range.begin; j < range.end; j += block_.keys) {
      const Range keys = range.piece(j, block_.keys);
      const std::span<Tile> tiles = this->start_keys(classifier, keys);
      if (tiles.empty() && !writes_all) continue;
      key_grad_.clear(keys.size());
      value_grad_.clear(keys.size());
      bias_grads_.start(task.queries, keys);
      for (const Tile& tile : tiles) {
        add_tile(tile, tile.queries.begin - task.queries.begin, tile.keys.begin - j);
      }

      schedule_.await_turn(index, keys.end);
      key_sum_.add(task, keys, key_grad_, scale);
      value_sum_.add(task, keys, value_grad_, gain);
      if (!tiles.empty()) bias_grads_.add_block(task.head);
      schedule_.finish_turn(index, keys.end);
    }
    write_rows<T>(gradients_.query.at(task.head).block(task.queries), query_grad_,
                  Uniform<T>{scale});
    schedule_.await_turn(index, BackwardSchedule::kAllKeys);
    bias_grads_.add_rows(task, sink_grad_.data(), lse_grad_.data());
    schedule_.finish_turn(index, BackwardSchedule::kAllKeys);
  }

 private:
  // The tile's corner is query i and key j of their blocks.
  void add_tile(const Tile& tile, Index i, Index j) {
    const Index queries = tile.queries.size(), keys = tile.keys.size();
    const Index key_width = problem_.key_width(), value_width = problem_.value_width();
    this->compute_scores(tile, cap_slopes_);
    out_grads_.multiply(this->values_of(tile), tile, score_grads_);
    dropout_.with_policy(tile, [&](auto keep) {
      softmax_gradient<T>(tile, scores_, score_grads_, &max_[i], &inverse_sum_[i], &delta_[i],
                          keep);
    });
    bias_grads_.collect(tile, score_grads_);
    if (problem_.softcap) softcap_gradient<T>(tile, cap_slopes_, score_grads_);
    product(as_is<T>(scores_), out_grad_rows_.from(i), {keys, value_width, queries},
            add_to(value_grad_.from(j)));
    product(as_is<T>(score_grads_), query_rows_.from(i), {keys, key_width, queries},
            add_to(key_grad_.from(j)));
    product(transposed<T>(score_grads_), this->keys_of(tile), {queries, key_width, keys},
            add_to(query_grad_.from(i)));
  }

  void load_queries(const Task& task) {
    const Matrix out_grad = gradients_.out.at(task.head);
    const bool reused = task.keys.size() > kCell;
    this->start_task(task);
    out_grads_.pack(out_grad, task, problem_.dropout.gain());
    query_rows_ = stage<T>(problem_.query.at(task.head).block(task.queries), query_buffer_, reused);
    out_grad_rows_ = stage<T>(out_grad.block(task.queries), out_grad_buffer_, reused);
    query_grad_.clear(task.queries.size());
    load_statistics(task);
    include_lse_and_sinks(task);
  }

  // delta = sum(P * dP) equals dO . O, which needs no pass over the keys.
  void load_statistics(const Task& task) {
    const Matrix state = problem_.state.at(task.head).block(task.queries);
    const Matrix out = problem_.keeps_result()
                           ? state.block({0, state.rows}, {kStateResult, state.cols})
                           : problem_.out.at(task.head).block(task.queries);
    with_number_type<T>(out.dtype, [&]<class Stored>() {
      for (Index i = 0; i < out.rows; ++i) {
        Vec<T> dot{};
        for (Index d = 0; d < out.cols; d += kLanes<T>) {
          dot += load(out_grad_rows_[i] + d) *
                 load_as<T>(out.row<Stored>(i) + d * out.col_stride, out.cols - d, out.col_stride);
        }
        delta_[i] = sum_lanes<T>(dot);
        max_[i] = state.row<T>(i)[kStateMax * state.col_stride];
        inverse_sum_[i] = normaliser(state.row<T>(i)[kStateSum * state.col_stride]);
      }
    });
    for (Index i = out.rows; i % kLanes<T> != 0; ++i) max_[i] = inverse_sum_[i] = delta_[i] = 0;
  }

  // The logsumexp's derivative by a score is P, so its gradient comes off delta. A sink is a key
  // whose dP is zero.
  void include_lse_and_sinks(const Task& task) {
    const Matrix lse_grad = gradients_.lse ? gradients_.lse.at(task.head) : Matrix{};
    const Matrix sinks = problem_.sinks ? problem_.sinks.at(task.head) : Matrix{};
    for (Index i = 0, query = task.queries.begin; query < task.queries.end; ++i, ++query) {
      lse_grad_[i] = lse_grad && inverse_sum_[i] != 0 ? *lse_grad.row<T>(query) : 0;
      delta_[i] -= lse_grad_[i];
      const T weight = sinks ? std::exp(*sinks.row<T>(query) - max_[i]) * inverse_sum_[i] : 0;
      sink_grad_[i] = -weight * delta_[i];
    }
  }

  const Gradients& gradients_;
  BackwardSchedule& schedule_;
  const ChainedSum<T>&key_sum_, &value_sum_;
  QueryBlock<T> out_grads_;
  RowBuffer<T> query_buffer_, out_grad_buffer_, score_grads_, cap_slopes_;
  RowBuffer<T> query_grad_, key_grad_, value_grad_;
  BiasGradients<T> bias_grads_;
  Scratch<T> max_, inverse_sum_, delta_, lse_grad_, sink_grad_;
  Rows<T> query_rows_, out_grad_rows_;
};

template <class T>
void backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  BackwardSchedule schedule(problem, gradients, threads, {tune("BQ", 256), tune("BK", 96)});
  const ChainedSum<T> key_sum(gradients.key, schedule);
  const ChainedSum<T> value_sum(gradients.value, schedule);
  run_tasks<Backward<T>>(schedule, threads, problem, gradients, schedule, key_sum, value_sum);
}

}  // namespace
}  // namespace flash::cpu
