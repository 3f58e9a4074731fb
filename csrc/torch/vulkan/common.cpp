#include "torch/vulkan/common.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

namespace flash::device {

std::optional<int> storage_type(at::ScalarType type, const vulkan::Limits& limits) {
  constexpr std::pair<at::ScalarType, int> kTypes[] = {
      {at::kFloat, gpu::kFloat32}, {at::kHalf, gpu::kFloat16}, {at::kBFloat16, gpu::kBFloat16},
      {at::kLong, gpu::kInt64},    {at::kBool, gpu::kBool},    {at::kInt, gpu::kInt32},
      {at::kShort, gpu::kInt16},   {at::kChar, gpu::kInt8},    {at::kByte, gpu::kUInt8}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return type == at::kDouble && limits.float64 ? std::optional(gpu::kFloat64) : std::nullopt;
}

void check_same_device(std::initializer_list<std::reference_wrapper<const Tensor>> tensors) {
  const Tensor& first = *tensors.begin();
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || tensor.device() == first.device(),
                "Expected all tensors to be on the same device, but found ", first.device(),
                " and ", tensor.device());
  }
}

vulkan::Lines lines_of(const Tensor& dense, Index dim) {
  covered_if(is_supported(dense) && dense.numel() <= INT32_MAX);
  vulkan::Lines lines{compute_for(dense.scalar_type()), storage_type(dense), data_of(dense), 1, 1};
  dim = at::maybe_wrap_dim(dim, dense.dim());
  for (Index d = 0; d < dense.dim(); ++d)
    (d < dim ? lines.outer : d == dim ? lines.length : lines.inner) *= dense.size(d);
  return lines;
}

Tensor& deliver(const Tensor& result, Tensor& out) {
  check_same_device({result, out});
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

}  // namespace flash::device
