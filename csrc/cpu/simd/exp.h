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
constexpr float kExp2Float[] = {0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f,
                                0.00132647273f};
constexpr double kExp2Double[] = {
    0.6931471805599453,     0.24022650695910097,   0.0555041086648216,    0.009618129107606888,
    0.0013333558146416936,  0.0001540353044173605, 1.525273382983612e-05, 1.321544258792169e-06,
    1.0178062445845774e-07, 7.072585949269223e-09, 4.4549605981865186e-10};

// One term more keeps the relative error of 2^f - 1 itself below rounding.
constexpr float kExp2Minus1Float[] = {0.693147188f,   0.240226498f,   0.0555035743f,
                                      0.00961823749f, 0.00133907356f, 0.000154035129f};

// 2^y = power * 2^fraction, for y <= 0. The power is 0 for -inf and wherever it would underflow,
// and the fraction NaN for NaN.
template <class T>
struct SplitExponent {
  Vec<T> power, fraction;

  FLASH_INLINE explicit SplitExponent(Vec<T> y) {
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
    // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
    constexpr T kRounder = T(Index{3} << (kMantissa - 1)) + kBias;
    y = maximum(splat(-kBias), y);
    const Vec<T> rounded = y + kRounder;
    fraction = y - (rounded - kRounder);
    power = Vec<T>(Vec<std::make_unsigned_t<IntOf<T>>>(rounded) << kMantissa);
  }
};

// 2^f for |f| <= 1/2.
template <class T>
FLASH_INLINE Vec<T> exp2_fraction(Vec<T> f) {
  if constexpr (std::is_same_v<T, float>) {
    return polynomial(f, kExp2Float) * f + 1;
  } else {
    return polynomial(f, kExp2Double) * f + 1;
  }
}

// e^x for x <= 0.
template <class T>
FLASH_INLINE Vec<T> exp_nonpositive(Vec<T> x) {
  const Vec<T> y = x * std::numbers::log2e_v<T>;
#ifdef FLASH_SCALES_BY_POWERS
  return scale_by_rounded(exp2_fraction<T>(fraction_of(y)), y);
#else
  const SplitExponent<T> split(y);
  return exp2_fraction<T>(split.fraction) * split.power;
#endif
}

// Through m = e^(-2|x|) - 1, so that small arguments lose no digits: tanh |x| = -m / (2 + m).
template <class T>
FLASH_INLINE Vec<T> tanh(Vec<T> x) {
  const SplitExponent<T> y(magnitude<T>(x) * (-2 * std::numbers::log2e_v<T>));
  Vec<T> m = y.fraction * y.power;
  if constexpr (std::is_same_v<T, float>) {
    m = m * polynomial(y.fraction, kExp2Minus1Float) + (y.power - 1);
  } else {
    m = m * polynomial(y.fraction, kExp2Double) + (y.power - 1);
  }
  const Vec<T> negative = m / (2 + m);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace flash::cpu
