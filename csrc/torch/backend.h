// The seam between our operators' bindings, which every device shares, and one device's kernels.
// Each extension links these bindings with one back end: torch/cpu or torch/vulkan.
#pragma once

#include "core/linear.h"
#include "torch/call.h"

namespace flash::binding {

// The boxed kernels, for a back end to register.
void attention_forward(StableIValue* stack, std::uint64_t, std::uint64_t);
void attention_backward(StableIValue* stack, std::uint64_t, std::uint64_t);
void linear_forward(StableIValue* stack, std::uint64_t, std::uint64_t);
void linear_backward(StableIValue* stack, std::uint64_t, std::uint64_t);

// A matrix that starts where a tensor does.
struct Factor {
  const Tensor& owner;
  Matrix matrix;

  Factor transposed() const { return {owner, matrix.transposed()}; }
};

namespace backend {

// Whether a tensor is on the device of the current call, and that device's name.
bool owns(const torch::stable::Tensor& tensor);
std::string device_name();
AtenTensorHandle allocate(const Shape& shape, const Shape& strides, std::int32_t dtype);
void zero(const Tensor& dense);

void attention_forward(const Problem& problem);
// `bias_grads` are the tensors behind `gradients.biases`.
void attention_backward(const Call& call, const Gradients& gradients,
                        std::span<const Tensor> bias_grads);
// out = left * right + bias, and then the epilogue. `out` is not empty.
void multiply(Factor left, Factor right, const std::optional<Tensor>& bias, Factor out,
              const Epilogue& then);
void epilogue(const Epilogue& job);

}  // namespace backend
}  // namespace flash::binding
