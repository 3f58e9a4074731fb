// The backward pass. It recomputes each tile's weights P, and takes five products per tile:
//
//   S = Q K^T    dP = dO V^T    dS = P * (dP - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
#pragma once

#include "cpu/mask_gradient.h"
#include "cpu/softmax.h"
#include "cpu/worker.h"

namespace flash::cpu {
namespace {

// The gradient of the keys or of the values, to which each task of a chain adds its share.
template <class T>
class ChainedSum {
 public:
  ChainedSum(const Operand& gradient, Index lanes)
      : gradient_(gradient),
        rows_(gradient.layout().rows),
        buffered_(lanes > 0),
        buffers_(lanes * rows_, gradient.layout().cols) {}

  // Adds `factor * share` at `keys`. `touched` is false for a share that is all zeros.
  void add(const BackwardTask& task, Range keys, Rows<T> share, T factor, bool touched) const {
    if (!touched && !task.opens_chain && !(buffered_ && task.closes_chain)) return;
    const Matrix result = gradient_.at(task.head).block(keys);
    const Matrix sums =
        buffered_ ? buffers_.from(task.lane * rows_ + keys.begin).matrix(keys.size(), result.cols)
                  : result;
    write_rows<T>(task.closes_chain ? result : sums, share, Uniform<T>{factor},
                  task.opens_chain ? Matrix{} : sums);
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
        out_grads_(block_.queries, problem.value_width(), problem.queries()),
        query_buffer_(block_.queries, problem.key_width()),
        out_grad_buffer_(block_.queries, problem.value_width()),
        score_grads_(block_.keys, std::min(block_.queries, kPanel)),
        query_grad_(block_.queries, problem.key_width()),
        key_grad_(block_.keys, problem.key_width()),
        value_grad_(block_.keys, problem.value_width()),
        mask_grad_(gradients, block_),
        max_(block_.queries),
        inverse_sum_(block_.queries),
        delta_(block_.queries) {}

  void run(Index index) {
    const BackwardTask& task = schedule_.task(index);
    const TileClassifier classifier = schedule_.classifier(task.head);
    const T scale = problem_.scale, gain = problem_.dropout.gain();
    load_queries(task);

    const Range all_keys{0, problem_.keys()};
    bool touched = true;
    for (Index j = 0; j < all_keys.end; j += block_.keys) {
      const Range keys = all_keys.piece(j, block_.keys);
      if (touched) {
        key_grad_.clear(keys.size());
        value_grad_.clear(keys.size());
      }
      const std::span<Tile> tiles = this->start_keys(classifier, keys);
      touched = !tiles.empty();
      if (touched) mask_grad_.start(task.queries, keys);
      for (const Tile& tile : tiles) {
        add_tile(tile, tile.queries.begin - task.queries.begin, tile.keys.begin - j);
      }

      schedule_.await_turn(index, keys.end);
      key_sum_.add(task, keys, key_grad_, scale, touched);
      value_sum_.add(task, keys, value_grad_, gain, touched);
      if (touched) mask_grad_.add_to_masks(task.head);
      schedule_.finish_turn(index, keys.end);
    }
    write_rows<T>(gradients_.query.at(task.head).block(task.queries), query_grad_,
                  Uniform<T>{scale});
  }

 private:
  // The tile's corner is query i and key j of their blocks.
  void add_tile(const Tile& tile, Index i, Index j) {
    const Index queries = tile.queries.size(), keys = tile.keys.size();
    const Index key_width = problem_.key_width(), value_width = problem_.value_width();
    this->compute_scores(tile);
    out_grads_.multiply(this->values_of(tile), tile, score_grads_);
    dropout_.with_policy(tile, [&](auto keep) {
      softmax_gradient<T>(tile, scores_, score_grads_, &max_[i], &inverse_sum_[i], &delta_[i], keep);
    });
    product(as_is<T>(scores_), out_grad_rows_.from(i), {keys, value_width, queries},
            add_to(value_grad_.from(j)));
    product(as_is<T>(score_grads_), query_rows_.from(i), {keys, key_width, queries},
            add_to(key_grad_.from(j)));
    product(transposed<T>(score_grads_), this->keys_of(tile), {queries, key_width, keys},
            add_to(query_grad_.from(i)));
    mask_grad_.collect(tile, score_grads_);
  }

  void load_queries(const Task& task) {
    const Matrix out_grad = gradients_.out.at(task.head);
    const bool reused = problem_.keys() > kCell;
    this->start_task(task);
    out_grads_.pack(out_grad, task.queries, problem_.dropout.gain());
    query_rows_ = stage<T>(problem_.query.at(task.head).block(task.queries), query_buffer_, reused);
    out_grad_rows_ = stage<T>(out_grad.block(task.queries), out_grad_buffer_, reused);
    query_grad_.clear(task.queries.size());
    load_statistics(task);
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

  const Gradients& gradients_;
  BackwardSchedule& schedule_;
  const ChainedSum<T>&key_sum_, &value_sum_;
  QueryBlock<T> out_grads_;
  RowBuffer<T> query_buffer_, out_grad_buffer_, score_grads_;
  RowBuffer<T> query_grad_, key_grad_, value_grad_;
  MaskGradient<T> mask_grad_;
  Scratch<T> max_, inverse_sum_, delta_;
  Rows<T> query_rows_, out_grad_rows_;
};

template <class T>
void backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  BackwardSchedule schedule(problem, gradients, threads, {tune("BQ", 256), tune("BK", 96)});
  const ChainedSum<T> key_sum(gradients.key, schedule.buffered_lanes());
  const ChainedSum<T> value_sum(gradients.value, schedule.buffered_lanes());
  const Index batch =
      schedule.ordered() ? 1 : TaskQueue::batch_for(schedule.tasks(), schedule.workers());
  run_tasks<Backward<T>>(schedule, batch, threads, problem, gradients, schedule, key_sum, value_sum);
}

}  // namespace
}  // namespace flash::cpu
