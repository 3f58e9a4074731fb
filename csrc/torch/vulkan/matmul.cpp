// mm, addmm, bmm and baddbmm, and the grouped products of a mixture of experts.
#include <ATen/native/Resize.h>
#include <ATen/ops/empty_strided.h>

#include "torch/vulkan/common.h"

namespace flash::device {
namespace {

Operand operand_of(const Tensor& tensor) {
  const Matrix first{data_of(tensor), DType(storage_type(tensor)), tensor.size(-2),
                     tensor.size(-1), tensor.stride(-2),           tensor.stride(-1)};
  return {first, tensor.sizes(), tensor.strides(), tensor.sizes().slice(0, tensor.dim() - 2)};
}

template <int kRank>
Tensor& add_product_out(const Tensor& addend, const Tensor& left, const Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  check_same_device({out, left, right, addend});
  TORCH_CHECK(left.dim() == kRank && right.dim() == kRank && left.size(-1) == right.size(-2) &&
                  (kRank == 2 || left.size(0) == right.size(0)),
              "matrices of shapes ", left.sizes(), " and ", right.sizes(), " cannot be multiplied");
  for (const Tensor& other : {left, right, addend}) {
    TORCH_CHECK(!other.defined() || other.scalar_type() == out.scalar_type(),
                "a matrix product needs one dtype, but got ", out.scalar_type(), " and ",
                other.scalar_type());
  }
  covered_if(is_supported_float(out));
  c10::SmallVector<Index> shape(left.sizes());
  shape.back() = right.size(-1);
  const Tensor spread = addend.defined() && !beta.equal(0) ? addend.expand(shape) : Tensor();
  at::native::resize_output(out, shape);
  vulkan::matmul(runtime_of(out),
                 {kRank == 3 ? left.size(0) : 1, operand_of(left), operand_of(right),
                  spread.defined() ? operand_of(spread) : Operand(), operand_of(out),
                  alpha.toDouble(), beta.toDouble()});
  return out;
}

template <int kRank>
Tensor& product_out(const Tensor& left, const Tensor& right, Tensor& out) {
  return add_product_out<kRank>({}, left, right, 0, 1, out);
}

// With a stack on the right, `ends` divide the rows of the left. With a matrix they divide the sum.
Tensor grouped_product(const Tensor& left, const Tensor& right, const Tensor& ends) {
  const bool of_terms = right.dim() == 2;
  const Index groups = ends.size(0), rows = left.size(0), cols = right.size(-1);
  // As in torch, whose backward needs it, the rows of the result lie 16 bytes apart or a multiple.
  const Index stride = round_up(cols, 16 / left.itemsize());
  const Tensor out =
      of_terms ? at::empty_strided({groups, rows, cols}, {rows * stride, stride, 1}, left.options())
               : at::empty_strided({rows, cols}, {stride, 1}, left.options());
  const auto each = [&](const Tensor& t) {
    return operand_of(t.expand({groups, t.size(-2), t.size(-1)}));
  };
  vulkan::BatchedMatmul job{groups, each(left), each(right), {}, each(out)};
  const Tensor dense_ends = ends.contiguous();
  job.ends = data_of(dense_ends);
  job.groups_terms = of_terms;
  vulkan::matmul(runtime_of(out), job);
  return out;
}

// Torch's own kernel takes the other forms, and reads the ends on the host.
void grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, 5);
  const Tensor left = arguments[0].toTensor(), right = arguments[1].toTensor();
  const Tensor ends = arguments[2].toOptional<Tensor>().value_or(Tensor());
  const bool is_covered =
      ends.defined() && ends.dim() == 1 && ends.scalar_type() == at::kInt &&
      arguments[3].isNone() && arguments[4].isNone() && left.dim() == 2 && left.numel() > 0 &&
      right.numel() > 0 &&
      (right.dim() == 2 || (right.dim() == 3 && right.size(0) == ends.size(0))) &&
      left.size(1) == right.size(-2) && left.scalar_type() == right.scalar_type() &&
      left.is_privateuseone() && is_supported_float(left) && ends.numel() > 0;
  if (!is_covered)
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  check_same_device({left, right, ends});
  torch::jit::drop(stack, 5);
  stack->emplace_back(grouped_product(left, right, ends));
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  library.impl("mm.out", or_fallback<&product_out<2>>());
  library.impl("bmm.out", or_fallback<&product_out<3>>());
  library.impl("addmm.out", or_fallback<&add_product_out<2>>());
  library.impl("baddbmm.out", or_fallback<&add_product_out<3>>());
  library.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<&grouped_mm>());
}

}  // namespace flash::device
