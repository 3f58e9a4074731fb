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
 public:
  using T = Real;
  using Unit = PlainArithmetic;  // of which each thread holds one while it works

  // Rows of keys, values, queries or the result's gradient.
  class Block {
   public:
    Block(Index capacity, Index width) : buffer_(capacity, width) {}
    void stage(const Matrix& rows, Use, bool reused) {
      rows_ = cpu::stage<T>(rows, buffer_, reused);
    }

   private:
    friend WideProducts;
    RowBuffer<T> buffer_;
    Rows<T> rows_;
  };

  // Queries, or the result's gradient, as the other factor of a tile of scores.
  class QueryBlock {
    // With so few queries, their lanes would be mostly empty, and scores are dot products instead.
    static constexpr Index kFew = kLanes<T> / 2;

   public:
    QueryBlock(Index capacity, Index width)
        : width_(width), panels_(capacity, width), few_(kFew, width) {}

    // The choice rests on the sequence and not on the block, so that both passes round alike.
    void pack(const Matrix& rows, T factor, Index sequence_length) {
      has_few_ = sequence_length <= kFew;
      if (has_few_) {
        copy_rows<T>(rows, few_);
        return write_rows<T>(few_.matrix(rows.rows, width_), few_, Uniform<T>{factor});
      }
      for (Index i = 0; i < rows.rows; i += kPanel) {
        copy_transposed<T>(rows.block(Range{0, rows.rows}.piece(i, kPanel)), factor,
                           panels_.from(i));
      }
    }

   private:
    friend WideProducts;
    Index width_;
    bool has_few_ = false;
    Panels<T> panels_;
    RowBuffer<T> few_;
  };

  explicit WideProducts(BlockSize) {}

  // In these three, the ranges count from the first rows of the blocks.

  // tile[j][i] = keys[j] . queries[i]
  void scores(const Block& keys, Range down, const QueryBlock& queries, Range across,
              Rows<T> tile) {
    const Extent size{down.size(), across.size(), queries.width_};
    const Rows<T> rows = keys.rows_.from(down.begin);
    if (queries.has_few_) return dots<T>(rows, queries.few_, size, tile, lookahead);
    product(as_is(rows), queries.panels_.from(across.begin), size, overwrite(tile), lookahead);
  }

  // out[i] += sum of tile[j][i] * keys[j]. `are_weights` says that the tile is not negative.
  void sum_over_keys(Rows<T> tile, Index queries, const Block& keys, Range down, Index width,
                     Into<T> out, bool /*are_weights*/) {
    product(transposed(tile), keys.rows_.from(down.begin), {queries, width, down.size()}, out,
            lookahead);
  }

  // out[j] += sum of tile[j][i] * queries[i]
  void sum_over_queries(Rows<T> tile, Index keys, const Block& queries, Range across, Index width,
                        Into<T> out) {
    product(as_is(tile), queries.rows_.from(across.begin), {keys, width, across.size()}, out,
            lookahead);
  }

  Lookahead lookahead;
};

}  // namespace
}  // namespace flash::cpu
