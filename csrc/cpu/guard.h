// Keeps what is hidden out of the sums, even if it is NaN or infinite.
//
// A hidden score has weight zero, but zero times NaN is NaN. That is rare, so a pass first runs
// with its guard off, and runs again with it on only if a result is not finite. The guard hands the
// products a copy of their rows in which such elements are zero, and then adds those elements to
// the sums that do see them. All other sums keep their bits.
#pragma once

#include "cpu/mask.h"
#include "cpu/matmul/products.h"

namespace flash::cpu {
namespace {

template <class Products>
class Guard {
  using T = typename Products::T;
  using Block = typename Products::Block;

 public:
  // Some rows of a block.
  struct Staged {
    const Block& block;
    Range rows;
  };

  Guard(bool is_on, const Problem& problem, BlockSize block)
      : is_on_(is_on),
        scores_(is_on * block.keys, kPanel),
        copy_(is_on * std::max(block.keys, kPanel), widest(problem)),
        finite_(is_on * std::max(block.keys, kPanel), widest(problem)) {}

  bool is_on() const { return is_on_; }

  // Remembers which of a tile's scores are hidden. The calls below refer to this tile.
  void start_tile(const Problem& problem, const Task& task, const Tile& tile, Rows<T> scores) {
    is_active_ = is_on_ && !is_all_visible(task.sequence->band, tile);
    if (!is_active_) return;
    tile_ = tile;
    scores_.clear(tile.keys.size());
    // The second mask may have added NaN to what the first one hides.
    if (problem.masks[1] && !tile.masked[0].empty())
      add_mask<T>(problem, 0, task.head, tile.queries, tile.keys, scores_);
    for_each_of_tile([&](Index j, Index i) {
      const Vec<T> first = load(scores_[j] + i);
      store(scores[j] + i, first == -kInfinity<T> ? first : load(scores[j] + i));
      store(scores_[j] + i, load(scores[j] + i));
    });
  }

  void zero_hidden(Rows<T> tile) const {
    if (!is_active_) return;
    for_each_of_tile([&](Index j, Index i) {
      store(tile[j] + i, load(scores_[j] + i) == -kInfinity<T> ? Vec<T>{} : load(tile[j] + i));
    });
  }

  // What to multiply the tile by, in place of `staged`, which holds the rows of `source`.
  FLASH_INLINE Staged finite_part(Staged staged, const Matrix& source) {
    return is_active_ ? stage_finite(source) : staged;
  }

  // Adds the terms of `weights` times `source` that `finite_part` left out, unless they are hidden.
  // The rows of `source` go with the tile's keys and those of `sums` with its queries, or with
  // `by_key` the other way round.
  FLASH_INLINE void add_rest(Rows<T> weights, const Matrix& source, Rows<T> sums,
                             bool by_key) const {
    if (is_active_) add_others(weights, source, sums, by_key);
  }

 private:
  [[gnu::cold]] Staged stage_finite(const Matrix source) {
    Matrix copy = copy_.matrix(source.rows, source.cols);
    copy.dtype = source.dtype;
    with_number_type<T>(source.dtype, [&]<class Stored>() {
      for (Index i = 0; i < source.rows; ++i) {
        for (Index d = 0; d < source.cols; d += kLanes<T>) {
          const Vec<T> v = part_of<Stored>(source, i, d);
          store_as<T>(copy.row<Stored>(i) + d, v - v == 0 ? v : Vec<T>{});
        }
      }
    });
    finite_.stage(copy, kForSums, kPanel);
    return {finite_, {0, source.rows}};
  }

  [[gnu::cold]] void add_others(Rows<T> weights, const Matrix source, Rows<T> sums,
                                bool by_key) const {
    const Index targets = (by_key ? tile_.keys : tile_.queries).size();
    with_number_type<T>(source.dtype, [&]<class Stored>() {
      for (Index row = 0; row < source.rows; ++row) {
        for (Index d = 0; d < source.cols; d += kLanes<T>) {
          const Vec<T> v = part_of<Stored>(source, row, d);
          if (sum_lanes<T>(v - v) == 0) continue;
          for (Index target = 0; target < targets; ++target) {
            const Index j = by_key ? target : row, i = by_key ? row : target;
            if (scores_[j][i] == -kInfinity<T>) continue;
            const Vec<T> sum = load(sums[target] + d);
            store(sums[target] + d, v - v == 0 ? sum : sum + weights[j][i] * v);
          }
        }
      }
    });
  }

  static Index widest(const Problem& problem) {
    return std::max(problem.key_width(), problem.value_width());
  }

  template <class Stored>
  static Vec<T> part_of(const Matrix& rows, Index i, Index d) {
    return load_as<T>(rows.row<Stored>(i) + d * rows.col_stride, rows.cols - d, rows.col_stride);
  }

  template <class Body>
  void for_each_of_tile(Body body) const {
    for (Index j = 0; j < tile_.keys.size(); ++j) {
      for (Index i = 0; i < tile_.queries.size(); i += kLanes<T>) body(j, i);
    }
  }

  bool is_on_, is_active_ = false;
  Tile tile_;
  RowBuffer<T> scores_, copy_;
  Block finite_;
};

}  // namespace
}  // namespace flash::cpu
