// The primitives that avx512_bf16.cpp and amx.cpp share.
#pragma once

#include "cpu/simd/avx512.h"

namespace flash::cpu {
namespace {

FLASH_INLINE Floats multiply_add_pairs(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
FLASH_INLINE Floats round_to_pairs(Floats a, Floats b) { return Floats(_mm512_cvtne2ps_pbh(b, a)); }
FLASH_INLINE Floats interleave_halves(Floats x) {
  constexpr Words kSources =
      Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
  return Floats(_mm512_permutexvar_epi16(__m512i(kSources), __m512i(x)));
}

}  // namespace
}  // namespace flash::cpu
