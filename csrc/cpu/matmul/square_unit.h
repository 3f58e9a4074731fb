// The product of bfloat16 pairs on Arm's matrix instruction, whose registers hold 2 x 2 words.
//
// The instruction set's file defines `multiply_add_squares(sum, a, b)`. It adds a * transpose(b),
// so `a` has two pairs along the depth for each of two rows, and `b` for each of two columns.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

class SquareUnit {
  static constexpr int kSide = kLanes<float>, kRows = 8;

 public:
  // As `product`.
  static void multiply(Scalars<float> a, Rows<float> b, Extent size, Into<float> c,
                       Lookahead& lookahead) {
    Lookahead::Pace pace(lookahead);
    for (Index i = 0; i < size.rows; i += kRows) {
      const Index rows = std::min<Index>(kRows, size.rows - i);
      for (Index j = 0; j < size.cols; j += 2 * kSide) {
        pace.after(2 * kRows * kSide * size.depth);
        (size.cols - j > kSide ? tile<2> : tile<1>)(a.from(i), b.from(0, j), rows, size.depth,
                                                    c.from(i, j));
      }
    }
  }

 private:
  using Left = Floats[kRows / 2];

  FLASH_INLINE static Floats lower(Floats x, Floats y) {
    return __builtin_shufflevector(x, y, 0, 4, 1, 5);
  }
  FLASH_INLINE static Floats upper(Floats x, Floats y) {
    return __builtin_shufflevector(x, y, 2, 6, 3, 7);
  }

  // Two steps of the depth, for a whole tile whose rows or whose steps are consecutive.
  FLASH_INLINE static void load_across(const Scalars<float>& a, Left& left) {
    FLASH_UNROLL for (int r = 0; r < kRows; r += kSide) {
      const Floats first = load(a.data + r), second = load(a.data + a.depth_stride + r);
      left[r / 2] = lower(first, second);
      left[r / 2 + 1] = upper(first, second);
    }
  }
  FLASH_INLINE static void load_along(const Scalars<float>& a, Left& left) {
    FLASH_UNROLL for (int r = 0; r < kRows; r += 2) {
      Pack<float, 2> first, second;
      std::memcpy(&first, a.from(r).data, sizeof first);
      std::memcpy(&second, a.from(r + 1).data, sizeof second);
      left[r / 2] = __builtin_shufflevector(first, second, 0, 1, 2, 3);
    }
  }
  // The same for any tile, with zeros past its rows and steps.
  FLASH_INLINE static void load_edge(const Scalars<float>& a, Index rows, Index steps, Left& left) {
    FLASH_UNROLL for (int word = 0; word < 2 * kRows; ++word) {
      const int r = word / 2, d = word % 2;
      left[word / kSide][word % kSide] =
          r < rows && d < steps ? a.from(r).data[d * a.depth_stride] : 0;
    }
  }

  template <int kVectors>
  static void tile(Scalars<float> a, Rows<float> b, Index rows, Index depth, Into<float> c) {
    Floats sums[kRows / 2][2 * kVectors] = {};
    const auto add_steps = [&](Index steps, auto load_left) FLASH_LAMBDA {
      Left left = {};
      load_left(left);
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats first = load(b[0] + v * kSide);
        const Floats second = steps > 1 ? load(b[1] + v * kSide) : Floats{};
        FLASH_UNROLL for (int r = 0; r < kRows / 2; ++r) {
          Floats* row = sums[r] + 2 * v;
          row[0] = multiply_add_squares(row[0], left[r], lower(first, second));
          row[1] = multiply_add_squares(row[1], left[r], upper(first, second));
        }
      }
      a.data += steps * a.depth_stride;
      b = b.from(steps);
      depth -= steps;
    };
    while (depth > 1 && rows == kRows && a.depth_stride == 1)
      add_steps(2, [&](Left& left) FLASH_LAMBDA { load_along(a, left); });
    while (depth > 1 && rows == kRows && a.row_stride == 1)
      add_steps(2, [&](Left& left) FLASH_LAMBDA { load_across(a, left); });
    while (depth > 0) {
      add_steps(std::min<Index>(depth, 2),
                [&](Left& left) FLASH_LAMBDA { load_edge(a, rows, depth, left); });
    }

    FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats first = sums[r / 2][2 * v], second = sums[r / 2][2 * v + 1];
        const Floats product = r % 2 == 0 ? alternate<float, 2, false>(first, second)
                                          : alternate<float, 2, true>(first, second);
        if (r < rows) c.put(r, v * kSide, product);
      }
    }
  }
};

}  // namespace
}  // namespace flash::cpu
