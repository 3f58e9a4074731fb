// Generic vectors alone, for any processor that the compiler knows.
#include "cpu/simd/prelude.h"

#define FLASH_VECTOR_BYTES 16
#include "cpu/simd/types.h"

namespace flash::cpu {
namespace {

constexpr int kTileVectors = 2, kTileAccumulators = 10;
constexpr int kSmallestMaskedElement = 16;  // none

template <class V>
FLASH_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}
template <class V>
FLASH_INLINE Words widen(V x) {
  return __builtin_convertvector(x, Words);
}
FLASH_INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }

// The difference between the exponent biases of float and half, in float's exponent field.
constexpr std::uint32_t kRebias = (127 - 15) << 23;

FLASH_INLINE Floats from_half(Shorts x) {
  const Words bits = widen(x), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + kRebias;
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats((magnitude < 0x7C00 ? finite : normal + kRebias) | (bits & 0x8000) << 16);
}

FLASH_INLINE Shorts to_half(Floats x) {
  const Words magnitude = Words(x) & 0x7FFFFFFF;
  const Floats size = Floats(magnitude);
  const Words normal = (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last place is worth 2^-24, as is a subnormal half's.
  const Words subnormal = Words(size + 0.5f) & 0xFFFF;
  const Words beyond = size == size ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
  return narrow(half | (Words(x) >> 16 & 0x8000));
}

}  // namespace
}  // namespace flash::cpu

#include "cpu/instantiate.h"

namespace flash::cpu {
extern constinit const Kernels kBaseline = kKernels;
}
