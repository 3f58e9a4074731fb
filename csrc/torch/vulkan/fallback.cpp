// Any operator without a shader runs on the CPU.
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_native_batch_norm_legit.h>

#include "torch/vulkan/common.h"

namespace flash::device {
namespace {

std::mutex counts_mutex;
std::map<std::string, std::uint64_t> counts;

// As on other devices, indices, lengths and single numbers may stay on the CPU, but data may not.
void check_devices(c10::ArrayRef<c10::IValue> arguments) {
  Tensor first;
  const auto visit = [&](const Tensor& tensor) {
    if (!tensor.defined() ||
        (tensor.is_cpu() && (tensor.dim() == 0 || !tensor.is_floating_point())))
      return;
    if (!first.defined()) first = tensor;
    check_same_device({first, tensor});
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) visit(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), visit);
  }
}

// Its schema does not say that it updates the running statistics, so they would not be copied back.
std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& input,
                                              const std::optional<Tensor>& weight,
                                              const std::optional<Tensor>& bias,
                                              const std::optional<Tensor>& running_mean,
                                              const std::optional<Tensor>& running_variance,
                                              bool training, double momentum, double epsilon) {
  Tensor mean = running_mean.value_or(Tensor()), variance = running_variance.value_or(Tensor());
  covered_if(mean.defined() && variance.defined());
  return at::_native_batch_norm_legit(input, weight, bias, mean, variance, training, momentum,
                                      epsilon);
}

}  // namespace

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_devices(torch::jit::last(stack, op.schema().arguments().size()));
  std::unique_lock lock(counts_mutex);
  const bool first = counts[op.schema().name()]++ == 0;
  lock.unlock();
  if (first)
    TORCH_WARN(op.schema().name(),
               " has no Vulkan shader for these arguments, and runs on the CPU.");
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

std::map<std::string, std::uint64_t> fallback_counts() {
  const std::lock_guard lock(counts_mutex);
  return counts;
}

TORCH_LIBRARY_IMPL(_, Vulkan, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(aten, Vulkan, library) {
  library.impl("native_batch_norm", or_fallback<&batch_norm>());
  // These have a kernel for every device, which fails on one that it does not know.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  }
}

}  // namespace flash::device
