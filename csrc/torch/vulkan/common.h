// Torch's tensors as the Vulkan runtime's operands. This folder uses torch's full ABI.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "vulkan/launch/launch.h"

namespace flash::device {

namespace gpu = vulkan::gpu;
using at::Tensor;
using vulkan::Compute;

// The slot that torch keeps for a device from outside. It bears our name once we have taken it.
constexpr auto kVulkan = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// As TORCH_LIBRARY_IMPL, but the block runs only if we take that slot.
#define FLASH_KERNELS(space, key, library) FLASH_KERNELS_AS(C10_UID, space, key, library)
#define FLASH_KERNELS_AS(id, space, key, library)                                               \
  static void C10_CONCATENATE(kernels_, id)(torch::Library&);                                   \
  [[maybe_unused]] static const bool C10_CONCATENATE(queued_, id) =                             \
      flash::device::add_kernels(#space, c10::DispatchKey::key, C10_CONCATENATE(kernels_, id)); \
  static void C10_CONCATENATE(kernels_, id)([[maybe_unused]] torch::Library & library)
bool add_kernels(const char* space, c10::DispatchKey key, void (*block)(torch::Library&));

inline vulkan::Device& runtime_of(const Tensor& tensor) {
  return vulkan::Device::get(tensor.device().index());
}
// Null for a tensor that is undefined or empty.
inline char* data_of(const Tensor& tensor) {
  return tensor.defined() && tensor.numel()
             ? static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()))
             : nullptr;
}

// Torch's thread-local current device.
c10::DeviceIndex& current_device();
c10::Allocator* allocator();

// The shaders' name for a type, if this device can load and store it.
std::optional<int> storage_type(at::ScalarType type, const vulkan::Limits& limits);
inline int storage_type(const Tensor& tensor) {
  return *storage_type(tensor.scalar_type(), runtime_of(tensor).limits());
}
inline bool is_supported(const Tensor& tensor) {
  return storage_type(tensor.scalar_type(), runtime_of(tensor).limits()).has_value();
}
inline bool is_supported_float(const Tensor& tensor) {
  return tensor.is_floating_point() && is_supported(tensor);
}

// A dense tensor as the lines along one of its dimensions.
vulkan::Lines lines_of(const Tensor& dense, Index dim);

inline Compute compute_for(at::ScalarType type) {
  return type == at::kDouble        ? Compute::kFloat64
         : at::isFloatingType(type) ? Compute::kFloat32
                                    : Compute::kInt64;
}

// Raises unless all that are defined share the first one's device.
void check_same_device(std::initializer_list<std::reference_wrapper<const Tensor>> tensors);

// Runs an operator on the CPU.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// The same with one warning that names it, unless none of its data comes from the device.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);
std::map<std::string, std::uint64_t> fallback_counts();

// Thrown by a kernel, before it changes anything, for arguments that the shaders do not cover.
struct NotCovered {};
inline void covered_if(bool condition) {
  if (!condition) throw NotCovered{};
}

template <auto kFunction>
void try_shader(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  static const auto kernel = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(kFunction));
  // Unboxing moves out of the stack.
  const c10::SmallVector<c10::IValue, 8> arguments(
      torch::jit::last(stack, op.schema().arguments().size()));
  try {
    kernel.callBoxed(op, keys, stack);
  } catch (const NotCovered&) {
    std::ranges::copy(arguments, stack->end() - arguments.size());
    fall_back(op, stack);
  }
}

// Gives `out` a result's shape and values.
Tensor& deliver(const Tensor& result, Tensor& out);

// A kernel that is `kFunction`, or the fallback where that throws NotCovered.
template <auto kFunction>
torch::CppFunction or_fallback() {
  return torch::CppFunction::makeFromBoxedFunction<&try_shader<kFunction>>();
}

}  // namespace flash::device
