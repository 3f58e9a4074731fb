// The primitives that neon.cpp and neon_bf16.cpp share.
#pragma once

#define FLASH_VECTOR_BYTES 16
#include "cpu/simd/types.h"

namespace flash::cpu {
namespace {

// NEON loads no broadcast inside a multiply-add, so each row of a tile takes a register for it.
constexpr int kTileVectors = 4, kTileAccumulators = 20;
constexpr int kSmallestMaskedElement = 16;  // none

FLASH_INLINE Floats maximum(Floats a, Floats b) {
  return Floats(vmaxq_f32(float32x4_t(a), float32x4_t(b)));
}
FLASH_INLINE Doubles maximum(Doubles a, Doubles b) {
  return Doubles(vmaxq_f64(float64x2_t(a), float64x2_t(b)));
}
FLASH_INLINE Words widen(Shorts x) { return Words(vmovl_u16(uint16x4_t(x))); }
FLASH_INLINE Words widen(Bytes x) {
  return widen(Shorts(vget_low_u16(vmovl_u8(vcreate_u8(std::bit_cast<std::uint32_t>(x))))));
}
FLASH_INLINE Shorts narrow(Words x) { return Shorts(vmovn_u32(uint32x4_t(x))); }
FLASH_INLINE Floats from_half(Shorts x) { return Floats(vcvt_f32_f16(float16x4_t(x))); }
FLASH_INLINE Shorts to_half(Floats x) { return Shorts(vcvt_f16_f32(float32x4_t(x))); }

}  // namespace
}  // namespace flash::cpu
