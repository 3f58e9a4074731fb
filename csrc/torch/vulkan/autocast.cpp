// Autocast, with the lists of operators that torch keeps for its own accelerators.
#include <ATen/autocast_mode.h>

#include "torch/vulkan/common.h"

namespace at::autocast {

FLASH_KERNELS(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

// Torch's macros register with `m`.
FLASH_KERNELS(aten, AutocastPrivateUse1, m) {
#define FLASH_NARROW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FLASH_WIDE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FLASH_WIDE_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define FLASH_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(FLASH_NARROW)
  AT_FORALL_FP32(FLASH_WIDE)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLASH_WIDE_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(FLASH_WIDEST)
  m.impl("binary_cross_entropy",
         [](const Tensor&, const Tensor&, const std::optional<Tensor>&, std::int64_t) -> Tensor {
           TORCH_CHECK(false,
                       "binary_cross_entropy is unsafe under autocast: use "
                       "binary_cross_entropy_with_logits, or leave the autocast block");
         });
}

}  // namespace at::autocast
