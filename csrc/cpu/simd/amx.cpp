#if defined(__x86_64__)
#include "cpu/simd/prelude.h"

FLASH_TARGET_BEGIN("avx512bf16,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")

#include "cpu/simd/avx512_bf16.h"

#ifdef FLASH_AMX_MODEL
#include FLASH_AMX_MODEL
#else
namespace flash::cpu {
namespace {

// In assembly, because GCC's intrinsics do not tell the compiler which memory they touch.
FLASH_INLINE void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}
FLASH_INLINE void release_tiles() { asm volatile("tilerelease"); }
template <int kTile>
FLASH_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kTile>
FLASH_INLINE void load_tile(const void* from, Index row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTile) : "memory");
}
template <int kTile>
FLASH_INLINE void store_tile(void* to, Index row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(row_bytes), "i"(kTile) : "memory");
}
template <int kSum, int kLeft, int kRight>
FLASH_INLINE void multiply_add_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
}

}  // namespace
}  // namespace flash::cpu
#endif

#include "cpu/attention.h"
#include "cpu/matmul/pair_products.h"
#include "cpu/matmul/tile_unit.h"

namespace flash::cpu {
extern constinit const AttentionKernels kAmx = kAttention<PairProducts<TileUnit>>;
}

FLASH_TARGET_END
#endif
