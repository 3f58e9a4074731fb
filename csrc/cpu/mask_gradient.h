// The gradient of a float mask, which is dS summed over whatever the mask broadcasts across.
#pragma once

#include "cpu/matmul/pack.h"

namespace flash::cpu {
namespace {

// Collects dS for one block of queries and keys, until it is the task's turn to add it.
template <class T>
class MaskGradient {
 public:
  MaskGradient(const Gradients& gradients, BlockSize block)
      : targets_(gradients.masks),
        wanted_(targets_[0] || targets_[1]),
        block_(wanted_ ? block.queries : 0, block.keys),
        total_(wanted_ ? 1 : 0, block.keys) {}

  void start(Range queries, Range keys) {
    queries_ = queries;
    keys_ = keys;
    if (wanted_) block_.clear(queries.size());
  }

  void collect(const Tile& tile, Rows<T> score_grads) {
    if (!wanted_) return;
    copy_transposed<T>(
        score_grads.matrix(tile.keys.size(), tile.queries.size()), 1,
        block_.from(tile.queries.begin - queries_.begin, tile.keys.begin - keys_.begin));
  }

  void add_to_masks(Index head) {
    for (const Operand& target : targets_) {
      // Adding one number to all of a row's scores changes nothing: that gradient stays zero.
      if (!target || target.layout().col_stride == 0) continue;
      const bool one_row = target.layout().row_stride == 0;
      const Matrix to = target.at(head).block(one_row ? Range{0, 1} : queries_, keys_);
      write_rows<T>(to, one_row ? sum_rows() : block_, Uniform<T>{1}, to);
    }
  }

 private:
  Rows<T> sum_rows() {
    for (Index j = 0; j < keys_.size(); j += kLanes<T>) {
      Vec<T> sum{};
      for (Index i = 0; i < queries_.size(); ++i) sum += load(block_[i] + j);
      store(total_[0] + j, sum);
    }
    return total_;
  }

  const std::array<Operand, kMasks>& targets_;
  bool wanted_;
  RowBuffer<T> block_, total_;
  Range queries_, keys_;
};

}  // namespace
}  // namespace flash::cpu
