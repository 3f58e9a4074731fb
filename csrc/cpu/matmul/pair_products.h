// The `Products` of bfloat16 on instructions that multiply pairs, at twice float32's rate.
//
// Two elements that follow each other along a product's depth share 32 bits, which are kept in a
// float. Register tiles and transposes then work as they do on floats, over half the depth.
// Inputs are multiplied exactly. Tiles are rounded to bfloat16 first, as on every matrix unit.
//
// The instruction set's file defines:
//   multiply_add_pairs(sum, a, b)  sum + a.first * b.first + a.second * b.second, lane by lane
//   round_to_pairs(a, b)           the elements of a and then of b, as bfloat16
//   interleave_halves(x)           element i of x's first half beside element i of its second
#pragma once

#include "cpu/matmul/products.h"

namespace flash::cpu {
namespace {

struct PairArithmetic {
  static constexpr bool kScalesProducts = true;
  FLASH_INLINE static Floats multiply_add(Floats sum, float left, Floats right) {
    return multiply_add_pairs(sum, Floats(Words{} + std::bit_cast<std::uint32_t>(left)), right);
  }
  static void multiply(Scalars<float> a, Rows<float> b, Extent size, Into<float> c,
                       Lookahead& lookahead) {
    product<float, PairArithmetic>(a, b, size, c, lookahead);
  }
};

// `Multiplier` is PairArithmetic, or a matrix unit with the same `multiply`.
template <class Multiplier>
class PairProducts {
  static constexpr Index kSide = kLanes<float>;

  // The rows with neighbouring columns paired: where they lie if that serves, or else in `buffer`.
  static Rows<float> pair_columns(const Matrix& rows, Rows<float> buffer) {
    if (rows.col_stride == 1 &&
        (rows.cols | rows.row_stride | reinterpret_cast<Index>(rows.data) / 2) % 2 == 0) {
      return {rows.row<float>(0), rows.row_stride / 2};
    }
    for (Index i = 0; i < rows.rows; ++i) {
      for (Index j = 0; j < rows.cols; j += 2 * kSide) {
        store(buffer[i] + j / 2, round_to_pairs(widened(rows, i, j), widened(rows, i, j + kSide)));
      }
    }
    return buffer;
  }

  FLASH_INLINE static Floats widened(const Matrix& rows, Index i, Index j) {
    if (i >= rows.rows || j >= rows.cols) return Floats{};
    return load_as<float>(rows.row<BFloat>(i) + j * rows.col_stride, rows.cols - j,
                          rows.col_stride);
  }

 public:
  using T = float;
  using Unit = Multiplier;
  static constexpr bool kRoundsTiles = true;

  class Block {
   public:
    Block(Index capacity, Index width)
        : column_buffer_(capacity, ceil_div(width, 2)), row_pairs_(capacity / 2, width) {}

    void stage(const Matrix& rows, Use use, Index) {
      if (use & kForScores) column_pairs_ = pair_columns(rows, column_buffer_);
      for (Index i = 0; use & kForSums && i < rows.rows; i += 2) {
        for (Index j = 0; j < rows.cols; j += kSide) {
          store(row_pairs_[i / 2] + j,
                Floats(Words(widened(rows, i, j)) >> 16 | Words(widened(rows, i + 1, j))));
        }
      }
    }

   private:
    friend PairProducts;
    RowBuffer<float> column_buffer_, row_pairs_;
    Rows<float> column_pairs_;
  };

  class QueryBlock {
   public:
    QueryBlock(Index capacity, Index width)
        : depth_(ceil_div(width, 2)), panels_(capacity, depth_), buffer_(kPanel, depth_) {}

    // The factor would round the queries, so it waits for their products.
    void pack(const Matrix& rows, float factor, Index) {
      factor_ = factor;
      for (Index i = 0; i < rows.rows; i += kPanel) {
        const Matrix panel = rows.block(Range{0, rows.rows}.piece(i, kPanel));
        transpose_bits(pair_columns(panel, buffer_).matrix(panel.rows, depth_), panels_.from(i));
      }
    }

    bool can_pack(Index) const { return false; }

   private:
    friend PairProducts;
    Index depth_;
    float factor_ = 1;
    Panels<float> panels_;
    RowBuffer<float> buffer_;
  };

  PairProducts(BlockSize block, Traffic traffic)
      : lookahead(traffic), pairs_(block.keys, std::min(block.queries, kPanel)) {}

  void scores(const Block& keys, Range down, const QueryBlock& queries, Range across,
              Rows<float> tile) {
    multiply(as_is(keys.column_pairs_.from(down.begin)), queries.panels_.from(across.begin),
             {down.size(), across.size(), queries.depth_}, overwrite(tile), &queries.factor_, 0);
  }

  // Rounded weights are scaled back to their former sum. Otherwise an error in proportion to the
  // values' mean would enter the result, and through delta the gradients.
  void sum_over_keys(Rows<float> tile, Index queries, const Block& keys, Range down, Index width,
                     Into<float> out, bool are_weights) {
    const Index count = down.size();
    const Floats ones = Floats(Words{} + 0x3F803F80);
    const auto weighs = splat<float>(are_weights) != 0;
    alignas(kCacheLine) float corrections[kPanel];
    for (Index i = 0; i < queries; i += kSide) {
      Floats exact{}, rounded{};
      for (Index j = 0; j < count; j += 2) {
        const Floats first = load(tile[j] + i),
                     second = j + 1 < count ? load(tile[j + 1] + i) : Floats{};
        const Floats pair = interleave_halves(round_to_pairs(first, second));
        store(pairs_[j / 2] + i, pair);
        exact += first + second;
        rounded = multiply_add_pairs(rounded, pair, ones);
      }
      store(rounding_errors_ + i, rounded - exact);
      store(corrections + i, rounded > 0 && weighs ? exact / rounded : splat(1.0f));
    }
    multiply(transposed<float>(pairs_), keys.row_pairs_.from(down.begin / 2),
             {queries, width, ceil_div(count, 2)}, out, corrections, 1);
  }

  // For each query of the last such tile, what rounding added to its sum.
  const float* rounding_errors() const { return rounding_errors_; }

  void sum_over_queries(Rows<float> tile, Index keys, const Block& queries, Range across,
                        Index width, Into<float> out) {
    const Index count = across.size();
    const auto part = [count](const float* row, Index i) {
      return i < count ? load_as<float>(row + i, count - i) : Floats{};
    };
    for (Index j = 0; j < keys; ++j) {
      for (Index i = 0; i < count; i += 2 * kSide)
        store(pairs_[j] + i / 2, round_to_pairs(part(tile[j], i), part(tile[j], i + kSide)));
    }
    constexpr float kOne = 1;
    multiply(as_is<float>(pairs_), queries.row_pairs_.from(across.begin / 2),
             {keys, width, ceil_div(count, 2)}, out, &kOne, 0);
  }

  Lookahead lookahead;

 private:
  void multiply(Scalars<float> a, Rows<float> b, Extent size, Into<float> c, const float* factors,
                Index step) {
    c.factors = factors;
    c.factor_step = step;
    Unit::multiply(a, b, size, c, lookahead);
  }

  RowBuffer<float> pairs_;
  float rounding_errors_[kPanel];
};

}  // namespace
}  // namespace flash::cpu
