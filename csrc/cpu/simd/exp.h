#pragma once

#include "cpu/simd/vector.h"

namespace flash::cpu {
namespace {

template <class T, std::size_t kTerms>
FLASH_INLINE Vec<T> polynomial(Vec<T> x, const T (&coefficients)[kTerms]) {
  Vec<T> y = splat(coefficients[kTerms - 1]);
  FLASH_UNROLL for (int i = kTerms - 2; i >= 0; --i) y = y * x + coefficients[i];
  return y;
}

// Fits of (2^f - 1) / f on [-1/2, 1/2] that give 2^f with relative errors of 9.2e-8 and 1e-17.
template <class T>
constexpr T kExp2[] = {0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};
template <>
constexpr double kExp2<double>[] = {
    0.6931471805599453,     0.24022650695910097,   0.0555041086648216,    0.009618129107606888,
    0.0013333558146416936,  0.0001540353044173605, 1.525273382983612e-05, 1.321544258792169e-06,
    1.0178062445845774e-07, 7.072585949269223e-09, 4.4549605981865186e-10};

// One term more keeps the relative error of 2^f - 1 itself below rounding.
constexpr float kExp2Minus1Float[] = {0.693147188f,   0.240226498f,   0.0555035743f,
                                      0.00961823749f, 0.00133907356f, 0.000154035129f};

// e^x = power * 2^fraction, for x <= 0. The power is 0 for -inf and wherever it would underflow,
// and the fraction NaN for NaN.
template <class T>
struct SplitExponent {
  Vec<T> power, fraction;

  FLASH_INLINE static SplitExponent of(Vec<T> x) {
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
    // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
    constexpr T kRounder = T(Index{3} << (kMantissa - 1)) + kBias;
    const Vec<T> y = maximum(splat(-kBias * std::numbers::ln2_v<T>), x) * std::numbers::log2e_v<T>;
    const Vec<T> rounded = y + kRounder;
    return {Vec<T>(Vec<std::make_unsigned_t<IntOf<T>>>(rounded) << kMantissa),
            y - (rounded - kRounder)};
  }
};

// e^x for x <= 0, in place. Each step is taken for all vectors in turn, because a core cannot look
// far enough ahead to overlap their long chains by itself.
template <class T, int kCount>
FLASH_INLINE void exp_nonpositive(Vec<T> (&x)[kCount]) {
  constexpr int kLast = std::size(kExp2<T>) - 1;
  Vec<T> fraction[kCount], series[kCount];
  FLASH_UNROLL for (int n = 0; n < kCount; ++n) {
#ifdef FLASH_SCALES_BY_POWERS
    fraction[n] = fraction_of(x[n] *= std::numbers::log2e_v<T>);
#else
    const auto split = SplitExponent<T>::of(x[n]);
    fraction[n] = split.fraction;
    x[n] = split.power;
#endif
    series[n] = splat(kExp2<T>[kLast]);
  }
  FLASH_UNROLL for (int i = kLast - 1; i >= -1; --i) {
    FLASH_UNROLL for (int n = 0; n < kCount; ++n) {
      series[n] = series[n] * fraction[n] + (i < 0 ? 1 : kExp2<T>[i]);
    }
  }
  FLASH_UNROLL for (int n = 0; n < kCount; ++n) {
#ifdef FLASH_SCALES_BY_POWERS
    x[n] = scale_by_rounded(series[n], x[n]);
#else
    x[n] *= series[n];
#endif
  }
}

template <class T>
FLASH_INLINE Vec<T> exp_nonpositive(Vec<T> x) {
  Vec<T> one[] = {x};
  exp_nonpositive<T>(one);
  return one[0];
}

// Through m = e^(-2|x|) - 1, so that small arguments lose no digits: tanh |x| = -m / (2 + m).
template <class T>
FLASH_INLINE Vec<T> tanh(Vec<T> x) {
  const auto y = SplitExponent<T>::of(-2 * magnitude<T>(x));
  Vec<T> m = y.fraction * y.power;
  if constexpr (std::is_same_v<T, float>) {
    m = m * polynomial(y.fraction, kExp2Minus1Float) + (y.power - 1);
  } else {
    m = m * polynomial(y.fraction, kExp2<T>) + (y.power - 1);
  }
  const Vec<T> negative = m / (2 + m);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace flash::cpu
