#pragma once

#include "torch/vulkan/common.h"

namespace at {
struct TensorIteratorBase;
}

namespace flash::device {

// How an operator's types follow from its operands'.
enum class Rule {
  kArithmetic,  // their common type
  kFloating,    // that, or the default floating-point type for integers
  kPredicate,   // bool, and numbers are rounded to the common type first
  kAssigning,   // the result's own, to which numbers are rounded
};

// Runs an operator on operands that broadcast and that may be CPU scalars. Allocates `out` if it is
// undefined. Throws NotCovered for a type that the device lacks.
Tensor apply(gpu::Operator op, Rule rule, const Tensor& out, c10::ArrayRef<Tensor> operands,
             const DropoutBits& random = {});

// Runs `job`, which holds the immediates. `places` are the positions of the iterator's tensors
// among its operands. With `as_bits` they are moved as integers of their size.
void launch(at::TensorIteratorBase& tensors, vulkan::Elementwise& job, c10::ArrayRef<int> places,
            bool as_bits = false);

// A number as an operand, which promotes as Python's numbers do.
Tensor wrapped(const at::Scalar& value);
gpu::Number immediate(Compute compute, const at::Scalar& value);

}  // namespace flash::device
