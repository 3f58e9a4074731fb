#if defined(__aarch64__)
#include "cpu/simd/prelude.h"

// After the prelude.
#include "cpu/simd/neon.h"

// In assembly, because compilers disagree on how a file enables these instructions' intrinsics.
#define FLASH_BFLOAT16(instructions) ".arch_extension bf16\n" instructions

namespace flash::cpu {
namespace {

FLASH_INLINE Floats multiply_add_pairs(Floats sum, Floats a, Floats b) {
  asm(FLASH_BFLOAT16("bfdot %0.4s, %1.8h, %2.8h") : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
FLASH_INLINE Floats multiply_add_squares(Floats sum, Floats a, Floats b) {
  asm(FLASH_BFLOAT16("bfmmla %0.4s, %1.8h, %2.8h") : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
FLASH_INLINE Floats round_to_pairs(Floats a, Floats b) {
  Floats pairs;
  asm(FLASH_BFLOAT16("bfcvtn %0.4h, %1.4s\n bfcvtn2 %0.8h, %2.4s") : "=&w"(pairs) : "w"(a), "w"(b));
  return pairs;
}
FLASH_INLINE Floats interleave_halves(Floats x) {
  const uint16x8_t halves = uint16x8_t(x);
  return Floats(vzip1q_u16(halves, vextq_u16(halves, halves, 4)));
}

}  // namespace
}  // namespace flash::cpu

#include "cpu/attention.h"
#include "cpu/matmul/pair_products.h"
#include "cpu/matmul/square_unit.h"

namespace flash::cpu {
extern constinit const AttentionKernels kNeonBf16 = kAttention<PairProducts<SquareUnit>>;
}

#endif
