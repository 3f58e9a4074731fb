// Elementary functions of `real`. Vulkan has none for doubles, and its tanh is not accurate near 0.
#pragma once

#include "common.slang"

#ifdef FLOAT64
static const int kSeriesTerms = 14;

double powerOfTwo(int n) { return bit_cast<double>(uint64_t(n + 1023) << 52); }
#else
static const int kSeriesTerms = 8;
#endif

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
  precise const real rest = (x - n * 0.693147182464599609375l) + n * 1.9046542999577679e-9l;
  return (1 + smallExpm1(rest)) * powerOfTwo(n / 2) * powerOfTwo(n - n / 2);
}

real logarithm(real x) {
  if (!(x > 0 && x < INFINITY))
    return x == 0 ? -INFINITY : x > 0 ? x : bit_cast<double>(0x7FF8000000000000ull);
  const int shift = x < 1e-300l ? 100 : 0;
  x *= powerOfTwo(shift);
  const int n = int(bit_cast<uint64_t>(x * 0.7071067811865476l) >> 52) - 1022;
  const real mantissa = x * powerOfTwo(-n / 2) * powerOfTwo(n / 2 - n),
             s = (mantissa - 1) / (mantissa + 1);
  real sum = 0;
  [ForceUnroll] for (int k = 23; k > 0; k -= 2)
    sum = sum * s * s + 1 / real(k);
  return 2 * s * sum + (n - shift) * 0.6931471805599453l;
}
#else
real exponential(real x) { return exp(x); }
real logarithm(real x) {
  if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x > 0 ? x : asfloat(0x7FC00000u);
  return log(x);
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
    return y < 0 ? 1 / product : product;
  }
  if (x == 1 || (x == -1 && abs(y) == INFINITY)) return 1;
  const bool whole = y == floor(y), odd = whole && floor(y / 2) * 2 != y;
  const real exponent = y * logarithm(whole ? abs(x) : x),
             size = isNan(exponent) ? exponent : exponential(exponent);
  return odd && x < 0 ? -size : size;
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
