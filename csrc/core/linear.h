// A linear layer and what follows it: residual + dropout(activation(left * right + bias)).
#pragma once

#include <array>
#include <span>

#include "core/dropout.h"

namespace flash {

// out = left * right + bias, all of one type. The factors have any strides.
struct Matmul {
  Matrix left, right;
  Matrix bias;  // one row, optional
  Matrix out;   // dense

  // With a side shorter than this, packing the factors costs more than it gains.
  static constexpr Index kLeastSide = 16;

  bool is_large() const { return std::min({out.rows, out.cols, left.cols}) >= kLeastSide; }
  // Whether it is a few rows against weights that can be read where they lie.
  bool has_few_rows() const {
    return out.rows < kLeastSide && (right.row_stride == 1 || right.col_stride == 1);
  }
};

// The values of Activation in flash_ext/_backends/portable/linear.py.
enum class Activation { kNone, kRelu, kGelu };

// Forward, out = residual + dropout(activation(input)). Backward, `input` is the result's gradient.
// Dropout sees one head. The matrices are dense and of one type, and `out` may be `input`.
struct Epilogue {
  bool backward = false;
  Activation activation = Activation::kNone;
  Dropout dropout;

  Matrix input, out;
  Matrix residual;  // forward, optional
  Matrix saved;     // backward: GELU's input, or ReLU's result, which also shows what was dropped
  // On the CPU, optional: for each row of `out`, the row of the others that it comes from.
  std::span<const Index> source_rows;

  bool is_identity() const {
    return activation == Activation::kNone && !dropout && !residual && source_rows.empty();
  }
  bool draws_bits() const { return dropout && !(backward && activation == Activation::kRelu); }
};

// Asks which rows of `grad` are exactly zero, with finite rows in the `factors` that are given.
struct RowSearch {
  Matrix grad;
  std::array<Matrix, 2> factors;
  char* is_idle;  // the answers
};

}  // namespace flash
