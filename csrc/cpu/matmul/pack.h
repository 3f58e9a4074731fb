// Moves blocks between tensors, of any type and strides, and the layouts that products read.
#pragma once

#include "cpu/simd/convert.h"

namespace flash::cpu {
namespace {

// Whether a register tile reads many cache lines of each row of the right factor.
constexpr bool kHasWideTiles = kTileVectors * kVectorBytes >= 4 * kCacheLine;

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

// Moves to the next row, opaquely. GCC would otherwise work out and spill each vector's address.
template <class T>
FLASH_INLINE void step(Rows<T>& rows) {
  rows.data += rows.stride;
  asm("" : "+r"(rows.data));
}

// Calls `body(first column, columns from there on, their stride)` for each vector of a row. The
// last two are constants for whole vectors of consecutive elements, which then cost no test.
template <class T, class Body>
FLASH_INLINE void for_each_vector(Index cols, Index stride, Body body) {
  Index j = 0;
  for (; stride == 1 && j + kLanes<T> <= cols; j += kLanes<T>) body(j, kLanes<T>, 1);
  for (; j < cols; j += kLanes<T>) body(j, cols - j, stride);
}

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
    return (lines > (kHasWideTiles ? 4 : 2) ? lines | 1 : lines) * kLine;
  }

  Scratch<T> memory_;
};

// Converts `from` into `to`, and zeroes the rest of each row's last vector.
template <class T>
void copy_rows(const Matrix& from, Rows<T> to) {
  with_number_type<T>(from.dtype, [=]<class Stored>() {
    for (Index i = 0; i < from.rows; ++i) {
      const Stored* row = from.row<Stored>(i);
      for_each_vector<T>(from.cols, from.col_stride, [&](Index j, Index n, Index s) FLASH_LAMBDA {
        store(to[i] + j, load_as<T>(row + j * s, n, s));
      });
    }
  });
}

// The columns of a matrix that is at most a square of vectors, with zeros past their ends.
template <class T, class Stored>
[[gnu::noinline]] void load_columns(const Matrix& from, Vec<T>* columns) {
  if (from.row_stride == 1) {
    for (Index c = 0; c < from.cols; ++c)
      columns[c] = load_as<T>(from.row<Stored>(0) + c * from.col_stride, from.rows);
    return;
  }
  Index r = 0;
  for (; r < from.rows; ++r)
    columns[r] = load_as<T>(from.row<Stored>(r), from.cols, from.col_stride);
  FLASH_UNROLL for (Index zero = 1; zero < kLanes<T>; ++zero) {
    if (zero >= r) columns[zero] = Vec<T>{};
  }
  transpose<T>(columns);
}

// Calls `sink(to[j] + i, v, n)`, where v holds column j of `from` from row i on. It has zeros past
// the n rows that are left.
template <class T, class Stored, class Sink>
FLASH_INLINE void for_each_column(const Matrix from, const Rows<T> to, Sink sink) {
  constexpr Index kSide = kLanes<T>;
  for (Index i = 0; i < from.rows; i += kSide) {
    const Index whole = i + kSide <= from.rows && from.col_stride == 1 ? from.cols - kSide : -1;
    const Stored* corner = from.row<Stored>(i);
    Rows<T> out = to.from(0, i);
    Index j = 0;
    for (; j <= whole; j += kSide) {
      Vec<T> square[kSide];
      Rows<const Stored> in{corner + j, from.row_stride};
      FLASH_UNROLL for (Index r = 0; r < kSide; ++r, step(in)) square[r] = load_as<T>(in.data);
      transpose<T>(square);
      FLASH_UNROLL for (Index c = 0; c < kSide; ++c, step(out)) sink(out.data, square[c], kSide);
    }
    for (; j < from.cols; j += kSide) {
      const Matrix part =
          from.block(Range{0, from.rows}.piece(i, kSide), Range{0, from.cols}.piece(j, kSide));
      Vec<T> columns[kSide];
      load_columns<T, Stored>(part, columns);
      for (Index c = 0; c < part.cols; ++c, step(out)) sink(out.data, columns[c], part.rows);
    }
  }
}

// to = transpose(from), for elements of type T. Their bits are kept, whatever they mean.
template <class T>
void transpose_bits(const Matrix& from, Rows<T> to) {
  for_each_column<T, T>(from, to, [](T* at, Vec<T> v, Index) { store(at, v); });
}

// to = factor * transpose(from)
template <class T>
void copy_transposed(const Matrix& from, T factor, Rows<T> to) {
  with_number_type<T>(from.dtype, [&]<class Stored>() {
    for_each_column<T, Stored>(from, to,
                               [factor](T* at, Vec<T> v, Index) { store(at, v * factor); });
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
      for_each_vector<T>(to.cols, 1, [&](Index j, Index n, Index) FLASH_LAMBDA {
        Vec<T> v = load(from[i] + j) * scale;
        if (addend) v += load_as<T>(addend.row<T>(i) + j, n);
        store_as<T>(to.row<Stored>(i) + j, v, n);
        row_sum += v;
      });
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
