// Every shader's compute type `real`, and its loads and stores. The build defines one of FLOAT32,
// FLOAT64 and INT64. Storage types are usually specialisation constants, so their switches fold.
#pragma once

#include "../interface.h"

#if defined(FLOAT64)
typedef double real;
static const int kReal = kFloat64;
real number(Number bits) { return bit_cast<double>(bits); }
static const real kLowest = -1.7976931348623157e308l;
#define INFINITY bit_cast<double>(0x7FF0000000000000ull)
bool isNan(real x) { return (bit_cast<uint64_t>(x) << 1) > (0x7FF0000000000000ull << 1); }
#elif defined(INT64)
typedef int64_t real;
real number(Number bits) { return int64_t(bits); }
#define INFINITY 0x7FFFFFFFFFFFFFFFll
bool isNan(real x) { return false; }
#else
typedef float real;
static const int kReal = kFloat32;
real number(Number bits) { return asfloat(uint(bits)); }
static const real kLowest = -3.402823466e38f;
#define INFINITY asfloat(0x7F800000u)
bool isNan(real x) { return (asuint(x) << 1) > (0x7F800000u << 1); }
#endif
typedef vector<real, 4> real4;

[vk::constant_id(kOwnConstants)] const int KEEPS_SUBNORMALS = 1;

// One dispatch covers some of a job's workgroups, from this one on.
struct Dispatch {
  uint first_group;
};
[vk::push_constant] ConstantBuffer<Dispatch> dispatch;

// Without these modes, a driver may assume that there are no NaNs or infinities, flush subnormal
// halves, and truncate. The host removes those for halves where the driver lacks them.
#define FLOAT_MODE(mode, width)               \
  spirv_asm {                                 \
    OpExtension "SPV_KHR_float_controls";     \
    OpCapability mode;                        \
    OpExecutionMode __entryPoint mode width   \
  }
#if defined(FLOAT64)
#define FLAVOUR_MODE FLOAT_MODE(SignedZeroInfNanPreserve, 64)
#elif defined(MATRIX_ELEMENT)
#define FLAVOUR_MODE FLOAT_MODE(RoundingModeRTE, 16)
#else
#define FLAVOUR_MODE
#endif
#define PRESERVE_SPECIAL_VALUES             \
  FLOAT_MODE(SignedZeroInfNanPreserve, 32); \
  FLOAT_MODE(DenormPreserve, 16);           \
  FLAVOUR_MODE

// A loop that drivers unroll once its count is specialised, so that its arrays stay in registers.
#define EACH(index, count) [unroll] for (int index = 0; index < (count); ++index)

void sync() { GroupMemoryBarrierWithGroupSync(); }

int ceilDiv(int n, int step) { return (n + step - 1) / step; }

// As in torch, a NaN on either side wins.
real larger(real a, real b) { return isNan(a) || a > b ? a : b; }
real smaller(real a, real b) { return isNan(a) || a < b ? a : b; }

// Small functions that are inlined hundreds of times have no branch, not even a `?:` or an `&&`.
// Drivers take memory and time for each one before they see that its condition is constant.
int sizeOf(int type) {
  const int ofEight = 1 << 2 * kFloat64 | 1 << 2 * kInt64;
  const int ofFour = 1 << 2 * kFloat32 | 1 << 2 * kInt32;
  const int ofTwo = 1 << 2 * kFloat16 | 1 << 2 * kBFloat16 | 1 << 2 * kInt16;
  return 1 << (3 * ofEight + 2 * ofFour + ofTwo >> (2 * type & 31) & 3);
}

// The two 16-bit numbers in a word. This needs no half-precision arithmetic.
float2 decodePair(uint bits, int type) {
  if (type == kBFloat16) return asfloat(uint2(bits << 16, bits & 0xFFFF0000));
  const float2 values = spirv_asm { result:$$float2 = OpExtInst glsl450 UnpackHalf2x16 $bits };
  if (KEEPS_SUBNORMALS != 0) return values;
  const uint2 halves = uint2(bits, bits >> 16);
  const uint2 subnormal = asuint(float2(halves & 0x3FF) / 16777216) | (halves & 0x8000) << 16;
  return select((halves & 0x7C00) == 0, asfloat(subnormal), values);
}

// Rounds to the nearest, ties to even, which Vulkan's own conversions need not do.
uint encode16(float x, int type) {
  const uint bits = asuint(x), size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
  if (type == kBFloat16)
    return size > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  if (size >= 0x47800000) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
  if (size >= 0x38800000) return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last place is worth 2^-24, as is a subnormal half's.
  return sign | asuint(asfloat(size) + 0.5f) & 0xFFFF;
}

#ifdef MATRIX_ELEMENT
// The host has checked that this driver's conversion rounds as `encode16` does.
typedef vector<MATRIX_ELEMENT, 2> Pair;
uint encodePair(float2 values, int type) {
  // Without the decoration, a driver drops a conversion that goes there and back.
  return spirv_asm {
    %rounded:$$Pair = OpFConvert $values;
    OpDecorate %rounded NoContraction;
    result:$$uint = OpBitcast %rounded
  };
}
#else
uint encodePair(float2 values, int type) {
  return encode16(values.x, type) | encode16(values.y, type) << 16;
}
#endif

real load(uint64_t base, int64_t index, int type) {
  const uint64_t at = base + index * sizeOf(type);
#ifdef FLOAT64
  if (type == kFloat64) return *(double*)at;
#endif
  if (type == kFloat32) return real(*(float*)at);
  if (type == kFloat16 || type == kBFloat16) return real(decodePair(*(uint16_t*)at, type).x);
  if (type == kInt64) return real(*(int64_t*)at);
#ifdef INT64
  // Mesa 22 miscompiles the comparison of a constant with an int that was widened directly.
  if (type == kInt32) return real(*(uint*)at ^ 1u << 31) - (real(1) << 31);
#else
  if (type == kInt32) return real(*(int*)at);
#endif
  if (type == kInt16) return real(*(int16_t*)at);
  if (type == kInt8) return real(*(int8_t*)at);
  return real(uint(*(uint8_t*)at));
}

void store(uint64_t base, int64_t index, int type, real value) {
  const uint64_t at = base + index * sizeOf(type);
  if (type == kFloat32) *(float*)at = float(value);
#ifdef FLOAT64
  else if (type == kFloat64) *(double*)at = value;
#endif
  else if (type == kFloat16 || type == kBFloat16)
    *(uint16_t*)at = uint16_t(encode16(float(value), type));
  else if (type == kBool) *(uint8_t*)at = uint8_t(value == 0 ? 0 : 1);
  else if (type == kInt64) *(int64_t*)at = int64_t(value);
  else if (type == kInt32) *(int*)at = int(value);
  else if (type == kInt16) *(int16_t*)at = int16_t(int(value));
  else *(uint8_t*)at = uint8_t(int(value));
}

// The last of `args.segments` that starts at or before a workgroup.
#define FIND_SEGMENT(found, group)                                                             \
  uint found = 0;                                                                              \
  for (uint step = kSegments / 2; step > 0; step /= 2) {                                       \
    if (found + step < args.segment_count && args.segments[found + step].first_group <= group) \
      found += step;                                                                           \
  }
