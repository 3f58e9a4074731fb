// The product with a right factor of very few columns, as dot products along the depth.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

// Returns the vector whose lane i is the sum of all lanes of sums[i].
template <class T, int kRun = kLanes<T> / 2>
FLASH_INLINE Vec<T> sum_each(Vec<T>* sums) {
  FLASH_UNROLL for (int i = 0; i < kRun; ++i) {
    const Vec<T> a = sums[i], b = sums[i + kRun];
    sums[i] = alternate<T, kRun, false>(a, b) + alternate<T, kRun, true>(a, b);
  }
  if constexpr (kRun > 1) return sum_each<T, kRun / 2>(sums);
  return sums[0];
}

// out[i] = a[i] . b[i], for matrices of any strides.
template <class T, class StoredA, class StoredB>
void row_dots(const Matrix a, const Matrix b, T* out) {
  for (Index i = 0; i < a.rows; ++i) {
    Vec<T> sum{};
    for (Index d = 0; d < a.cols; d += kLanes<T>) {
      sum += load_as<T>(a.row<StoredA>(i) + d * a.col_stride, a.cols - d, a.col_stride) *
             load_as<T>(b.row<StoredB>(i) + d * b.col_stride, b.cols - d, b.col_stride);
    }
    out[i] = sum_lanes<T>(sum);
  }
}

// c[i][j] = a[i] . b[j]. The rows of b hold zeros from `size.depth` to the end of their last
// vector.
template <class T, int kCols = std::min(4, kLanes<T> / 2), class Stored>
void dots(Rows<Stored> a, Rows<T> b, Extent size, Rows<T> c, Lookahead& lookahead) {
  constexpr int kRows = std::min(8, kLanes<T> / kCols);
  Index j = 0;
  for (; j + kCols <= size.cols; j += kCols) {
    for (Index i = 0; i < size.rows; i += kRows) {
      // These products are bound by memory, so they fetch for the next one too.
      lookahead.advance(2 * kRows * size.depth * sizeof(Stored));
      const Stored* left[kRows];
      FLASH_UNROLL for (int r = 0; r < kRows; ++r) left[r] = a[std::min(i + r, size.rows - 1)];
      Vec<T> sums[kLanes<T>] = {};
      const auto add = [&](Index d, Index count) __attribute__((always_inline)) {
        FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec<T> row = load_as<T>(left[r] + d, count);
          FLASH_UNROLL for (int k = 0; k < kCols; ++k) sums[r * kCols + k] +=
              row * load(b[j + k] + d);
        }
      };
      Index d = 0;
      for (; d + kLanes<T> <= size.depth; d += kLanes<T>) add(d, kLanes<T>);
      if (d < size.depth) add(d, size.depth - d);
      T results[kLanes<T>];
      store(results, sum_each<T>(sums));
      for (int r = 0; r < std::min<Index>(kRows, size.rows - i); ++r) {
        std::copy_n(results + r * kCols, kCols, c[i + r] + j);
      }
    }
  }
  if constexpr (kCols > 1) {
    if (j < size.cols)
      dots<T, kCols / 2>(a, b.from(j), {size.rows, size.cols - j, size.depth}, c.from(0, j),
                         lookahead);
  }
}

}  // namespace
}  // namespace flash::cpu
