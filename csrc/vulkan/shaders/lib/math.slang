// Arithmetic and elementary functions of `real`, where Vulkan's own are missing or too loose. It
// has none for doubles, its division may err by 2.5 units, and its tanh and log lose digits near
// their zeros.
#pragma once

#include "common.slang"

// One rounding each: a driver may not fuse these with their neighbours, or reorder them.
#define STRICT(name, instruction)                \
  real name(real a, real b) {                    \
    return spirv_asm {                           \
      %strict:$$real = instruction $a $b;        \
      OpDecorate %strict NoContraction;          \
      result:$$real = OpCopyObject %strict       \
    };                                           \
  }
STRICT(strictProduct, OpFMul)
STRICT(strictDifference, OpFSub)

// Whether or not the driver fuses it, it does so alike everywhere, and keeps a chain's order.
real strictFma(real a, real b, real c) {
  return spirv_asm {
    %strict:$$real = OpExtInst glsl450 Fma $a $b $c;
    OpDecorate %strict NoContraction;
    result:$$real = OpCopyObject %strict
  };
}

#ifdef FLOAT64
static const int kSeriesTerms = 14, kLogTerms = 12;

double powerOfTwo(int n) { return bit_cast<double>(uint64_t(n + 1023) << 52); }
real upperDigits(real x) { return bit_cast<double>(bit_cast<uint64_t>(x) >> 27 << 27); }
#else
static const int kSeriesTerms = 8, kLogTerms = 8;

real upperDigits(real x) { return asfloat(asuint(x) >> 12 << 12); }
#endif

// a / b, corrected by its remainder. Vulkan does not promise that `fma` is fused, so the remainder
// comes from products of half the digits, which are exact.
real divide(real a, real b) {
  const real shrink = abs(b) > -kLowest / 8 ? real(0.125) : real(1);  // 1 / b must not underflow
  a = strictProduct(a, shrink);
  b = strictProduct(b, shrink);
  const real q = a / b, qHigh = upperDigits(q), bHigh = upperDigits(b);
  const real qLow = strictDifference(q, qHigh), bLow = strictDifference(b, bHigh);
  real rest = strictDifference(a, qHigh * bHigh);
  rest = strictDifference(strictDifference(rest, qHigh * bLow), qLow * bHigh);
  rest = strictDifference(rest, qLow * bLow);
  const real corrected = strictDifference(q, -rest / b);
  // Infinities have no remainder, and that of a tiny number underflows.
  return abs(corrected) < INFINITY && abs(a) > real(1e-30) && q != 0 ? corrected : q;
}

// log(x) for x near 1: from 1/2 to 2 in floats, and within a factor of the root of 2 in doubles.
real logNearOne(real x) {
  const real s = divide(x - 1, x + 1);
  real sum = 0;
  [ForceUnroll] for (int k = 2 * kLogTerms - 1; k > 0; k -= 2)
    sum = sum * s * s + 1 / real(k);
  return 2 * s * sum;
}

// e^x - 1 for |x| up to about ln(2) / 2.
real smallExpm1(real x) {
  real sum = 1;
  [ForceUnroll] for (int k = kSeriesTerms; k > 1; --k)
    sum = 1 + sum * x * (1 / real(k));
  return sum * x;
}

#ifdef FLOAT64
real exponential(real x) {
  if (isNan(x)) return x;
  if (x < -746 || x > 710) return x < 0 ? 0.0l : INFINITY;
  const int n = int(floor(x * 1.4426950408889634l + 0.5l));
  // ln 2 in two parts, of which the first multiplies by n exactly.
  const real rest = strictDifference(x, n * 0.693147182464599609375l) + n * 1.9046542999577679e-9l;
  return (1 + smallExpm1(rest)) * powerOfTwo(n / 2) * powerOfTwo(n - n / 2);
}

real logarithm(real x) {
  if (!(x > 0 && x < INFINITY))
    return x == 0 ? -INFINITY : x > 0 ? x : bit_cast<double>(0x7FF8000000000000ull);
  const int shift = x < 1e-300l ? 100 : 0;
  x *= powerOfTwo(shift);
  const int n = int(bit_cast<uint64_t>(x * 0.7071067811865476l) >> 52) - 1022;
  const real mantissa = x * powerOfTwo(-n / 2) * powerOfTwo(n / 2 - n);
  return logNearOne(mantissa) + (n - shift) * 0.6931471805599453l;
}
#else
real exponential(real x) { return exp(x); }
real logarithm(real x) {
  if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x > 0 ? x : asfloat(0x7FC00000u);
  return x > 0.5 && x < 2 ? logNearOne(x) : log(x);
}
#endif

real hyperbolicTangent(real x) {
  const real y = -2 * abs(x), m = y > -0.35 ? smallExpm1(y) : exponential(y) - 1;
  return isNan(x) ? x : (x < 0 ? m : -m) / (2 + m);
}

real sigmoid(real x) { return isNan(x) ? x : 1 / (1 + exponential(-x)); }

real power(real x, real y) {
  if (y == 0.5) return sqrt(x);
  if (y == floor(y) && abs(y) <= 16) {
    real product = 1;
    for (int k = int(abs(y)); k > 0; --k) product *= x;
    return y < 0 ? divide(1, product) : product;
  }
  if (x == 1 || (x == -1 && abs(y) == INFINITY)) return 1;
  const bool whole = y == floor(y), odd = whole && floor(y / 2) * 2 != y;
  const real exponent = y * logarithm(whole ? abs(x) : x),
             size = isNan(exponent) ? exponent : exponential(exponent);
  return odd && (x < 0 || 1 / x < 0) ? -size : size;  // -0 too
}

real normalDensity(real x) { return exponential(-0.5 * x * x) * real(0.3989422804014327l); }

real normalCdf(real x) {
#ifdef FLOAT64
  if (abs(x) > 8.5) return x > 0 ? 1.0l : 0.0l;
  real term = x, sum = x;
  for (int k = 3; k < 300 && abs(term) > 1e-17l * abs(sum); k += 2) {
    term *= x * x / k;
    sum += term;
  }
  return 0.5l + normalDensity(x) * sum;
#else
  // The fit of csrc/cpu/simd/gelu.h.
  const float t = 1 / (1 + 0.3f * abs(x));
  const float fit =
      0.119629301f +
      t * (0.120753926f +
           t * (0.0999136736f +
                t * (0.128561046f +
                     t * (-0.0536825878f +
                          t * (0.206352409f + t * (-0.157202478f + t * 0.0356746377f))))));
  const float tail = fit * t * exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
#endif
}

real gelu(real x) { return x * normalCdf(x); }
real geluSlope(real x) { return normalCdf(x) + x * normalDensity(x); }

static const real kGeluScale = real(1.5957691216057308l), kGeluCubic = real(0.044715l);

real tanhGeluGate(real x) { return sigmoid(kGeluScale * x * (1 + kGeluCubic * x * x)); }
real tanhGelu(real x) { return x * tanhGeluGate(x); }
real tanhGeluSlope(real x) {
  const real gate = tanhGeluGate(x);
  return gate + x * gate * tanhGeluGate(-x) * kGeluScale * (1 + 3 * kGeluCubic * x * x);
}
