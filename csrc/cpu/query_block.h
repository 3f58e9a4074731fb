// One side of the products that yield a tile: a block of queries, or of the result's gradient.
//
// A tile is stored transposed, one row per key, so that queries lie along the vector lanes. The
// softmax's maxima and sums are then lane-wise, and keys are broadcast from where they lie.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

template <class T>
class QueryBlock {
 public:
  // With very few queries in all, lanes of queries would be mostly empty. Scores are then dot
  // products along the width. The choice rests on the problem alone, so both passes round alike.
  QueryBlock(Index capacity, Index width, Index all_queries)
      : width_(width),
        few_(all_queries <= kLanes<T> / 4 + 1 && all_queries < kLanes<T>),
        packed_(few_ ? all_queries : ceil_div(capacity, kPanel) * width,
                few_ ? width : std::min(capacity, kPanel)) {}

  void pack(const Matrix& all, Range queries, T factor) {
    first_ = queries.begin;
    if (few_) {
      copy_rows<T>(all.block(queries), packed_);
      return write_rows<T>(packed_.matrix(queries.size(), width_), packed_, Uniform<T>{factor});
    }
    for (Index i = queries.begin; i < queries.end; i += kPanel) {
      copy_transposed<T>(all.block(queries.piece(i, kPanel)), factor, panel_from(i));
    }
  }

  // scores[j][i] = keys[j] . queries[i], counted from the tile's corner.
  void multiply(Rows<T> keys, const Tile& tile, Rows<T> scores) const {
    if (few_) return dot_products(keys, tile.keys.size(), tile.queries.size(), scores);
    product(as_is(keys), panel_from(tile.queries.begin),
            {tile.keys.size(), tile.queries.size(), width_}, overwrite(scores));
  }

 private:
  Rows<T> panel_from(Index query) const {
    return packed_.from((query - first_) / kPanel * width_, (query - first_) % kPanel);
  }

  void dot_products(Rows<T> keys, Index key_count, Index queries, Rows<T> scores) const {
    for (Index j = 0; j < key_count; ++j) {
      Vec<T> row{};
      for (Index i = 0; i < queries; ++i) {
        Vec<T> sum{};
        for (Index d = 0; d < width_; d += kLanes<T>) sum += load(keys[j] + d) * load(packed_[i] + d);
        row = iota<T, kLanes<T>>() == T(i) ? splat(sum_lanes<T>(sum)) : row;
      }
      store(scores[j], row);
    }
  }

  Index width_, first_ = 0;
  bool few_;
  RowBuffer<T> packed_;  // transposed panels, one below the other; or the few rows as they are
};

}  // namespace
}  // namespace flash::cpu
