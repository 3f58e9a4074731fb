// The matrix product, in register tiles. All seven products of attention are this one.
#pragma once

#include "cpu/matmul/lookahead.h"
#include "cpu/matmul/pack.h"

namespace flash::cpu {
namespace {

// The left factor. Its elements are broadcast one at a time, so any strides do.
template <class T>
struct Scalars {
  const T* data;
  Index row_stride, depth_stride;
};

template <class T>
Scalars<T> as_is(Rows<T> rows) {
  return {rows.data, rows.stride, 1};
}
template <class T>
Scalars<T> transposed(Rows<T> rows) {
  return {rows.data, 1, rows.stride};
}

// Where a product goes: rows = factor * product + decay * addend.
template <class T>
struct Into {
  Rows<T> rows;
  Rows<T> addend = {};         // optional
  const T* decay = nullptr;    // optional, one per row
  const T* factors = nullptr;  // `factor_step` apart by row, for an arithmetic that takes them
  Index factor_step = 0;

  Into from(Index row, Index col) const {
    return {rows.from(row, col), addend.data ? addend.from(row, col) : addend,
            decay ? decay + row : decay, factors + row * factor_step, factor_step};
  }
};

template <class T>
Into<T> overwrite(Rows<T> rows) {
  return {rows};
}
template <class T>
Into<T> add_to(Rows<T> rows, const T* decay = nullptr) {
  return {rows, rows, decay};
}

struct Extent {
  Index rows, cols, depth;
};

struct PlainArithmetic {
  static constexpr bool kScalesProducts = false;
  template <class V, class T>
  FLASH_INLINE static V multiply_add(V sum, T left, V right) {
    return sum + left * right;
  }
};

// Each tile sums from zero and then meets the destination, so a long sum rounds in blocks.
template <class T, class Arithmetic, int kRows, int kVectors>
FLASH_INLINE void register_tile(Scalars<T> a, Rows<T> b, Index depth, Into<T> c) {
  Vec<T> sums[kRows][kVectors] = {};
  FLASH_PRAGMA(GCC unroll 2)
  for (Index d = 0; d < depth; ++d, a.data += a.depth_stride, b.data += b.stride) {
    Vec<T> right[kVectors];
    FLASH_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load(b.data + v * kLanes<T>);
    FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
      const T left = a.data[r * a.row_stride];
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Arithmetic::multiply_add(sums[r][v], left, right[v]);
      }
    }
  }
  if constexpr (Arithmetic::kScalesProducts) {
    FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] *= c.factors[r * c.factor_step];
    }
  }
  if (c.addend.data) {
    FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
      const T decay = c.decay ? c.decay[r] : 1;
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] += decay * load(c.addend[r] + v * kLanes<T>);
      }
    }
  }
  FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
    FLASH_UNROLL for (int v = 0; v < kVectors; ++v) store(c.rows[r] + v * kLanes<T>, sums[r][v]);
  }
}

// A column of tiles: the tallest that fit the registers, then one lower tile for the rest.
template <class T, class Arithmetic, int kVectors,
          int kRows = std::min(8, kTileAccumulators / kVectors)>
[[gnu::noinline]] void tile_column(Scalars<T> a, Rows<T> b, Index rows, Index depth, Into<T> c,
                                   Lookahead& lookahead) {
  for (; rows >= kRows; rows -= kRows) {
    // A byte per vector multiply-add is well within what memory delivers.
    lookahead.advance(depth * kRows * kVectors);
    register_tile<T, Arithmetic, kRows, kVectors>(a, b, depth, c);
    a.data += kRows * a.row_stride;
    c = c.from(kRows, 0);
  }
  if constexpr (kRows > 1) {
    if (rows > 0) tile_column<T, Arithmetic, kVectors, kRows - 1>(a, b, rows, depth, c, lookahead);
  }
}

// c = a * b, with `size.cols` rounded up to whole vectors. An element's value does not depend on
// its place in a tile, which lets the backward reproduce the forward's scores bit for bit.
template <class T, class Arithmetic = PlainArithmetic, int kVectors = kTileVectors>
void product(Scalars<T> a, Rows<T> b, Extent size, Into<T> c, Lookahead& lookahead) {
  Index vectors = ceil_div(size.cols, kLanes<T>);
  // A last column of one vector would be bound by loads: 5 splits into 3 and 2.
  const auto strands_one = [&] { return kVectors > 3 && vectors == kVectors + 1; };
  for (; vectors >= kVectors && !strands_one(); vectors -= kVectors) {
    tile_column<T, Arithmetic, kVectors>(a, b, size.rows, size.depth, c, lookahead);
    b.data += kVectors * kLanes<T>;
    c = c.from(0, kVectors * kLanes<T>);
  }
  if constexpr (kVectors > 1) {
    if (vectors > 0)
      product<T, Arithmetic, kVectors - 1>(a, b, {size.rows, vectors * kLanes<T>, size.depth}, c,
                                           lookahead);
  }
}

// A register tile's multiply-adds without its loads. Returns the operations done.
template <class T>
double multiply_adds(double operations) {
  constexpr double kPerRound = 2.0 * kTileAccumulators * kLanes<T>;
  const Index rounds = static_cast<Index>(std::ceil(operations / kPerRound));
  volatile T opaque = 0.5;
  const Vec<T> factor = splat<T>(opaque);
  Vec<T> sums[kTileAccumulators], total{};
  FLASH_UNROLL for (int i = 0; i < kTileAccumulators; ++i) sums[i] = splat<T>(opaque);
  for (Index round = 0; round < rounds; ++round) {
    FLASH_UNROLL for (int i = 0; i < kTileAccumulators; ++i) sums[i] = sums[i] * factor + factor;
  }
  FLASH_UNROLL for (int i = 0; i < kTileAccumulators; ++i) total += sums[i];
  opaque = sum_lanes<T>(total);
  return rounds * kPerRound;
}

}  // namespace
}  // namespace flash::cpu
