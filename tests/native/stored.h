// A tensor for kernel_check.cpp, whose elements are read and written as doubles.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "core/operand.h"

namespace flash {

class Stored {
 public:
  // Starts as NaN. With `by_column`, each slice lies transposed in memory.
  Stored(DType dtype, Index slices, Index rows, Index cols, bool by_column = false)
      : slices_(slices),
        bytes_(slices * rows * cols * size_of(dtype), char(0xFF)),
        first_{bytes_.data(),
               dtype,
               rows,
               cols,
               rows == 1   ? 0
               : by_column ? 1
                           : cols,
               cols == 1   ? 0
               : by_column ? rows
                           : 1} {}

  DType dtype() const { return first_.dtype; }
  Index size() const { return slices_ * first_.rows * first_.cols; }
  Matrix matrix() const { return first_; }
  Operand operand(Index heads) const {
    return {first_, std::array{slices_}, std::array{first_.rows * first_.cols}, std::array{heads}};
  }

  // Indices count in row-major order.
  double get(Index index) const {
    if (dtype() == DType::kFloat64) return *at<double>(index);
    if (dtype() == DType::kFloat32) return *at<float>(index);
    const std::uint32_t bits = *at<std::uint16_t>(index), exponent = bits >> 10 & 31;
    if (dtype() == DType::kBFloat16) return std::bit_cast<float>(bits << 16);
    const double size = exponent == 31 ? (bits & 1023 ? NAN : INFINITY)
                                       : std::ldexp((bits & 1023) + (exponent ? 1024 : 0),
                                                    int(std::max(exponent, 1u)) - 25);
    return bits >> 15 ? -size : size;
  }

  // For zero, infinities, and values that the type holds exactly as normal numbers.
  void set(Index index, double value) {
    const auto bits = std::bit_cast<std::uint32_t>(float(value)), size = bits & 0x7FFFFFFF;
    const std::uint32_t half = size == 0           ? 0
                               : std::isinf(value) ? 0x7C00
                                                   : (size >> 13) - (112 << 10);
    if (dtype() == DType::kFloat64) *at<double>(index) = value;
    if (dtype() == DType::kFloat32) *at<float>(index) = value;
    if (dtype() == DType::kBFloat16) *at<std::uint16_t>(index) = bits >> 16;
    if (dtype() == DType::kFloat16) *at<std::uint16_t>(index) = half | bits >> 31 << 15;
  }

 private:
  template <class T>
  T* at(Index index) const {
    const Index within = index % (first_.rows * first_.cols);
    return first_.row<T>(within / first_.cols) + within % first_.cols * first_.col_stride +
           (index - within);
  }

  Index slices_;
  std::vector<char> bytes_;
  Matrix first_;
};

}  // namespace flash
