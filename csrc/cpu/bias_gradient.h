// The gradients of float masks and of sinks, summed over whatever they broadcast across.
#pragma once

#include "cpu/matmul/pack.h"

namespace flash::cpu {
namespace {

// What the backward knows of each query in a block.
template <class T>
struct RowTerms {
  const T *delta, *lse_grad, *sink_weight;
};

// Collects dS for one block of queries and keys, until it is the task's turn to add it.
template <class T>
class BiasGradients {
 public:
  BiasGradients(const Problem& problem, const Gradients& gradients, BlockSize block)
      : targets_(gradients.biases),
        by_key_(std::ranges::any_of(targets_, varies_by_key)),
        has_sinks_(problem.sinks),
        block_(by_key_ ? block.queries : 0, block.keys),
        total_(by_key_ ? 1 : 0, block.keys),
        row_sums_(has_sinks_ ? 1 : 0, block.queries) {}

  void start_queries(Range queries) {
    queries_ = queries;
    if (has_sinks_) row_sums_.clear(1);
  }

  void start_keys(Range keys) {
    keys_ = keys;
    if (by_key_) block_.clear(queries_.size());
  }

  void collect(const Tile& tile, Rows<T> score_grads) {
    for (Index i = 0; has_sinks_ && i < tile.queries.size(); i += kLanes<T>) {
      T* sums = row_sums_[0] + (tile.queries.begin - queries_.begin) + i;
      Vec<T> sum{};
      for (Index j = 0; j < tile.keys.size(); ++j) sum += load(score_grads[j] + i);
      store(sums, load(sums) + sum);
    }
    if (!by_key_) return;
    copy_transposed<T>(
        score_grads.matrix(tile.keys.size(), tile.queries.size()), 1,
        block_.from(tile.queries.begin - queries_.begin, tile.keys.begin - keys_.begin));
  }

  void add_block(Index head) {
    for (const Operand& target : targets_) {
      if (!varies_by_key(target)) continue;
      const bool one_row = target.layout().row_stride == 0;
      const Matrix to = target.at(head).block(one_row ? Range{0, 1} : queries_, keys_);
      write_rows<T>(to, one_row ? sum_rows() : block_, Uniform<T>{1}, to);
    }
  }

  // The sinks, and masks with one number per row. Adding a number to all of a row's scores and to
  // its sink moves only the logsumexp, which gives the masks' gradient without a sum over keys.
  void add_rows(const Task& task, RowTerms<T> rows) {
    for (int b = 0; b < kBiases; ++b) {
      if (!targets_[b] || varies_by_key(targets_[b]) || task.queries.empty()) continue;
      const Matrix to = targets_[b].at(task.head).block(task.queries);
      double sum = 0;
      for (Index i = 0; i < to.rows; ++i) {
        const T grad = b == kSinks ? sink_grad(rows, i) : rows.lse_grad[i] - sink_grad(rows, i);
        if (to.row_stride) *to.row<T>(i) += grad;
        sum += grad;
      }
      if (!to.row_stride) *to.row<T>(0) += sum;
    }
  }

 private:
  static bool varies_by_key(const Operand& target) { return target && target.layout().col_stride; }

  // A sink is a key whose dP is zero. Delta comes from a result whose weights may have been
  // rounded. A row's gradients sum to the logsumexp's, so what they miss that by is delta's error.
  T sink_grad(RowTerms<T> rows, Index i) const {
    if (!has_sinks_) return 0;
    const T weight = rows.sink_weight[i], estimate = -weight * rows.delta[i];
    return estimate - weight * (row_sums_[0][i] + estimate - rows.lse_grad[i]);
  }

  Rows<T> sum_rows() {
    for (Index j = 0; j < keys_.size(); j += kLanes<T>) {
      Vec<T> sum{};
      for (Index i = 0; i < queries_.size(); ++i) sum += load(block_[i] + j);
      store(total_[0] + j, sum);
    }
    return total_;
  }

  const std::array<Operand, kBiases>& targets_;
  bool by_key_, has_sinks_;
  RowBuffer<T> block_, total_, row_sums_;
  Range queries_, keys_;
};

}  // namespace
}  // namespace flash::cpu
