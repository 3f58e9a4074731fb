// mm, addmm, bmm and baddbmm.
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>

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

}  // namespace

TORCH_LIBRARY_IMPL(aten, Vulkan, library) {
  library.impl("mm.out", or_fallback<&product_out<2>>());
  library.impl("bmm.out", or_fallback<&product_out<3>>());
  library.impl("addmm.out", or_fallback<&add_product_out<2>>());
  library.impl("baddbmm.out", or_fallback<&add_product_out<3>>());
}

}  // namespace flash::device
