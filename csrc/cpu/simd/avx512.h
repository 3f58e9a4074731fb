// The primitives that avx512.cpp and avx512_bf16.cpp share.
#pragma once

#define FLASH_VECTOR_BYTES 64
#include "cpu/simd/types.h"

namespace flash::cpu {
namespace {

constexpr int kTileVectors = 4, kTileAccumulators = 24;

// The zero-masking forms, because GCC 12 warns of the plain ones' undefined operand.
constexpr __mmask16 kAll = 0xFFFF;

FLASH_INLINE Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
FLASH_INLINE Doubles maximum(Doubles a, Doubles b) { return _mm512_maskz_max_pd(0xFF, a, b); }
FLASH_INLINE Words widen(Bytes x) { return Words(_mm512_maskz_cvtepu8_epi32(kAll, __m128i(x))); }
FLASH_INLINE Words widen(Shorts x) { return Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))); }
FLASH_INLINE Shorts narrow(Words x) {
  return Shorts(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(x)));
}
FLASH_INLINE Floats from_half(Shorts x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
FLASH_INLINE Shorts to_half(Floats x) {
  return Shorts(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

// y's distance from the nearest integer n, and x * 2^n. The first is 0 for infinities.
#define FLASH_SCALES_BY_POWERS
FLASH_INLINE Floats fraction_of(Floats y) {
  return _mm512_maskz_reduce_ps(kAll, y, _MM_FROUND_NO_EXC);
}
FLASH_INLINE Floats scale_by_rounded(Floats x, Floats y) {
  return _mm512_maskz_scalef_ps(kAll, x, _mm512_maskz_roundscale_ps(kAll, y, _MM_FROUND_NO_EXC));
}

FLASH_INLINE Doubles fraction_of(Doubles y) {
  return _mm512_maskz_reduce_pd(0xFF, y, _MM_FROUND_NO_EXC);
}
FLASH_INLINE Doubles scale_by_rounded(Doubles x, Doubles y) {
  return _mm512_maskz_scalef_pd(0xFF, x, _mm512_maskz_roundscale_pd(0xFF, y, _MM_FROUND_NO_EXC));
}

constexpr int kSmallestMaskedElement = 1;
FLASH_INLINE __m512i load_masked(const void* from, Index bytes) {
  return _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
}
FLASH_INLINE void store_masked(void* to, Words x, Index bytes) {
  _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, __m512i(x));
}

}  // namespace
}  // namespace flash::cpu
