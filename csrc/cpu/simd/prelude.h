// The first include of an instruction set's file.
//
// Everything with external linkage is included here, ahead of the target pragma. Compiled after
// it, an inline function would hold wide instructions, and the linker could hand that copy to
// callers on a processor without them. What follows the pragma has internal linkage.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/pack.h"
#include "cpu/kernels.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"

#define FLASH_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FLASH_TARGET_BEGIN(features) \
  FLASH_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FLASH_TARGET_END FLASH_PRAGMA(clang attribute pop)
#else
#define FLASH_TARGET_BEGIN(features) FLASH_PRAGMA(GCC target(features))
#define FLASH_TARGET_END
#endif

#define FLASH_INLINE [[gnu::always_inline]] inline
#define FLASH_LAMBDA __attribute__((always_inline))
#define FLASH_UNROLL FLASH_PRAGMA(GCC unroll 32)

namespace flash::cpu {

// While one lives, results too small for a normal number are zero. The weights of a peaked softmax
// underflow all the time, and each such result costs an x86 core over a hundred cycles.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace flash::cpu
