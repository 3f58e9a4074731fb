// Our operators on Vulkan.
#include "torch/backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "torch/vulkan/common.h"
#include "vulkan/launch/attention.h"

namespace flash::binding {
namespace {

// A handle of the stable ABI points to a tensor.
at::Tensor& unwrapped(AtenTensorHandle handle) { return *reinterpret_cast<at::Tensor*>(handle); }

at::IntArrayRef sizes(const Shape& shape) { return {shape.data(), shape.size()}; }

at::Device current() { return {device::kVulkan, device::current_device()}; }
vulkan::Device& runtime() { return vulkan::Device::get(device::current_device()); }

// Runs a kernel on the device of its first argument.
template <Kernel kKernel>
void on_its_device(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) {
  const at::Tensor& first = unwrapped(torch::stable::detail::to<AtenTensorHandle>(stack[0]));
  const c10::DeviceGuard guard(first.is_privateuseone() ? first.device() : current());
  boxed<kKernel>(stack, arguments, results);
}

}  // namespace

void backend::run_for_dispatcher(Kernel* kernel, Frame& frame) { kernel(frame); }

bool backend::owns(const TorchTensor& tensor) {
  return unwrapped(tensor.get()).device() == current();
}

std::string backend::device_name() { return current().str(); }

AtenTensorHandle backend::allocate(const Shape& shape, const Shape& strides, std::int32_t dtype) {
  return reinterpret_cast<AtenTensorHandle>(new at::Tensor(at::detail::empty_strided_generic(
      sizes(shape), sizes(strides), device::allocator(), device::kKeys, at::ScalarType(dtype))));
}

void backend::zero(const Tensor& dense) { unwrapped(dense.handle()).zero_(); }

void backend::attention_forward(const Problem& problem, const std::optional<Tensor>& weights) {
  vulkan::attention_forward(runtime(), problem);
  if (!problem.weights) return;
  zero(*weights);
  vulkan::attention_weights(runtime(), problem);
}

void backend::attention_backward(const Call& call, const Gradients& gradients,
                                 const Biases& bias_grads) {
  at::Tensor sink_rows, shift_rows;
  const auto rows_for = [&](int b) -> at::Tensor* {
    if (!gradients.biases[b] || gradients.biases[b].layout().col_stride != 0) return nullptr;
    return b == kSinks ? &sink_rows : &shift_rows;
  };
  for (int b = 0; b < kBiases; ++b) {
    if (at::Tensor* rows = rows_for(b))
      *rows = at::empty(sizes(call.shape_with(1)), unwrapped(bias_grads[b]->handle()).options());
  }
  vulkan::attention_backward(runtime(), call.problem, gradients, device::data_of(sink_rows),
                             device::data_of(shift_rows));
  for (int b = 0; b < kBiases; ++b) {
    if (const at::Tensor* rows = rows_for(b))
      unwrapped(bias_grads[b]->handle()).copy_(rows->sum_to_size(sizes(bias_grads[b]->shape())));
  }
}

void backend::multiply(Factor left, Factor right, const std::optional<Tensor>& bias, Factor out,
                       const Epilogue& then) {
  const Operand addend = bias ? Operand(bias->matrix()) : Operand();
  vulkan::BatchedMatmul job{1, Operand(left.matrix), Operand(right.matrix), addend,
                            Operand(out.matrix)};
  job.idle_runs = left.idle_runs ? left.idle_runs : right.idle_runs;
  job.runs_are_rows = left.idle_runs && !left.is_transposed;
  vulkan::matmul(runtime(), job, then);
}

void backend::epilogue(const Epilogue& job) { vulkan::epilogue(runtime(), job); }

// The host does not learn which rows are idle, since it would have to wait. The products skip them.
LinearBackward::Results backend::linear_backward(LinearBackward call) {
  constexpr double kLeastWork = 1 << 26;  // which repays one more dispatch
  const Matrix grad = call.grad.flattened();
  if (grad.rows < 128 || grad.rows * call.work_per_row() < kLeastWork) return call.run();
  const vulkan::Temporary runs(runtime(), vulkan::idle_run_bytes(grad.rows));
  vulkan::find_idle_runs(runtime(), {grad, call.factors(), runs.data()});
  return call.run(runs.data());
}

// These kernels take their arguments through the stable ABI, which has its own kind of library.
FLASH_KERNELS(flash_ext, PrivateUse1, unused) {
  using torch::stable::detail::StableLibrary;
  StableLibrary& library =
      *new StableLibrary(StableLibrary::Kind::IMPL, "flash_ext", "PrivateUse1", __FILE__, __LINE__);
#define FLASH_REGISTER(name, kernel) library.impl(name, on_its_device<kernel>);
  FLASH_OPERATORS(FLASH_REGISTER)
#undef FLASH_REGISTER
}

}  // namespace flash::binding
