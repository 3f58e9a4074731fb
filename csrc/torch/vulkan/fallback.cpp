// Any operator without a shader runs on the CPU.
#include <span>

#include "torch/vulkan/collectives.h"
#include "torch/vulkan/mirror.h"

namespace flash::device {
namespace {

std::mutex counts_mutex;
std::map<std::string, std::uint64_t> counts;

// As on other devices, indices, lengths and single numbers may stay on the CPU, but data may not.
// Returns whether any of the data is on the device.
bool check_devices(c10::ArrayRef<c10::IValue> arguments) {
  bool has_data = false;
  Tensor first;
  const auto visit = [&](const Tensor& tensor) {
    if (!tensor.defined() ||
        (tensor.is_cpu() && (tensor.dim() == 0 || !tensor.is_floating_point())))
      return;
    if (!first.defined()) first = tensor;
    check_same_device({first, tensor});
    has_data |= tensor.numel() > 0;
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) visit(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), visit);
  }
  return has_data;
}

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto last = [&](const auto& schema) { return std::span(*stack).last(schema.size()); };
  // Gloo takes a tensor's elements to be one run, whatever its strides.
  const bool closes_gaps = op.operator_name().getNamespace() == "c10d";
  const auto mirror = std::make_shared<Mirror>(closes_gaps);
  for (c10::IValue& argument : last(op.schema().arguments())) argument = mirror->to_host(argument);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  const auto results = last(op.schema().returns());
  for (c10::IValue& result : results) result = mirror->to_device(result);
  if (results.empty() || !write_back_later(mirror, results.back())) mirror->write_back();
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!check_devices(torch::jit::last(stack, op.schema().arguments().size())))
    return run_on_host(op, stack);
  std::unique_lock lock(counts_mutex);
  const bool first = counts[op.schema().name()]++ == 0;
  lock.unlock();
  if (first)
    TORCH_WARN(op.schema().name(),
               " has no Vulkan shader for these arguments, and runs on the CPU.");
  run_on_host(op, stack);
}

std::map<std::string, std::uint64_t> fallback_counts() {
  const std::lock_guard lock(counts_mutex);
  return counts;
}

FLASH_KERNELS(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

FLASH_KERNELS(aten, PrivateUse1, library) {
  // These have a kernel for every device, which fails on one that it does not know.
  for (const char* name : {"mode.values", "conj_physical_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  }
}

}  // namespace flash::device
