// The product with a right factor of very few columns, as dot products along the depth.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

// out[i] = a[i] . b[i], for matrices of any strides, and then zeros up to a whole vector.
template <class T, class StoredA, class StoredB>
void row_dots(const Matrix a, const Matrix b, T* out) {
  const bool consecutive = a.col_stride == 1 && b.col_stride == 1;
  for (Index first = 0; first < a.rows; first += kLanes<T>) {
    Vec<T> sums[kLanes<T>];
    for (Index i = first; i < first + kLanes<T>; ++i) {
      Vec<T> sum{};
      for_each_vector<T>(
          i < a.rows ? a.cols : 0, consecutive, [&](Index d, Index n, Index s) FLASH_LAMBDA {
            const Index step_a = s == 1 ? 1 : a.col_stride, step_b = s == 1 ? 1 : b.col_stride;
            sum += load_as<T>(a.row<StoredA>(i) + d * step_a, n, step_a) *
                   load_as<T>(b.row<StoredB>(i) + d * step_b, n, step_b);
          });
      sums[i - first] = sum;
    }
    store(out + first, sum_each<T>(sums));
  }
}

// The most columns that `dots` takes in one pass.
template <class T>
constexpr int kDotColumns = std::min(4, kLanes<T> / 2);

template <class T>
bool is_one_pass(Index cols) {
  return cols <= kDotColumns<T> && std::has_single_bit<std::size_t>(cols);
}

// Lane r * kCols + k is a[r] . b[k]. Rows of a from `rows` on repeat the last.
template <class T, int kCols, class Stored>
FLASH_INLINE Vec<T> dot_lanes(Rows<Stored> a, Index rows, Rows<T> b, Index depth,
                              Lookahead::Pace& pace) {
  constexpr int kRows = kLanes<T> / kCols, kTogether = std::min(4, kRows);
  Vec<T> sums[kLanes<T>] = {};
  FLASH_UNROLL for (int first = 0; first < kRows; first += kTogether) {
    if (first >= rows) break;
    const auto add = [&](Index d, Index count) FLASH_LAMBDA {
      FLASH_UNROLL for (int r = first; r < first + kTogether; ++r) {
        const Vec<T> row = load_as<T>(a[std::min<Index>(r, rows - 1)] + d, count);
        FLASH_UNROLL for (int k = 0; k < kCols; ++k) sums[r * kCols + k] += row * load(b[k] + d);
      }
    };
    Index d = 0;
    for (; d + kLanes<T> <= depth; d += kLanes<T>) {
      pace.after(kTogether * kCols * kLanes<T>);
      add(d, kLanes<T>);
    }
    if (d < depth) add(d, depth - d);
  }
  return sum_each<T>(sums);
}

template <class T, int kCols, class Stored>
FLASH_INLINE void dot_columns(Rows<Stored> a, Rows<T> b, Extent size, Rows<T> c,
                              Lookahead::Pace& pace) {
  constexpr int kRows = kLanes<T> / kCols;
  Index j = 0;
  for (; j + kCols <= size.cols; j += kCols) {
    for (Index i = 0; i < size.rows; i += kRows) {
      T results[kLanes<T>];
      const bool packed = c.stride == kCols;
      store(packed ? c[i] : results,
            dot_lanes<T, kCols>(a.from(i), size.rows - i, b.from(j), size.depth, pace));
      for (Index r = 0; !packed && r < std::min<Index>(kRows, size.rows - i); ++r) {
        std::copy_n(results + r * kCols, kCols, c[i + r] + j);
      }
    }
  }
  if constexpr (kCols > 1) {
    if (j < size.cols) {
      dot_columns<T, kCols / 2>(a, b.from(j), {size.rows, size.cols - j, size.depth}, c.from(0, j),
                                pace);
    }
  }
}

// c[i][j] = a[i] . b[j]. The rows of b hold zeros from `size.depth` to the end of their last
// vector. Those of c are whole vectors, or else as long as one pass is wide.
template <class T, class Stored>
[[gnu::noinline]] void dots(Rows<Stored> a, Rows<T> b, Extent size, Rows<T> c,
                            Lookahead& lookahead) {
  Lookahead::Pace pace(lookahead);
  dot_columns<T, kDotColumns<T>>(a, b, size, c, pace);
}

}  // namespace
}  // namespace flash::cpu
