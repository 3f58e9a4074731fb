// The integers' side of the elementwise operators. lib/functions.slang has that of floating point.
// The shader that includes this has a function `fault`.
#pragma once

#include "common.slang"

bool isNegative(real x) { return x < 0; }
real roundDown(real x) { return x; }
real roundToZero(real x) { return x; }
real roundToEven(real x) { return x; }

real raised(real base, real exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? ((exponent & 1) != 0 ? base : 1) : 0;
  real product = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) product *= base;
  }
  return product;
}

real truncatedQuotient(real a, real b) {
  if (b == 0) fault().zero_divisor = 1;
  return b == 0 || b == -1 ? a * b : a / b;  // the least integer over -1 would overflow
}

// Vulkan leaves the remainder of negative numbers undefined.
real truncatedRemainder(real a, real b) { return a - truncatedQuotient(a, b) * b; }

real flooredQuotient(real a, real b) {
  const real quotient = truncatedQuotient(a, b);
  return quotient - real(quotient * b != a && (a < 0) != (b < 0));
}

real flooredRemainder(real a, real b) { return a - flooredQuotient(a, b) * b; }

real asserted(bool holds, real message) {
  if (!holds) fault().assertion = message + 1;
  return real(holds);
}
