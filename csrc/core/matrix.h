// Index ranges and strided two-dimensional views: the vocabulary of every kernel.
#pragma once

#include <algorithm>
#include <cstdint>

namespace flash {

using Index = std::int64_t;

constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }

// The half-open interval [begin, end).
struct Range {
  Index begin = 0, end = 0;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;

  Range shifted(Index by) const { return {begin + by, end + by}; }
  Range clipped(Range to) const { return {std::max(begin, to.begin), std::min(end, to.end)}; }
  // At most `size` indices of this range, from `first` on.
  Range piece(Index first, Index size) const { return {first, std::min(first + size, end)}; }
  // The smallest range that holds this one and `other`.
  Range hull(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

enum class DType {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kKeep,   // a boolean mask in which true keeps
  kBlock,  // a boolean mask in which true blocks
  kInt64,
};

constexpr Index size_of(DType dtype) {
  constexpr Index sizes[] = {8, 4, 2, 2, 1, 1, 8};
  return sizes[static_cast<int>(dtype)];
}

// The type in which the kernels compute and accumulate for inputs of `dtype`.
constexpr DType compute_type(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// A view that owns nothing. Strides count elements, and 0 broadcasts.
struct Matrix {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  Index rows = 0, cols = 0;
  Index row_stride = 0, col_stride = 0;

  explicit operator bool() const { return data != nullptr; }

  template <class Element>
  Element* row(Index index) const {
    return reinterpret_cast<Element*>(data) + index * row_stride;
  }

  Matrix block(Range down, Range across) const {
    const Index offset = (down.begin * row_stride + across.begin * col_stride) * size_of(dtype);
    return {data + offset, dtype, down.size(), across.size(), row_stride, col_stride};
  }
  Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }
  Matrix block(Range down) const { return block(down, {0, cols}); }
};

}  // namespace flash
