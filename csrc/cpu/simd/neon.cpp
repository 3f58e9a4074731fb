#if defined(__aarch64__)
#include "cpu/simd/prelude.h"

// After the prelude.
#include "cpu/simd/neon.h"

// After the primitives that it builds on.
#include "cpu/instantiate.h"

namespace flash::cpu {
extern constinit const Kernels kNeon = kKernels;
}

#endif
