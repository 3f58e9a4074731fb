// The matrix product, in register tiles. All seven products of attention are this one.
#pragma once

#include "cpu/matmul/lookahead.h"
#include "cpu/matmul/pack.h"

namespace flash::cpu {
namespace {

// Whether a register tile reads several cache lines of each row of the right factor.
constexpr bool kHasWideTiles = kTileVectors * kVectorBytes > kCacheLine;

// The left factor. Its elements are broadcast one at a time, so any strides do.
template <class T>
struct Scalars {
  const T* data;
  Index row_stride, depth_stride;

  Scalars from(Index row) const { return {data + row * row_stride, row_stride, depth_stride}; }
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

// Moves to the next row, opaquely. GCC would otherwise work out and spill each vector's address.
template <class T>
FLASH_INLINE void step(Rows<T>& rows) {
  rows.data += rows.stride;
  asm("" : "+r"(rows.data));
}

constexpr int kDepthUnroll = kHasWideTiles ? 2 : 4;

// Each tile sums from zero and then meets the destination, so a long sum rounds in blocks.
template <class T, class Arithmetic, int kRows, int kVectors, class Right>
FLASH_INLINE void register_tile(Scalars<T> a, Rows<Right> b, Index depth, Into<T> c,
                                Lookahead& lookahead) {
  Vec<T> sums[kRows][kVectors] = {};
  const Index stretch = std::max<Index>(2, lookahead.interval() / (kRows * kVectors * kLanes<T>));
  for (; depth > 0; depth -= stretch) {
    lookahead.step();
    FLASH_PRAGMA(GCC unroll kDepthUnroll) for (Index d = std::min(depth, stretch); d > 0; --d) {
      Vec<T> right[kVectors];
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load_as<T>(b.data + v * kLanes<T>);
      FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
        const T left = a.data[r * a.row_stride];
        FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Arithmetic::multiply_add(sums[r][v], left, right[v]);
        }
      }
      a.data += a.depth_stride;
      b.data += b.stride;
    }
  }
  if constexpr (Arithmetic::kScalesProducts) {
    FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] *= c.factors[r * c.factor_step];
    }
  }
  if (c.addend.data && c.decay) {
    FLASH_UNROLL for (int r = 0; r < kRows; ++r, step(c.addend)) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] += c.decay[r] * load(c.addend.data + v * kLanes<T>);
      }
    }
  } else if (c.addend.data) {  // some cores have adders beside their multipliers
    FLASH_UNROLL for (int r = 0; r < kRows; ++r, step(c.addend)) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] +=
          load(c.addend.data + v * kLanes<T>);
    }
  }
  FLASH_UNROLL for (int r = 0; r < kRows; ++r, step(c.rows)) {
    FLASH_UNROLL for (int v = 0; v < kVectors; ++v) store(c.rows.data + v * kLanes<T>, sums[r][v]);
  }
}

// A column of `count` tiles.
template <class T, class Arithmetic, int kRows, int kVectors, class Right>
[[gnu::noinline]] void tile_column(const Scalars<T>& left, Rows<Right> b, Index count, Index depth,
                                   const Into<T>& into, Lookahead& lookahead) {
  Scalars<T> a = left;
  Into<T> c = into;
  for (; count > 0; --count, a = a.from(kRows), c = c.from(kRows, 0)) {
    register_tile<T, Arithmetic, kRows, kVectors>(a, b, depth, c, lookahead);
  }
}

// The tallest tiles that fit the registers, and then one lower tile for the rest.
template <class T, class Arithmetic, int kVectors, class Right>
FLASH_INLINE void cover_column(Scalars<T> a, Rows<Right> b, Index rows, Index depth, Into<T> c,
                               Lookahead& lookahead) {
  constexpr int kTallest = std::min(8, kTileAccumulators / kVectors);
  static constexpr auto kByHeight = []<int... kRows>(std::integer_sequence<int, kRows...>) {
    return std::array{tile_column<T, Arithmetic, kRows + 1, kVectors, Right>...};
  }(std::make_integer_sequence<int, kTallest>{});
  const Index rest = rows % kTallest, done = rows - rest;
  if (done > 0) kByHeight.back()(a, b, done / kTallest, depth, c, lookahead);
  if (rest > 0) kByHeight[rest - 1](a.from(done), b, 1, depth, c.from(done, 0), lookahead);
}

// c = a * b, with `size.cols` rounded up to whole vectors. An element's value does not depend on
// its place in a tile, which lets the backward reproduce the forward's scores bit for bit.
// The elements of b may be of a half type.
template <class T, class Arithmetic = PlainArithmetic, int kVectors = kTileVectors, class Right>
FLASH_INLINE void product(Scalars<T> a, Rows<Right> b, Extent size, Into<T> c,
                          Lookahead& lookahead) {
  Index vectors = ceil_div(size.cols, kLanes<T>);
  // A last column of one vector would be bound by loads: 5 splits into 3 and 2.
  const auto strands_one = [&] { return kVectors > 3 && vectors == kVectors + 1; };
  for (; vectors >= kVectors && !strands_one(); vectors -= kVectors) {
    cover_column<T, Arithmetic, kVectors>(a, b, size.rows, size.depth, c, lookahead);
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
