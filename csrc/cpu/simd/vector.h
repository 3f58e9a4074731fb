// Vector operations that are the same on every instruction set.
//
// An instruction set's file defines, ahead of this header:
//   FLASH_VECTOR_BYTES               the width of a register, ahead of types.h
//   kTileVectors, kTileAccumulators  the width and the area of the register tile, in registers
//   maximum(a, b)                    lane by lane; NaN where b is NaN
//   widen, narrow                    between 8- or 16-bit and 32-bit unsigned lanes
//   from_half, to_half               between IEEE half, as 16-bit lanes, and float
//   kSmallestMaskedElement           in bytes; if 8 or less, also load_masked and store_masked,
//                                    which touch only the first bytes of a register's worth
#pragma once

namespace flash::cpu {
namespace {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// The signed integer as wide as T. Comparing two Vec<T> gives a vector of these.
template <class T>
using IntOf = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;

template <class T>
FLASH_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

template <class T>
FLASH_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Through a vector type, not memcpy, which would make the compiler reload every pointer after it.
template <class T>
FLASH_INLINE void store(T* to, Vec<T> v) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// An instruction set may overload this.
template <class V>
FLASH_INLINE V add_product(V sum, V a, V b) {
  return sum + a * b;
}

template <class T>
FLASH_INLINE Vec<T> magnitude(Vec<T> x) {
  return Vec<T>(Vec<IntOf<T>>(x) & std::numeric_limits<IntOf<T>>::max());
}

// 0, 1, 2, ... in `kSize` lanes.
template <class T, int kSize>
FLASH_INLINE Pack<T, kSize> iota() {
  Pack<T, kSize> v{};
  FLASH_UNROLL for (int i = 0; i < kSize; ++i) v[i] = i;
  return v;
}

// Lane l of the result is lane `Source::of(l)` of a followed by b.
template <class Source, class V, int... kLane>
FLASH_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Source::of(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Source::of(kLane)...});
#endif
}

// Runs of kRun lanes, from a and b in turn: their even runs, or their odd ones.
template <class T, int kRun, bool kOdd>
struct Alternating {
  static constexpr int of(int lane) {
    return (lane & kRun ? kLanes<T> + lane - kRun : lane) + kOdd * kRun;
  }
};

// In each 16 bytes, a's even or odd lanes and then b's. That is one quick instruction everywhere.
template <class T, bool kOdd>
struct Unzipped {
  static constexpr int kGroup = 16 / sizeof(T);
  static constexpr int of(int lane) {
    const int place = lane % kGroup * 2 + kOdd;
    return lane - lane % kGroup + place % kGroup + place / kGroup * kLanes<T>;
  }
};

template <class T, int kRun, bool kOdd>
FLASH_INLINE Vec<T> alternate(Vec<T> a, Vec<T> b) {
  return shuffle<Alternating<T, kRun, kOdd>>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// What a transpose makes of two rows that are kRun apart, in rounds with kRun = 1, 2, 4 and so on.
template <class T, int kRun, bool kSecond>
FLASH_INLINE Vec<T> exchange(Vec<T> a, Vec<T> b) {
  if constexpr (kRun * sizeof(T) >= 16) return alternate<T, kRun, kSecond>(a, b);
  return shuffle<Unzipped<T, kSecond>>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// Transposes a square of kLanes vectors.
template <class T, int kRun = 1>
FLASH_INLINE void transpose(Vec<T>* rows) {
  FLASH_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kRun) continue;
    const Vec<T> a = rows[i], b = rows[i + kRun];
    rows[i] = exchange<T, kRun, false>(a, b);
    rows[i + kRun] = exchange<T, kRun, true>(a, b);
  }
  if constexpr (2 * kRun < kLanes<T>) transpose<T, 2 * kRun>(rows);
}

// Returns the vector whose lane i is the sum of all lanes of sums[i].
template <class T, int kRun = 1>
FLASH_INLINE Vec<T> sum_each(Vec<T>* sums) {
  FLASH_UNROLL for (int i = 0; i < kLanes<T>; i += 2 * kRun) {
    const Vec<T> a = sums[i], b = sums[i + kRun];
    sums[i] = exchange<T, kRun, false>(a, b) + exchange<T, kRun, true>(a, b);
  }
  if constexpr (2 * kRun < kLanes<T>) return sum_each<T, 2 * kRun>(sums);
  return sums[0];
}

// Combines the lanes that are a multiple of `period` apart, and gives each of them the result.
template <class T, int kRun = kLanes<T> / 2, class Combine>
FLASH_INLINE Vec<T> fold(Vec<T> v, Index period, Combine combine) {
  if (period > kRun) return v;
  v = combine(alternate<T, kRun, false>(v, v), alternate<T, kRun, true>(v, v));
  if constexpr (kRun > 1) return fold<T, kRun / 2>(v, period, combine);
  return v;
}

template <class T>
FLASH_INLINE Vec<T> fold_sum(Vec<T> v, Index period) {
  return fold<T>(v, period, [](Vec<T> a, Vec<T> b) FLASH_LAMBDA { return a + b; });
}

template <class T>
FLASH_INLINE Vec<T> fold_maximum(Vec<T> v, Index period) {
  return fold<T>(v, period, [](Vec<T> a, Vec<T> b) FLASH_LAMBDA { return maximum(a, b); });
}

template <class T>
FLASH_INLINE T sum_lanes(Vec<T> v) {
  return fold_sum<T>(v, 1)[0];
}

}  // namespace
}  // namespace flash::cpu
