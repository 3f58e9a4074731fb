// The seam between our operators' bindings, which every device shares, and one device's kernels.
// Each extension links these bindings with one back end: torch/cpu or torch/vulkan.
#pragma once

#include "torch/call.h"
#include "torch/linear.h"

namespace flash::binding {

// A matrix that starts where a tensor does.
struct Factor {
  const Tensor& owner;
  Matrix matrix;
  // Optional, on Vulkan: which runs of the owner's rows are zero. See vulkan::find_idle_runs.
  const char* idle_runs = nullptr;
  bool is_transposed = false;

  Factor transposed() const { return {owner, matrix.transposed(), idle_runs, !is_transposed}; }
};

namespace backend {

// Whether a tensor is on the device of the current call, and that device's name.
bool owns(const TorchTensor& tensor);
std::string device_name();
AtenTensorHandle allocate(const Shape& shape, const Shape& strides, std::int32_t dtype);
void zero(const Tensor& dense);

// `weights` is the tensor behind `problem.weights`.
void attention_forward(const Problem& problem, const std::optional<Tensor>& weights);
// `bias_grads` are the tensors behind `gradients.biases`.
void attention_backward(const Call& call, const Gradients& gradients, const Biases& bias_grads);
// out = left * right + bias, and then the epilogue. `out` is not empty.
void multiply(Factor left, Factor right, const std::optional<Tensor>& bias, Factor out,
              const Epilogue& then);
void epilogue(const Epilogue& job);
LinearBackward::Results linear_backward(LinearBackward call);

}  // namespace backend
}  // namespace flash::binding
