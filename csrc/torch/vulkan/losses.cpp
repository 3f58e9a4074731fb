// The negative log-likelihood behind cross-entropy, and the mean squared error.
#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "torch/vulkan/elementwise.h"
#include "torch/vulkan/lookups.h"

namespace flash::device {
namespace {

using gpu::Operator;

// Each target's weight as a column, in the compute type. It is 0 for one that is ignored.
Tensor target_weights(const Tensor& self, const Tensor& target, const std::optional<Tensor>& weight,
                      Index ignored) {
  covered_if(is_supported_float(self) && self.dim() == 2 && target.dim() == 1 &&
             target.size(0) == self.size(0));
  const auto wide = self.options().dtype(at::toOpMathType(self.scalar_type()));
  const bool weighted = weight && weight->defined();
  covered_if(!weighted || (weight->dim() == 1 && weight->size(0) == self.size(1) &&
                           weight->scalar_type() == self.scalar_type()));
  if (weighted) check_same_device({self, *weight});
  const Tensor table = weighted ? weight->to(wide) : at::ones({1}, wide).expand({self.size(1)});
  return gather(table, {{0, target.unsqueeze(1), false, ignored}}, {target.size(0), 1}, {0, 0});
}

std::tuple<Tensor, Tensor> nll_loss(const Tensor& self, const Tensor& target,
                                    const std::optional<Tensor>& weight, Index reduction,
                                    Index ignored) {
  const Tensor weights = target_weights(self, target, weight, ignored);
  const Tensor picked = gather(self, {{1, target.unsqueeze(1), false, ignored}},
                               {target.size(0), 1}, {self.stride(0), 0});
  const Tensor losses = picked.mul(weights).neg().view({-1});
  if (reduction == at::Reduction::None) return {losses.to(self.scalar_type()), self.new_zeros({})};
  const Tensor total = weights.sum();
  const Tensor loss = reduction == at::Reduction::Sum ? losses.sum() : losses.sum().div(total);
  return {loss.to(self.scalar_type()), total.to(self.scalar_type())};
}

// The total weight is summed again, since in a half type the saved one is rounded or overflows.
Tensor nll_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                         const std::optional<Tensor>& weight, Index reduction, Index ignored,
                         const Tensor&) {
  const Tensor weights = target_weights(self, target, weight, ignored);
  covered_if(self.size(1) <= 1 << 24);  // classes are compared as floats
  Tensor factors = weights.mul(grad.reshape({-1, 1}));
  if (reduction == at::Reduction::Mean) factors = factors.div(weights.sum());
  const Tensor classes = at::arange(self.size(1), target.options().dtype(at::kLong));
  const Tensor out = at::empty(self.sizes(), self.options());
  return apply(Operator::NegativeOneHot, Rule::kArithmetic, out,
               {factors, target.unsqueeze(1), weights, classes});
}

Tensor mse_loss(const Tensor& self, const Tensor& target, Index reduction) {
  const Tensor squares = apply(Operator::SquaredDifference, Rule::kArithmetic, {}, {self, target});
  return reduction == at::Reduction::None  ? squares
         : reduction == at::Reduction::Sum ? squares.sum()
                                           : squares.mean();
}

Tensor mse_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                         Index reduction) {
  const double factor = 2.0 / (reduction == at::Reduction::Mean ? self.numel() : 1);
  return apply(Operator::ScaledDifference, Rule::kArithmetic, {},
               {grad, self, target, wrapped(factor)});
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  library.impl("nll_loss_forward", or_fallback<&nll_loss>());
  library.impl("nll_loss_backward", or_fallback<&nll_loss_backward>());
  library.impl("mse_loss", or_fallback<&mse_loss>());
  library.impl("mse_loss_backward", or_fallback<&mse_loss_backward>());
}

}  // namespace flash::device
