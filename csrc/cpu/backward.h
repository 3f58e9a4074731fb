// The backward pass. It recomputes each tile's weights P, and takes five products per tile:
//
//   S = Q K^T    dP = dO V^T    dS = P * (dP - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
#pragma once

#include "cpu/idle_rows.h"
#include "cpu/key_offset.h"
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

  // Adds `factor * share` at `keys`, and returns what `write_rows` does.
  Vec<T> add(const BackwardTask& task, Range keys, Rows<T> share, T factor) const {
    const Matrix result = gradient_.at(task.head).block(keys);
    const Index row = task.lane * rows_ + keys.begin - task.sequence->keys.begin;
    const Matrix sums = buffered_ ? buffers_.from(row).matrix(keys.size(), result.cols) : result;
    return write_rows<T>(task.closes_chain ? result : sums, share, Uniform<T>{factor},
                         task.opens_chain() ? Matrix{} : sums);
  }

 private:
  const Operand& gradient_;
  Index rows_;
  bool buffered_;
  RowBuffer<T> buffers_;
};

template <class Products>
class Backward : public Worker<Products> {
  using T = typename Products::T;
  using Base = Worker<Products>;
  using Base::problem_, Base::block_, Base::products_, Base::dropout_, Base::scores_, Base::keys_,
      Base::values_, Base::key_, Base::guard_;

 public:
  Backward(const Problem& problem, const Gradients& gradients, BackwardSchedule& schedule,
           const ChainedSum<T>& key_sum, const ChainedSum<T>& value_sum, bool guarded)
      : Base(problem, schedule, guarded),
        gradients_(gradients),
        schedule_(schedule),
        key_sum_(key_sum),
        value_sum_(value_sum),
        out_grads_(block_.queries, problem.value_width()),
        query_rows_(block_.queries, problem.key_width()),
        out_grad_rows_(block_.queries, problem.value_width()),
        score_grads_(block_.keys, std::min(block_.queries, kPanel)),
        cap_slopes_(problem.softcap ? block_.keys : 0, std::min(block_.queries, kPanel)),
        query_buffer_(block_.queries, problem.key_width()),
        key_buffer_(block_.keys, problem.key_width()),
        value_buffer_(block_.keys, problem.value_width()),
        bias_grads_(problem, gradients, block_),
        key_offset_(Products::kRoundsTiles ? block_.queries : 0, problem.key_width()),
        max_(block_.queries),
        inverse_sum_(block_.queries),
        delta_(block_.queries),
        lse_grad_(block_.queries),
        sink_weight_(block_.queries) {}

  void run(Index index) {
    BackwardTask task = schedule_.task(index);
    TileClassifier classifier = schedule_.classifier(task);
    leave_out_idle_queries(task, classifier);
    const T scale = problem_.scale, gain = problem_.dropout.gain();
    const bool writes_all = key_sum_.writes_all(task);
    load_queries(task);

    const Range range = writes_all ? task.sequence->keys : task.keys;
    for (Index j = range.begin; j < range.end; j += block_.keys) {
      const Range keys = range.piece(j, block_.keys);
      const std::span<Tile> tiles = this->start_keys(classifier, keys, kForBoth, kForScores);
      if (tiles.empty() && !writes_all) continue;
      this->look_ahead(keys, [&] { prefetch_beyond(index); });
      for (const Operand* operand : {&gradients_.key, &gradients_.value})
        this->prefetch(*operand, task, keys);
      key_grad_ = {key_buffer_, problem_.key_width()};
      value_grad_ = {value_buffer_, problem_.value_width()};
      bias_grads_.start_keys(keys);
      for (const Tile& tile : tiles) add_tile(tile, tile.keys.shifted(-j));

      schedule_.await_turn(index, keys.end);
      this->note_written(key_sum_.add(task, keys, key_grad_.total(keys.size()), scale));
      this->note_written(value_sum_.add(task, keys, value_grad_.total(keys.size()), gain));
      if (!tiles.empty()) bias_grads_.add_block(task.head);
      schedule_.finish_turn(index, keys.end);
    }
    const RowTerms<T> rows{delta_.data(), lse_grad_.data(), sink_weight_.data()};
    const Rows<T> query_grad = query_grad_.total(task.queries.size());
    if (Products::kRoundsTiles)
      key_offset_.correct(query_grad, task.queries.size(), rows, bool(problem_.sinks));
    this->note_written(write_rows<T>(gradients_.query.at(task.head).block(task.queries), query_grad,
                                     Uniform<T>{scale}));
    schedule_.await_turn(index, BackwardSchedule::kAllKeys);
    bias_grads_.add_rows(task, rows);
    schedule_.finish_turn(index, BackwardSchedule::kAllKeys);
  }

 private:
  // Those at the task's ends are cut off, in whole panels at its start, and get their zeros here.
  void leave_out_idle_queries(Task& task, TileClassifier& classifier) const {
    const std::uint64_t idle = idle_cells<T>(problem_, gradients_, task);
    if (idle == 0) return;
    const Range all = task.queries;
    classifier.leave_out(all.begin, idle);
    const std::uint64_t busy = ~idle & ~std::uint64_t{0} >> (64 - ceil_div(all.size(), kCell));
    const Index end = std::min<Index>(std::bit_width(busy) * kCell, all.size());
    const Index begin = std::min<Index>(std::countr_zero(busy) * kCell / kPanel * kPanel, end);
    task.queries = Range{begin, end}.shifted(all.begin);
    const Matrix grad = gradients_.query.at(task.head);
    for (Index i = all.begin; i < all.end; ++i) {
      if (i < task.queries.begin || i >= task.queries.end)
        std::memset(grad.block({i, i + 1}).data, 0, grad.cols * size_of(grad.dtype));
    }
  }

  // The tile's keys are these rows of the gradients' blocks.
  void add_tile(const Tile& tile, Range rows) {
    const Range queries = this->queries_of(tile), keys = this->keys_of(tile);
    const Index i = queries.begin;
    this->compute_scores(tile, scores_, cap_slopes_);
    products_.scores(values_, keys, out_grads_, queries, score_grads_);
    dropout_.with_policy(tile, [&](auto keep) {
      softmax_gradient<T>(tile, scores_, score_grads_, &max_[i], &inverse_sum_[i], &delta_[i],
                          keep);
    });
    settle_sole_keys<T>(tile, scores_, score_grads_, &inverse_sum_[i], &lse_grad_[i]);
    guard_.zero_hidden(scores_);
    guard_.zero_hidden(score_grads_);
    bias_grads_.collect(tile, score_grads_);
    if (Products::kRoundsTiles) key_offset_.add_gradients(score_grads_, keys.size(), queries);
    if (problem_.softcap) {
      guard_.zero_hidden(cap_slopes_);
      softcap_gradient<T>(tile, cap_slopes_, score_grads_);
    }
    sum_over_queries(tile, scores_, out_grad_rows_, out_grad_, value_grad_.at(rows));
    sum_over_queries(tile, score_grads_, query_rows_, query_, key_grad_.at(rows));
    add_query_gradient(tile);
  }

  // sums += transpose(factors) * rows, for the rows of `all` that `staged` holds.
  void sum_over_queries(const Tile& tile, Rows<T> factors, const typename Products::Block& staged,
                        const Matrix& all, Into<T> sums) {
    const Matrix source = all.block(tile.queries);
    const auto [block, rows] = guard_.finite_part({staged, this->queries_of(tile)}, source);
    products_.sum_over_queries(factors, tile.keys.size(), block, rows, source.cols, sums);
    guard_.add_rest(factors, source, sums.rows, true);
  }

  // dQ += dS K
  void add_query_gradient(const Tile& tile) {
    const Range queries = this->queries_of(tile);
    const Matrix source = key_.opened(this->keys_of(tile));
    const auto [keys, rows] = guard_.finite_part({keys_, this->keys_of(tile)}, source);
    const Into<T> sums = query_grad_.at(queries);
    products_.sum_over_keys(score_grads_, queries.size(), keys, rows, source.cols, sums, false);
    guard_.add_rest(score_grads_, source, sums.rows, false);
    if constexpr (Products::kRoundsTiles) {
      key_offset_.add_rounding(products_.rounding_errors(), queries);
      if (key_offset_.sample(scores_, cap_slopes_, rows.size(), queries)) {
        products_.sum_over_keys(scores_, queries.size(), keys, rows, source.cols,
                                key_offset_.keys_at(queries), false);
      }
    }
  }

  // What the end of a task writes, and what the start of the likely next one reads.
  void prefetch_beyond(Index index) {
    if (index + 1 < schedule_.tasks()) {
      const Task& next = schedule_.task(index + 1);
      this->prefetch_keys(next, next.keys.begin);
      for (const Operand* operand : {&problem_.out, &gradients_.out, &problem_.query})
        this->prefetch(*operand, next, next.queries);
    }
    this->prefetch(gradients_.query, schedule_.task(index), schedule_.task(index).queries);
  }

  void load_queries(const Task& task) {
    query_ = problem_.query.at(task.head);
    out_grad_ = gradients_.out.at(task.head);
    const Matrix out_grad = out_grad_.block(task.queries);
    this->start_task(task);
    out_grads_.pack(out_grad, problem_.dropout.gain(), task.sequence->queries.size());
    query_rows_.stage(query_.block(task.queries), kForSums, task.keys.size());
    out_grad_rows_.stage(out_grad, kForSums, task.keys.size());
    query_grad_ = {query_buffer_, problem_.key_width()};
    bias_grads_.start_queries(task.queries);
    if (Products::kRoundsTiles) key_offset_.start_queries();
    load_statistics(task, out_grad);
    include_lse_and_sinks(task);
  }

  // delta = sum(P * dP) equals dO . O, which needs no pass over the keys.
  void load_statistics(const Task& task, const Matrix& out_grad) {
    const Matrix state = problem_.state.at(task.head).block(task.queries);
    const Matrix out = problem_.keeps_result()
                           ? state.block({0, state.rows}, {kStateResult, state.cols})
                           : problem_.out.at(task.head).block(task.queries);
    with_number_type<T>(out_grad.dtype, [&]<class Stored>() {
      problem_.keeps_result() ? row_dots<T, Stored, T>(out_grad, out, delta_.data())
                              : row_dots<T, Stored, Stored>(out_grad, out, delta_.data());
    });
    for (Index i = 0; i < out.rows; ++i) {
      max_[i] = state.row<T>(i)[kStateMax * state.col_stride];
      inverse_sum_[i] = state.row<T>(i)[kStateSum * state.col_stride];
    }
    for (Index i = out.rows; i % kLanes<T> != 0; ++i) max_[i] = inverse_sum_[i] = 0;
    invert_sums<T>(inverse_sum_.data(), out.rows, 1);
  }

  // The logsumexp's derivative by a score is P, so its gradient comes off delta.
  void include_lse_and_sinks(const Task& task) {
    for (Index i = 0; i < task.queries.size(); i += kLanes<T>) store(&lse_grad_[i], Vec<T>{});
    if (!gradients_.lse && !problem_.sinks) return;
    const Matrix lse_grad = gradients_.lse ? gradients_.lse.at(task.head) : Matrix{};
    const Matrix sinks = problem_.sinks ? problem_.sinks.at(task.head) : Matrix{};
    for (Index i = 0, query = task.queries.begin; query < task.queries.end; ++i, ++query) {
      lse_grad_[i] = lse_grad && inverse_sum_[i] != 0 ? *lse_grad.row<T>(query) : 0;
      delta_[i] -= lse_grad_[i];
      if (sinks) sink_weight_[i] = std::exp(*sinks.row<T>(query) - max_[i]) * inverse_sum_[i];
    }
  }

  const Gradients& gradients_;
  BackwardSchedule& schedule_;
  const ChainedSum<T>&key_sum_, &value_sum_;
  typename Products::QueryBlock out_grads_;
  typename Products::Block query_rows_, out_grad_rows_;
  RowBuffer<T> score_grads_, cap_slopes_;
  RowBuffer<T> query_buffer_, key_buffer_, value_buffer_;
  Sums<T> query_grad_, key_grad_, value_grad_;
  BiasGradients<T> bias_grads_;
  KeyOffset<T> key_offset_;
  Matrix query_, out_grad_;  // all of the current head's
  Scratch<T> max_, inverse_sum_, delta_, lse_grad_, sink_weight_;
};

// Returns whether the gradients of the queries, keys and values are finite.
template <class Products, class T = typename Products::T>
bool backward(const Problem& problem, const Gradients& gradients, const Threads& threads,
              bool guarded) {
  BackwardSchedule schedule(problem, gradients, threads, kKeysPerBlock);
  const ChainedSum<T> key_sum(gradients.key, schedule);
  const ChainedSum<T> value_sum(gradients.value, schedule);
  return run_tasks<Backward<Products>>(schedule, threads, problem, gradients, schedule, key_sum,
                                       value_sum, guarded);
}

}  // namespace
}  // namespace flash::cpu
