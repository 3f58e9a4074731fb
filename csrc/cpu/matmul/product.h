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

  // One vector of the product, for a matrix unit, which always takes factors.
  FLASH_INLINE void put(Index row, Index col, Vec<T> product) const {
    product *= factors[row * factor_step];
    if (addend.data) product += (decay ? decay[row] : 1) * load(addend[row] + col);
    store(rows[row] + col, product);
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
    return add_product(sum, splat(left), right);
  }
};

// Which of the left factor's strides is known to be 1. That saves a tile's address arithmetic.
enum class UnitStride { kNone, kRow, kDepth };

// Each tile sums from zero and then meets the destination, so a long sum rounds in blocks.
// It moves `c` on to the tile below.
template <class T, class Arithmetic, int kRows, int kVectors, UnitStride kUnit, class Right>
FLASH_INLINE void register_tile(Scalars<T> a, Rows<Right> b, Index depth, Into<T>& c,
                                Lookahead::Pace& pace) {
  constexpr int kUnroll = kHasWideTiles ? 2 : 4;
  Vec<T> sums[kRows][kVectors] = {};
  const auto add_steps = [&](int count) FLASH_LAMBDA {
    FLASH_UNROLL for (int d = 0; d < count; ++d, step(b)) {
      Vec<T> right[kVectors];
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load_as<T>(b.data + v * kLanes<T>);
      FLASH_UNROLL for (int r = 0; r < kRows; ++r) {
        const T left = a.data[r * a.row_stride];
        FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Arithmetic::multiply_add(sums[r][v], left, right[v]);
        }
      }
      a.data += a.depth_stride;
      if (kUnit != UnitStride::kDepth) asm("" : "+r"(a.data));
    }
  };
  for (std::size_t groups = std::size_t(depth) / kUnroll; groups > 0; --groups) {
    pace.after(kUnroll * kRows * kVectors * kLanes<T>);
    // Four groups read a cache line of each row, and fetch the same of the next tile.
    if (kUnit == UnitStride::kDepth) __builtin_prefetch(a.from(kRows + groups % 4).data);
    add_steps(kUnroll);
  }
  FLASH_PRAGMA(GCC unroll 1) for (Index d = depth & (kUnroll - 1); d > 0; --d) add_steps(1);

  if constexpr (Arithmetic::kScalesProducts) {
    FLASH_UNROLL for (int r = 0; r < kRows; ++r, c.factors += c.factor_step) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] *= *c.factors;
    }
  }
  if (c.addend.data && c.decay) {
    FLASH_UNROLL for (int r = 0; r < kRows; ++r, step(c.addend)) {
      FLASH_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] += c.decay[r] * load(c.addend.data + v * kLanes<T>);
      }
    }
    c.decay += kRows;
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

// A column of `count` tiles. It moves `left` and `into` on to the rows below.
template <class T, class Arithmetic, int kRows, int kVectors, class Right,
          UnitStride kUnit = UnitStride::kNone>
[[gnu::noinline]] void tile_column(Scalars<T>& left, Rows<Right> b, Index count, Index depth,
                                   Into<T>& into, Lookahead& lookahead) {
  Scalars<T> a{left.data, kUnit == UnitStride::kRow ? 1 : left.row_stride,
               kUnit == UnitStride::kDepth ? 1 : left.depth_stride};
  Into<T> c = into;
  Lookahead::Pace pace(lookahead);
  for (; count > 0; --count, a = a.from(kRows)) {
    register_tile<T, Arithmetic, kRows, kVectors, kUnit>(a, b, depth, c, pace);
  }
  left = a;
  into = c;
}

// With fewer sums in a tile, multiply-adds wait for each other's results.
constexpr int kBusyAccumulators = 8;

// On Zen 3 the stores of twelve sums hold up the next tile for 25 cycles, and those of eight for
// none. Other cores need the twelve, to cover a slower multiply-add or to save loads.
constexpr bool kHasSmallTiles = kTileAccumulators == 12;
inline bool takes_small_tiles() { return kHasSmallTiles && prefers_small_tiles; }

template <class T, class Arithmetic, int kRows, int kVectors, class Right>
FLASH_INLINE auto tile_column_for(const Scalars<T>& a) {
  using enum UnitStride;
  if constexpr (!kHasWideTiles && kVectors > 1 && std::is_same_v<T, Right>) {
    if (a.depth_stride == 1) return tile_column<T, Arithmetic, kRows, kVectors, T, kDepth>;
    if (a.row_stride == 1) return tile_column<T, Arithmetic, kRows, kVectors, T, kRow>;
  }
  return tile_column<T, Arithmetic, kRows, kVectors, Right>;
}

// The tallest tiles that suit, and then one or two lower ones for the rest.
template <class T, class Arithmetic, int kVectors, class Right>
FLASH_INLINE void cover_column(Scalars<T> a, Rows<Right> b, Index rows, Index depth, Into<T> c,
                               Lookahead& lookahead) {
  constexpr int kMostRows = 8, kTallest = std::min(kMostRows, kTileAccumulators / kVectors);
  constexpr int kSmall = kHasSmallTiles && kVectors == 2 ? kBusyAccumulators / 2 : kTallest;
  // These tables all have one length, or GCC 12 merges their subscripts and warns of the bounds.
  static constexpr auto kByHeight = []<int... kRows>(std::integer_sequence<int, kRows...>) {
    using Column = decltype(&tile_column<T, Arithmetic, 1, kVectors, Right>);
    return std::array<Column, kMostRows>{tile_column<T, Arithmetic, kRows + 1, kVectors, Right>...};
  }(std::make_integer_sequence<int, kTallest>{});
  const bool is_small = takes_small_tiles();  // each side then divides by a constant
  Index count = is_small ? rows / kSmall : rows / kTallest;
  Index rest = is_small ? rows % kSmall : rows % kTallest;
  if (rest > 0 && rest * kVectors < kBusyAccumulators && count > 0) {
    rest += is_small ? kSmall : kTallest;
    --count;
  }
  const auto column = is_small ? tile_column_for<T, Arithmetic, kSmall, kVectors, Right>(a)
                               : tile_column_for<T, Arithmetic, kTallest, kVectors, Right>(a);
  if (count > 0) column(a, b, count, depth, c, lookahead);
  for (Index height = rest > kTallest ? rest / 2 : rest; rest > 0; height = rest -= height) {
    kByHeight[height - 1](a, b, 1, depth, c, lookahead);
  }
}

// Columns of at most kVectors, with no last one of a single vector, which loads would bound.
template <class T, class Arithmetic, int kVectors, class Right>
FLASH_INLINE void cover(const Scalars<T>& a, Rows<Right> b, Extent size, Index col,
                        const Into<T>& c, Lookahead& lookahead) {
  Index vectors = ceil_div(size.cols - col, kLanes<T>);
  const auto suits = [&] {
    return kVectors < 3 || (takes_small_tiles() ? vectors % 2 == 1 : vectors != kVectors + 1);
  };
  for (; vectors >= kVectors && suits(); vectors -= kVectors) {
    cover_column<T, Arithmetic, kVectors>(a, b.from(0, col), size.rows, size.depth, c.from(0, col),
                                          lookahead);
    col += kVectors * kLanes<T>;
  }
  if constexpr (kVectors > 1) {
    if (vectors > 0) cover<T, Arithmetic, kVectors - 1>(a, b, size, col, c, lookahead);
  }
}

// c = a * b, with `size.cols` rounded up to whole vectors. An element's value does not depend on
// its place in a tile, which lets the backward reproduce the forward's scores bit for bit.
// The elements of b may be of a half type.
template <class T, class Arithmetic = PlainArithmetic, class Right>
void product(const Scalars<T>& a, Rows<Right> b, const Extent& size, const Into<T>& c,
             Lookahead& lookahead) {
  Index col = 0;
  // One or two rows need wider tiles than the others to keep the multipliers busy.
  const auto take_wide = [&]<int kRows, int kVectors = kBusyAccumulators / kRows>() FLASH_LAMBDA {
    if constexpr (kVectors > kTileVectors) {
      for (; size.rows == kRows && col + (kVectors - 1) * kLanes<T> < size.cols;
           col += kVectors * kLanes<T>) {
        Scalars<T> left = a;
        Into<T> into = c.from(0, col);
        tile_column<T, Arithmetic, kRows, kVectors>(left, b.from(0, col), 1, size.depth, into,
                                                    lookahead);
      }
    }
  };
  take_wide.template operator()<1>();
  take_wide.template operator()<1, 4>();
  take_wide.template operator()<2>();
  // A few rows stream b from memory, and then do best to read whole cache lines of it.
  constexpr int kAligned = std::bit_floor<unsigned>(kTileVectors);
  if (size.rows < kCell / 2) return cover<T, Arithmetic, kAligned>(a, b, size, col, c, lookahead);
  cover<T, Arithmetic, kTileVectors>(a, b, size, col, c, lookahead);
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
