// The seam between attention and the hardware that multiplies.
//
// A `Products` class stages blocks of rows and multiplies them with tiles. A tile is stored
// transposed, one row per key, so that queries lie along the vector lanes. The softmax's maxima and
// sums are then lane-wise. This one widens every type to T; pair_products.h has another.
#pragma once

#include "cpu/matmul/dots.h"
#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

// How a block of rows will be used: against a QueryBlock, against a tile, or both.
enum Use { kForScores = 1, kForSums = 2, kForBoth = 3 };

// Panels of transposed queries, one below the other.
template <class T>
class Panels {
 public:
  Panels(Index capacity, Index depth)
      : depth_(depth), buffer_(ceil_div(capacity, kPanel) * depth, std::min(capacity, kPanel)) {}

  // `query` counts from the block's first.
  Rows<T> from(Index query) const { return buffer_.from(query / kPanel * depth_, query % kPanel); }

 private:
  Index depth_;
  RowBuffer<T> buffer_;
};

template <class Real>
class WideProducts {
  // With so few queries, their lanes would be mostly empty, and scores are dot products instead.
  static constexpr Index kFew = kLanes<Real> / 2;

 public:
  using T = Real;
  using Unit = PlainArithmetic;  // of which each thread holds one while it works
  static constexpr bool kRoundsTiles = false;

  // Rows of keys, values, queries or the result's gradient.
  class Block {
   public:
    Block(Index capacity, Index width) : buffer_(capacity, width) {}

    // `partners` is how many rows of the other factor will meet these.
    void stage(const Matrix& rows, Use use, Index partners) {
      rows_ = rows;
      if (serves_in_place(rows, use, partners)) return;
      copy_rows<T>(rows, buffer_);
      rows_ = buffer_.matrix(rows.rows, rows.cols);
    }

   private:
    friend WideProducts;

    bool serves_in_place(const Matrix& rows, Use use, Index partners) const {
      if (rows.col_stride != 1 || (use & kForSums && rows.cols % kLanes<T> != 0)) return false;
      if (rows.dtype != kDTypeOf<T>) return partners <= kFew;
      if (rows.row_stride == rows.cols && (kHasWideTiles || use == kForScores)) return true;
      // A column of the rows falls into few of the cache's sets if their stride is a round number.
      constexpr Index kWayBytes = 4096, kSpareWays = 4;
      const Index stride = rows.row_stride * sizeof(T) | kWayBytes;
      return partners <= kCell || rows.rows * (stride & -stride) <= kSpareWays * kWayBytes;
    }

    // Calls `body` with the rows from `first` on, in the type that they have.
    template <class Body>
    FLASH_INLINE void with_rows(Index first, Body body) const {
      with_number_type<T>(rows_.dtype, [&]<class Stored>() {
        body(Rows<Stored>{rows_.row<Stored>(first), rows_.row_stride});
      });
    }

    RowBuffer<T> buffer_;
    Matrix rows_;
  };

  // Queries, or the result's gradient, as the other factor of a tile of scores.
  class QueryBlock {
   public:
    QueryBlock(Index capacity, Index width)
        : width_(width), panels_(capacity, width), few_(kFew, width) {}

    // The choice rests on the sequence and not on the block, so that both passes round alike.
    void pack(const Matrix& rows, T factor, Index sequence_length) {
      has_few_ = sequence_length <= kFew;
      if (has_few_) {
        copy_rows<T>(rows, few_);
        for (Index i = 0; i < rows.rows; ++i) {
          for (Index j = 0; j < width_; j += kLanes<T>)
            store(few_[i] + j, load(few_[i] + j) * factor);
        }
        return;
      }
      for (Index i = 0; i < rows.rows; i += kPanel) {
        copy_transposed<T>(rows.block(Range{0, rows.rows}.piece(i, kPanel)), factor,
                           panels_.from(i));
      }
    }

    // Whether a tile of this many queries may have its rows packed, several keys to a vector.
    bool can_pack(Index queries) const { return has_few_ && is_one_pass<T>(queries); }

   private:
    friend WideProducts;
    Index width_;
    bool has_few_ = false;
    Panels<T> panels_;
    RowBuffer<T> few_;
  };

  WideProducts(BlockSize, Traffic traffic) : lookahead(traffic) {}

  // In these three, the ranges count from the first rows of the blocks.

  // tile[j][i] = keys[j] . queries[i]
  void scores(const Block& keys, Range down, const QueryBlock& queries, Range across,
              Rows<T> tile) {
    const Extent size{down.size(), across.size(), queries.width_};
    if (queries.has_few_) {
      return keys.with_rows(down.begin,
                            [&](auto rows) { dots<T>(rows, queries.few_, size, tile, lookahead); });
    }
    const Rows<T> rows{keys.rows_.template row<T>(down.begin), keys.rows_.row_stride};
    product(as_is(rows), queries.panels_.from(across.begin), size, overwrite(tile), lookahead);
  }

  // out[i] += sum of tile[j][i] * keys[j]. `are_weights` says that the tile is not negative.
  void sum_over_keys(Rows<T> tile, Index queries, const Block& keys, Range down, Index width,
                     Into<T> out, bool /*are_weights*/) {
    sum(transposed(tile), keys, down.begin, {queries, width, down.size()}, out);
  }

  // out[j] += sum of tile[j][i] * queries[i]
  void sum_over_queries(Rows<T> tile, Index keys, const Block& queries, Range across, Index width,
                        Into<T> out) {
    sum(as_is(tile), queries, across.begin, {keys, width, across.size()}, out);
  }

  Lookahead lookahead;

 private:
  void sum(const Scalars<T>& tile, const Block& block, Index first, const Extent& size,
           const Into<T>& out) {
    block.with_rows(first, [&](auto rows) { product(tile, rows, size, out, lookahead); });
  }
};

}  // namespace
}  // namespace flash::cpu
