// One side of the products that yield a tile: a block of queries, or of the result's gradient.
//
// A tile is stored transposed, one row per key, so that queries lie along the vector lanes. The
// softmax's maxima and sums are then lane-wise, and keys are broadcast from where they lie.
#pragma once

#include "cpu/matmul/dots.h"
#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

template <class T>
class QueryBlock {
  // With so few queries, their lanes would be mostly empty, and scores are dot products instead.
  static constexpr Index kFew = kLanes<T> / 2;

 public:
  QueryBlock(Index capacity, Index width)
      : width_(width),
        panels_(ceil_div(capacity, kPanel) * width, std::min(capacity, kPanel)),
        few_(kFew, width) {}

  void pack(const Matrix& all, const Task& task, T factor) {
    const Range queries = task.queries;
    first_ = queries.begin;
    // The choice rests on the sequence and not on the block, so that both passes round alike.
    has_few_ = task.sequence->queries.size() <= kFew;
    if (has_few_) {
      copy_rows<T>(all.block(queries), few_);
      return write_rows<T>(few_.matrix(queries.size(), width_), few_, Uniform<T>{factor});
    }
    for (Index i = queries.begin; i < queries.end; i += kPanel) {
      copy_transposed<T>(all.block(queries.piece(i, kPanel)), factor, panel_from(i));
    }
  }

  // scores[j][i] = keys[j] . queries[i], counted from the tile's corner.
  void multiply(Rows<T> keys, const Tile& tile, Rows<T> scores) const {
    const Extent size{tile.keys.size(), tile.queries.size(), width_};
    if (has_few_) return dots<T>(keys, few_, size, scores);
    product(as_is(keys), panel_from(tile.queries.begin), size, overwrite(scores));
  }

 private:
  Rows<T> panel_from(Index query) const {
    return panels_.from((query - first_) / kPanel * width_, (query - first_) % kPanel);
  }

  Index width_, first_ = 0;
  bool has_few_ = false;
  RowBuffer<T> panels_;  // transposed, one below the other
  RowBuffer<T> few_;
};

}  // namespace
}  // namespace flash::cpu
