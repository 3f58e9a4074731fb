// The functions of floating-point numbers that only the elementwise operators need. Vulkan's own
// are missing for doubles, and loose for floats: its sine errs by 2^-11, and more past pi.
#pragma once

#include "math.slang"

#ifdef FLOAT64
typedef uint64_t Bits;
static const int kFractionBits = 52, kBias = 1023, kSineTerms = 9, kAngleTerms = 12;
static const int kFractionTerms = 200, kNewtonSteps = 4, kTurnWords = 6;
#else
typedef uint Bits;
static const int kFractionBits = 23, kBias = 127, kSineTerms = 5, kAngleTerms = 6;
static const int kFractionTerms = 48, kNewtonSteps = 3, kTurnWords = 4;
#endif
static const Bits kSignBit = Bits(2 * kBias + 2) << kFractionBits;
static const real kPi = real(3.141592653589793l), kLn2 = real(0.6931471805599453l);
static const real kWhole = real(1ull << kFractionBits);  // from here on, numbers have no fraction

real notANumber() { return bit_cast<real>(~kSignBit); }
bool isFinite(real x) { return (bit_cast<Bits>(x) & ~kSignBit) < bit_cast<Bits>(INFINITY); }
bool isNegative(real x) { return (bit_cast<Bits>(x) & kSignBit) != 0; }
real withSignOf(real x, real y) {
  return bit_cast<real>(bit_cast<Bits>(x) & ~kSignBit | bit_cast<Bits>(y) & kSignBit);
}
int exponentOf(real x) { return int((bit_cast<Bits>(x) & ~kSignBit) >> kFractionBits) - kBias; }
// 2^n, for the exponents of normal numbers.
real exactPower(int n) { return bit_cast<real>(Bits(n + kBias) << kFractionBits); }

// ---- Rounding and remainders

real roundDown(real x) { return abs(x) < kWhole ? withSignOf(floor(x), x) : x; }
real roundToZero(real x) { return withSignOf(roundDown(abs(x)), x); }
real roundToEven(real x) {
  if (!(abs(x) < kWhole)) return x;
  return withSignOf(strictDifference(strictDifference(abs(x), -kWhole), kWhole), x);
}

real raised(real x, real y) { return power(x == -INFINITY && y != floor(y) ? -x : x, y); }

// Long division, in which every subtraction is exact.
real truncatedRemainder(real a, real b) {
  if (!isFinite(a) || isNan(b) || b == 0) return notANumber();
  real rest = abs(a), part = abs(b);
  int doublings = 0;
  for (; part <= rest * 0.5 && doublings < 4 * kBias; ++doublings) part *= 2;
  for (; doublings >= 0; --doublings, part *= 0.5) rest = rest >= part ? rest - part : rest;
  return withSignOf(rest, a);
}

real flooredRemainder(real a, real b) {
  const real rest = truncatedRemainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

real truncatedQuotient(real a, real b) { return roundToZero(divide(a, b)); }

// Python's: the quotient that goes with the remainder, which the rounded a / b may overstep.
real flooredQuotient(real a, real b) {
  const real rest = truncatedRemainder(a, b);
  const real near = divide(b == 0 ? a : a - rest, b);
  const bool borrows = rest != 0 && !isNan(rest) && (rest < 0) != (b < 0);
  const real quotient = roundToEven(near) - real(borrows);
  return quotient != 0 ? quotient : isNegative(a) != isNegative(b) ? withSignOf(0, -1) : real(0);
}

// ---- Sines

// The binary digits of 1 / (2 pi), behind three words of zeros.
#ifdef FLOAT64
static const uint kTurnsPerRadian[] = {
    0, 0, 0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA,
    0xF7AEF158, 0x6DC91B8E, 0x909374B8, 0x01924BBA, 0x82746487, 0x3F877AC7, 0x2C4A69CF,
    0xBA208D7D, 0x4BAED121, 0x3A671C09, 0xAD17DF90, 0x4E64758E, 0x60D4CE7D, 0x272117E2,
    0xEF7E4A0E, 0xC7FE25FF, 0xF7816603, 0xFBCBC462, 0xD6829B47, 0xDB4D9FB3, 0xC9F2C26D,
    0xD3D18FD9, 0xA797FA8B, 0x5D49EEB1, 0xFAF97C5E, 0xCF41CE7D, 0xE294A4BA, 0x9AFED7EC,
    0x47E35742, 0x1580CC11};
#else
static const uint kTurnsPerRadian[] = {
    0, 0, 0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA,
    0xF7AEF158};
#endif

// 32 of those digits, from the one that is worth 2^-(first + 1).
uint64_t turnDigits(int first) {
  const uint word = (first + 96) / 32;
  const uint64_t pair = uint64_t(kTurnsPerRadian[word]) << 32 | kTurnsPerRadian[word + 1];
  return pair >> 32 - (first + 96) % 32 & 0xFFFFFFFF;
}

// x, which is at least 1/2, as whole quarter turns and a rest in radians. With x = m * 2^e, the
// digits before the e-th make only whole turns, so the product with the next few words is enough.
real reduceAngle(real x, out uint quarters) {
  const int exponent = exponentOf(x) - kFractionBits;
  const uint64_t unit = 1ull << kFractionBits, m = uint64_t(bit_cast<Bits>(x)) & unit - 1 | unit;
  uint64_t carry = 0, high = 0, low = 0;  // the fraction of a turn is high and low, in 128 bits
  [ForceUnroll] for (int word = kTurnWords - 1; word >= 0; --word) {
    const uint64_t digits = turnDigits(exponent + 32 * word);
    const uint64_t product = (m & 0xFFFFFFFF) * digits + (carry & 0xFFFFFFFF);
    carry = (m >> 32) * digits + (carry >> 32) + (product >> 32);
    low = low >> 32 | high << 32;
    high = high >> 32 | product << 32;
  }
  quarters = uint(high + (1ull << 61) >> 62);
  // What is left is a signed fraction of a quarter. Its size keeps its digits when it is tiny.
  const uint64_t sign = uint64_t(int64_t(high << 2) >> 63);
  const uint64_t upper = (high << 2 | low >> 62) ^ sign, lower = (low << 2 ^ sign) >> 1;
  const real size = real(int64_t(upper)) + real(int64_t(lower)) * exactPower(-63);
  return (sign != 0 ? -kPi : kPi) * exactPower(-65) * size;
}

// sin(x + quarters * pi / 2)
real sine(real x, uint quarters) {
  if (!isFinite(x)) return notANumber();
  uint turned = 0;
  real rest = abs(x);
  if (rest > 0.78) rest = reduceAngle(rest, turned);
  const bool flips = quarters == 0 && isNegative(x);
  turned += quarters;
  const bool isCosine = (turned & 1) != 0;
  real sum = 1;
  [ForceUnroll] for (int k = 2 * kSineTerms; k > 0; k -= 2)
    sum = 1 - sum * rest * rest * (isCosine ? 1 / real(k * (k - 1)) : 1 / real(k * (k + 1)));
  if (!isCosine) sum *= rest;
  return ((turned & 2) != 0) != flips ? -sum : sum;
}

// The angle of the point (x, y).
real angleOf(real y, real x) {
  if (isNan(x) || isNan(y)) return notANumber();
  const real most = max(abs(x), abs(y)), least = min(abs(x), abs(y));
  real t = most == 0 ? real(0) : least == most ? real(1) : divide(least, most);
  const bool halves = t > 0.19;  // twice, after which the series is short
  [ForceUnroll] for (int i = 0; i < 2; ++i) t = halves ? t / (1 + sqrt(1 + t * t)) : t;
  real sum = 0;
  [ForceUnroll] for (int k = 2 * kAngleTerms - 1; k > 0; k -= 2) sum = 1 / real(k) - sum * t * t;
  real angle = (halves ? 4 : 1) * t * sum;
  if (abs(y) > abs(x)) angle = kPi / 2 - angle;
  return withSignOf(isNegative(x) ? kPi - angle : angle, y);
}

real otherLeg(real x) {
  return abs(x) <= 1 ? sqrt(strictDifference(1, x) * strictDifference(1, -x)) : notANumber();
}

real hypotenuse(real a, real b) {
  if (abs(a) == INFINITY || abs(b) == INFINITY) return INFINITY;
  const real most = larger(abs(a), abs(b)), ratio = divide(smaller(abs(a), abs(b)), most);
  return most == 0 ? most : most * sqrt(1 + ratio * ratio);
}

// ---- Exponentials and logarithms

real exponentialLessOne(real x) {
  return isNan(x) ? x : abs(x) < 0.35 ? smallExpm1(x) : exponential(x) - 1;
}

// The second factor makes up for the rounding of 1 + x.
real logarithmOfOnePlus(real x) {
  const real sum = strictDifference(1, -x);
  if (sum == 1 || x == INFINITY) return x;
  return logarithm(sum) * divide(x, strictDifference(sum, 1));
}

// These two are exact for powers of two.
real twoToThe(real x) {
  if (isNan(x)) return x;
  const real bounded = clamp(x, -2 * kBias + 4, 2 * kBias - 4), whole = roundToEven(bounded);
  const real near = 1 + smallExpm1((bounded - whole) * kLn2);
  return strictProduct(near * exactPower(int(whole) / 2), exactPower(int(whole) - int(whole) / 2));
}

real binaryLogarithm(real x) {
  const int n = clamp(exponentOf(x * real(0.7071067811865476l)) + 1, 1 - kBias, kBias - 1);
  return logarithm(x * exactPower(-n)) * (1 / kLn2) + n;
}

// e^|x| / 2, which stays finite a little longer than e^|x| does.
real halfExponential(real x) {
  const real root = exponential(abs(x) / 2);
  return strictProduct(root, strictProduct(root, 0.5));
}

real hyperbolicSine(real x) {
  const real m = exponentialLessOne(abs(x));
  return isNan(x) ? x : withSignOf(abs(x) > 20 ? halfExponential(x) : (m + m / (m + 1)) / 2, x);
}

real hyperbolicCosine(real x) {
  const real larger = halfExponential(x);
  return isNan(x) ? x : larger + 0.25 / larger;
}

real areaSine(real x) {
  const real a = abs(x);
  return withSignOf(
      a > 1e9 ? logarithm(a) + kLn2 : logarithmOfOnePlus(a + a * a / (1 + sqrt(1 + a * a))), x);
}

real areaCosine(real x) {
  if (!(x >= 1)) return notANumber();
  const real t = strictDifference(x, 1);
  return x > 1e9 ? logarithm(x) + kLn2 : logarithmOfOnePlus(t + sqrt(t * (t + 2)));
}

real areaTangent(real x) {
  if (!(abs(x) <= 1)) return notANumber();
  return withSignOf(logarithmOfOnePlus(divide(2 * abs(x), 1 - abs(x))) / 2, x);
}

// ---- The error function

// The square is taken in two parts, since the exponential would magnify its rounding.
real errorSlope(real x) {
  const real high = upperDigits(x), low = strictDifference(x, high);
  return strictProduct(exponential(-high * high),
                       exponential(-low * (x + high)) * real(1.1283791670955126l));
}

// Below 1 from its series, and beyond from the continued fraction of its complement.
real errorFunction(real x, bool complement) {
  if (isNan(x)) return x;
  const real a = min(abs(x), 30);
  real sum = 0;
  if (a < 1) {
    [loop] for (int k = 4 * kSineTerms + 3; k > 0; k -= 2) sum = (1 + sum * 2 * a * a) / k;
    return complement ? 1 - x * sum * errorSlope(a) : x * sum * errorSlope(a);
  }
  [loop] for (int k = kFractionTerms; k > 0; --k) sum = k / (2 * (a + sum));
  const real tail = errorSlope(a) / (2 * (a + sum));
  return !complement ? withSignOf(1 - tail, x) : x < 0 ? 2 - tail : tail;
}

// Newton's steps, from a first guess that is within a few thousandths.
real inverseErrorFunction(real y) {
  const real a = abs(y);
  if (!(a < 1)) return a == 1 ? y * INFINITY : notANumber();
  const real depth = -logarithm((1 - a) * (1 + a)), middle = 4.33 - depth / 2;
  real x = a < 0.1 ? a * 0.886 : sqrt(sqrt(middle * middle + 6.8 * depth) - middle);
  [loop] for (int i = 0; i < kNewtonSteps; ++i) {
    const real value = errorFunction(x, a > 0.5);
    x += (a > 0.5 ? value - (1 - a) : a - value) / errorSlope(x);
  }
  return withSignOf(x, y);
}
