#if defined(__x86_64__)
#include "cpu/simd/prelude.h"

FLASH_TARGET_BEGIN("avx512bf16,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")

#include "cpu/simd/avx512_bf16.h"

// After the primitives that they build on.
#include "cpu/attention.h"
#include "cpu/matmul/pair_products.h"

namespace flash::cpu {
extern constinit const AttentionKernels kAvx512Bf16 = kAttention<PairProducts<PairArithmetic>>;
}

FLASH_TARGET_END
#endif
