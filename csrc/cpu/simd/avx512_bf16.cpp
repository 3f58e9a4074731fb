#if defined(__x86_64__)
#include "cpu/simd/prelude.h"

FLASH_TARGET_BEGIN("avx512bf16,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")

#include "cpu/simd/avx512_bf16.h"

// After the primitives that it builds on.
#include "cpu/instantiate.h"

namespace flash::cpu {
extern constinit const Kernels kAvx512Bf16 = kKernels;
}

FLASH_TARGET_END
#endif
