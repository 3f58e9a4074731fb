// Moves blocks between tensors, of any type and strides, and the layouts that products read.
#pragma once

#include "cpu/simd/convert.h"

namespace flash::cpu {
namespace {

// Rows, usually of the compute type, each readable in whole vectors.
template <class T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;

  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index col = 0) const { return {data + row * stride + col, stride}; }
  Matrix matrix(Index rows, Index cols) const {
    return {reinterpret_cast<char*>(data), kDTypeOf<T>, rows, cols, stride, 1};
  }
};

// Scratch for rows of `cols` elements.
template <class T>
class RowBuffer : public Rows<T> {
 public:
  RowBuffer(Index rows, Index cols) : memory_(rows * stride_for(cols)) {
    this->data = memory_.data();
    this->stride = stride_for(cols);
  }

  void clear(Index rows) const { std::fill_n(this->data, rows * this->stride, T{0}); }

 private:
  // Long rows take an odd number of cache lines, so that a column spreads over all cache sets.
  static Index stride_for(Index cols) {
    constexpr Index kLine = kCacheLine / sizeof(T);
    const Index lines = ceil_div(cols, kLine);
    return (lines > 4 ? lines | 1 : lines) * kLine;
  }

  Scratch<T> memory_;
};

// Converts `from` into `to`, and zeroes the rest of each row's last vector.
template <class T>
void copy_rows(const Matrix& from, Rows<T> to) {
  with_number_type<T>(from.dtype, [=]<class Stored>() {
    for (Index i = 0; i < from.rows; ++i) {
      const Stored* row = from.row<Stored>(i);
      for (Index j = 0; j < from.cols; j += kLanes<T>) {
        store(to[i] + j, load_as<T>(row + j * from.col_stride, from.cols - j, from.col_stride));
      }
    }
  });
}

// Calls `sink(j, i, v)`, where v holds column j of `from` from row i on, and zeros past its end.
template <class T, class Stored, class Sink>
FLASH_INLINE void for_each_column(const Matrix from, Sink sink) {
  constexpr Index kSide = kLanes<T>;
  for (Index i = 0; i < from.rows; i += kSide) {
    for (Index j = 0; j < from.cols; j += kSide) {
      const Stored* corner = from.row<Stored>(i) + j * from.col_stride;
      Vec<T> square[kSide];
      if (i + kSide <= from.rows && j + kSide <= from.cols && from.col_stride == 1) {
        FLASH_UNROLL for (Index r = 0; r < kSide; ++r) {
          square[r] = load_as<T>(corner + r * from.row_stride);
        }
        transpose<T>(square);
        FLASH_UNROLL for (Index c = 0; c < kSide; ++c) sink(j + c, i, square[c]);
        continue;
      }
      Vec<T> edge[kSide] = {};
      const Index rows = std::min(kSide, from.rows - i), cols = std::min(kSide, from.cols - j);
      if (from.row_stride == 1) {
        for (Index c = 0; c < cols; ++c) edge[c] = load_as<T>(corner + c * from.col_stride, rows);
      } else {
        for (Index r = 0; r < rows; ++r) {
          edge[r] = load_as<T>(corner + r * from.row_stride, cols, from.col_stride);
        }
        transpose<T>(edge);
      }
      for (Index c = 0; c < cols; ++c) sink(j + c, i, edge[c]);
    }
  }
}

// to = factor * transpose(from)
template <class T>
void copy_transposed(const Matrix& from, T factor, Rows<T> to) {
  with_number_type<T>(from.dtype, [&]<class Stored>() {
    for_each_column<T, Stored>(
        from, [to, factor](Index j, Index i, Vec<T> v) { store(to[j] + i, v * factor); });
  });
}

// to = factor(row) * from + addend. The addend is optional, has type T, and may be `to` itself.
// Both matrices have consecutive columns. Returns a vector that is finite only if the result is.
template <class T, class Factor>
Vec<T> write_rows(const Matrix& to, Rows<T> from, Factor factor, const Matrix& addend = {}) {
  Vec<T> total;
  with_number_type<T>(to.dtype, [=, &total]<class Stored>() {
    Vec<T> sum{};
    for (Index i = 0; i < to.rows; ++i) {
      const T scale = factor(i);
      Vec<T> row_sum{};
      for (Index j = 0; j < to.cols; j += kLanes<T>) {
        Vec<T> v = load(from[i] + j) * scale;
        if (addend) v += load_as<T>(addend.row<T>(i) + j, to.cols - j);
        store_as<T>(to.row<Stored>(i) + j, v, to.cols - j);
        row_sum += v;
      }
      sum += row_sum;
    }
    total = sum;
  });
  return total;
}

template <class T>
struct Uniform {
  T value;
  T operator()(Index) const { return value; }
};

}  // namespace
}  // namespace flash::cpu
