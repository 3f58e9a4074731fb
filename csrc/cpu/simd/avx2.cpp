#if defined(__x86_64__)
#include "cpu/simd/prelude.h"

FLASH_TARGET_BEGIN("avx2,fma,f16c")

#define FLASH_VECTOR_BYTES 32
#include "cpu/simd/types.h"

namespace flash::cpu {
namespace {

constexpr int kTileVectors = 3, kTileAccumulators = 12;

// A tile takes all 16 registers. A compiler spills if it may move a sum to another one, or a load
// ahead of these instructions.
FLASH_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
FLASH_INLINE Doubles add_product(Doubles sum, Doubles a, Doubles b) {
  asm volatile("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

FLASH_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FLASH_INLINE Doubles maximum(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
FLASH_INLINE Words widen(Bytes x) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(reinterpret_cast<long long>(x))));
}
FLASH_INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
FLASH_INLINE Shorts narrow(Words x) {
  const __m256i words = __m256i(x);
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
FLASH_INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
FLASH_INLINE Shorts to_half(Floats x) {
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

constexpr int kSmallestMaskedElement = 4;
FLASH_INLINE __m256i first_bytes(Index bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
FLASH_INLINE __m256i load_masked(const void* from, Index bytes) {
  return _mm256_maskload_epi32(static_cast<const int*>(from), first_bytes(bytes));
}
FLASH_INLINE void store_masked(void* to, Words x, Index bytes) {
  _mm256_maskstore_epi32(static_cast<int*>(to), first_bytes(bytes), __m256i(x));
}

}  // namespace
}  // namespace flash::cpu

#include "cpu/instantiate.h"

namespace flash::cpu {
extern constinit const Kernels kAvx2 = kKernels;
}

FLASH_TARGET_END
#endif
