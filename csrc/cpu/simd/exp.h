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

// Fits of 2^f on [-1/2, 1/2], exact at 0, with relative errors of 9.2e-8 and 1e-17.
constexpr float kExp2Float[] = {1.0f,          0.693147004f,   0.240222424f,
                                0.0555073358f, 0.00967151299f, 0.00132647273f};
constexpr double kExp2Double[] = {1.0,
                                  0.6931471805599453,
                                  0.24022650695910097,
                                  0.0555041086648216,
                                  0.009618129107606888,
                                  0.0013333558146416936,
                                  0.0001540353044173605,
                                  1.525273382983612e-05,
                                  1.321544258792169e-06,
                                  1.0178062445845774e-07,
                                  7.072585949269223e-09,
                                  4.4549605981865186e-10};

// e^x for x <= 0. It is 0 for -inf and wherever it would underflow, and NaN for NaN.
template <class T>
FLASH_INLINE Vec<T> exp_nonpositive(Vec<T> x) {
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
  constexpr T kRounder = T(Index{3} << (kMantissa - 1)) + kBias;
  using Bits = Vec<std::make_unsigned_t<IntOf<T>>>;

  const Vec<T> y = maximum(splat(-kBias), x * T(1.4426950408889634));
  const Vec<T> rounded = y + kRounder, fraction = y - (rounded - kRounder);
  const Vec<T> power = Vec<T>(Bits(rounded) << kMantissa);
  if constexpr (std::is_same_v<T, float>) {
    return polynomial(fraction, kExp2Float) * power;
  } else {
    return polynomial(fraction, kExp2Double) * power;
  }
}

}  // namespace
}  // namespace flash::cpu
