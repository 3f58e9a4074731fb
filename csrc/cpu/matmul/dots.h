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

// The most columns that `dots` takes in one pass.
template <class T>
constexpr int kDotColumns = std::min(4, kLanes<T> / 2);

// In place of a Lookahead, for rows that follow each other in memory and are read only once. Each
// step fetches as much as it reads, a little further on, which comes close to the memory's speed.
struct Streamed {
  static constexpr Index kAhead = 2048;
};

// Lane r * kCols + k is a[r] . b[k]. Rows of a from `rows` on repeat the last.
template <class T, int kCols, class Stored, class Fetch>
FLASH_INLINE Vec<T> dot_lanes(Rows<Stored> a, Index rows, Rows<T> b, Index depth, Fetch& fetch) {
  constexpr int kRows = kLanes<T> / kCols, kTogether = std::min(4, kRows);
  constexpr bool kStreams = std::is_same_v<Fetch, Streamed>;
  constexpr Index kStepBytes = kTogether * kLanes<T> * sizeof(Stored);
  Vec<T> sums[kLanes<T>] = {};
  FLASH_UNROLL for (int first = 0; first < kRows; first += kTogether) {
    if (first >= rows) break;
    const auto add = [&](Index d, Index count) __attribute__((always_inline)) {
      FLASH_UNROLL for (int r = first; r < first + kTogether; ++r) {
        const Vec<T> row = load_as<T>(a[std::min<Index>(r, rows - 1)] + d, count);
        FLASH_UNROLL for (int k = 0; k < kCols; ++k) sums[r * kCols + k] += row * load(b[k] + d);
      }
    };
    Index d = 0;
    std::uintptr_t ahead =
        std::uintptr_t(a[first]) + kTogether * a.stride * sizeof(Stored) + Streamed::kAhead;
    for (; d + kLanes<T> <= depth; d += kLanes<T>, ahead += kStepBytes) {
      FLASH_UNROLL for (Index at = 0; at < kStepBytes; at += kCacheLine) {
        if (kStreams) __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
      }
      // These products are bound by memory, so they fetch for the next one too.
      if constexpr (!kStreams) fetch.advance(kStepBytes * (kCols < 4 ? 4 : 3) / 2);
      add(d, kLanes<T>);
    }
    if (d < depth) add(d, depth - d);
  }
  return sum_each<T>(sums);
}

// c[i][j] = a[i] . b[j]. The rows of b hold zeros from `size.depth` to the end of their last
// vector. Those of c are whole vectors, or else as long as one pass is wide.
template <class T, int kCols = kDotColumns<T>, class Stored, class Fetch>
void dots(Rows<Stored> a, Rows<T> b, Extent size, Rows<T> c, Fetch& fetch) {
  constexpr int kRows = kLanes<T> / kCols;
  Index j = 0;
  for (; j + kCols <= size.cols; j += kCols) {
    for (Index i = 0; i < size.rows; i += kRows) {
      T results[kLanes<T>];
      const bool packed = c.stride == kCols;
      store(packed ? c[i] : results,
            dot_lanes<T, kCols>(a.from(i), size.rows - i, b.from(j), size.depth, fetch));
      for (Index r = 0; !packed && r < std::min<Index>(kRows, size.rows - i); ++r) {
        std::copy_n(results + r * kCols, kCols, c[i + r] + j);
      }
    }
  }
  if constexpr (kCols > 1) {
    if (j < size.cols) {
      dots<T, kCols / 2>(a, b.from(j), {size.rows, size.cols - j, size.depth}, c.from(0, j), fetch);
    }
  }
}

}  // namespace
}  // namespace flash::cpu
