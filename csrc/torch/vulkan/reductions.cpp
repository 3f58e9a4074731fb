// Sums, means, products, norms and extremes.
#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>

#include "torch/vulkan/common.h"

namespace flash::device {
namespace {

enum class Finish { kNothing, kMean, kRoot };

// `positions`, if it is defined, gets where each extreme was first met.
Tensor& reduce(int how, Finish finish, const Tensor& self, at::OptionalIntArrayRef dims, bool keep,
               Tensor& out, Tensor positions = {}) {
  check_same_device({self, out, positions});
  covered_if(!positions.defined() || positions.scalar_type() == at::kLong);
  covered_if(
      is_supported(self) && is_supported(out) &&
      (out.is_floating_point() || (!self.is_floating_point() && finish == Finish::kNothing)));
  covered_if(out.scalar_type() != at::kBool || self.scalar_type() == at::kBool);
  const auto reduced =
      at::dim_list_to_bitset(dims && dims->empty() ? std::nullopt : dims, self.dim());
  // Kept dimensions after the last reduced one are inner; the others move in front.
  c10::SmallVector<Index> shape, kept, middle, trailing;
  Index outer = 1, length = 1, inner = 1;
  for (Index dim = 0; dim < self.dim(); ++dim) {
    const bool is_trailing = (reduced >> dim).none();
    (reduced[dim] ? middle : is_trailing ? trailing : kept).push_back(dim);
    (reduced[dim] ? length : is_trailing ? inner : outer) *= self.size(dim);
    if (keep || !reduced[dim]) shape.push_back(reduced[dim] ? 1 : self.size(dim));
  }
  // The shader numbers its partial results, each of 512 terms or more, in 32 bits.
  covered_if(std::max(outer * inner * ceil_div(length + 1, 512), length) <= INT32_MAX &&
             (length > 0 || how <= gpu::kSumOfMagnitudes || how == gpu::kProductOfAll));
  kept.append(middle);
  kept.append(trailing);
  at::native::resize_output(out, shape);
  if (positions.defined()) at::native::resize_output(positions, shape);
  if (out.numel() == 0) return out;

  const Tensor input = (std::ranges::is_sorted(kept) ? self : self.permute(kept)).contiguous();
  const auto dense = [&](const Tensor& t) {
    return !t.defined() || t.is_contiguous() ? t : at::empty(shape, t.options());
  };
  const Tensor result = dense(out), found = dense(positions);
  const Compute compute =
      compute_for(self.scalar_type() == at::kDouble ? at::kDouble : out.scalar_type());
  vulkan::reduce(runtime_of(self), {how,
                                    compute,
                                    storage_type(self),
                                    storage_type(out),
                                    outer,
                                    inner,
                                    finish == Finish::kRoot,
                                    finish == Finish::kMean ? double(length) : 1,
                                    {{data_of(input), data_of(result), length}},
                                    data_of(found)});
  if (positions.defined()) positions.copy_(found);
  return out.copy_(result);
}

template <Finish kFinish>
Tensor& sum_out(const Tensor& self, at::OptionalIntArrayRef dims, bool keep,
                std::optional<at::ScalarType>, Tensor& out) {
  return reduce(gpu::kSum, kFinish, self, dims, keep, out);
}

template <int kHow>
Tensor& extreme_out(const Tensor& self, at::IntArrayRef dims, bool keep, Tensor& out) {
  return reduce(kHow, Finish::kNothing, self, dims, keep, out);
}

template <int kHow>
Tensor extreme(const Tensor& self) {
  Tensor out = at::empty({}, self.options());
  return extreme_out<kHow>(self, {}, false, out);
}

template <int kHow>
std::tuple<Tensor&, Tensor&> extreme_with_position(const Tensor& self, Index dim, bool keep,
                                                   Tensor& values, Tensor& positions) {
  covered_if(values.scalar_type() == self.scalar_type());
  return {reduce(kHow, Finish::kNothing, self, dim, keep, values, positions), positions};
}

template <int kHow>
Tensor& position_out(const Tensor& self, std::optional<Index> dim, bool keep, Tensor& out) {
  covered_if(self.scalar_type() != at::kBool);
  Tensor values = at::empty({0}, self.options());
  reduce(kHow, Finish::kNothing, self, dim ? at::IntArrayRef(*dim) : at::IntArrayRef(), keep,
         values, out);
  return out;
}

Tensor& prod_out(const Tensor& self, Index dim, bool keep, std::optional<at::ScalarType>,
                 Tensor& out) {
  return reduce(gpu::kProductOfAll, Finish::kNothing, self, dim, keep, out);
}

// `any` and `all`, which are the sum and the product of booleans.
template <int kHow>
Tensor& truth_over(const Tensor& self, at::OptionalIntArrayRef dims, bool keep, Tensor& out) {
  covered_if(out.scalar_type() == at::kBool || out.scalar_type() == at::kByte);
  const Tensor truths = self.to(at::kBool);
  if (dims && dims->empty()) return deliver(truths, out);
  if (out.scalar_type() == at::kBool)
    return reduce(kHow, Finish::kNothing, truths, dims, keep, out);
  Tensor result = at::empty({0}, truths.options());
  return deliver(reduce(kHow, Finish::kNothing, truths, dims, keep, result), out);
}

template <int kHow>
Tensor& truth_along(const Tensor& self, Index dim, bool keep, Tensor& out) {
  return truth_over<kHow>(self, dim, keep, out);
}

template <int kHow>
Tensor& truth_out(const Tensor& self, Tensor& out) {
  return truth_over<kHow>(self, std::nullopt, false, out);
}

Tensor& norm_out(const Tensor& self, const at::Scalar& order, at::OptionalIntArrayRef dims,
                 bool keep, std::optional<at::ScalarType>, Tensor& out) {
  if (order.equal(2)) return reduce(gpu::kSumOfSquares, Finish::kRoot, self, dims, keep, out);
  if (order.equal(1) || order.equal(double(INFINITY))) {
    return reduce(order.equal(1) ? gpu::kSumOfMagnitudes : gpu::kMaxMagnitude, Finish::kNothing,
                  self, dims, keep, out);
  }
  covered_if(is_supported_float(self) && out.is_floating_point() && self.numel() > 0 &&
             !order.isComplex());
  const Tensor sizes = self.abs().to(at::toOpMathType(out.scalar_type()));
  const double power = order.toDouble();
  if (power == -INFINITY) return deliver(sizes.amin(dims.value_or(at::IntArrayRef()), keep), out);
  return deliver(
      power == 0 ? sizes.ne(0).sum(dims, keep) : sizes.pow(power).sum(dims, keep).pow(1 / power),
      out);
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  library.impl("sum.IntList_out", or_fallback<&sum_out<Finish::kNothing>>());
  library.impl("mean.out", or_fallback<&sum_out<Finish::kMean>>());
  library.impl("amax.out", or_fallback<&extreme_out<gpu::kMax>>());
  library.impl("amin.out", or_fallback<&extreme_out<gpu::kMin>>());
  library.impl("max", or_fallback<&extreme<gpu::kMax>>());
  library.impl("min", or_fallback<&extreme<gpu::kMin>>());
  library.impl("max.dim_max", or_fallback<&extreme_with_position<gpu::kMax>>());
  library.impl("min.dim_min", or_fallback<&extreme_with_position<gpu::kMin>>());
  library.impl("argmax.out", or_fallback<&position_out<gpu::kMax>>());
  library.impl("argmin.out", or_fallback<&position_out<gpu::kMin>>());
  library.impl("prod.int_out", or_fallback<&prod_out>());
  library.impl("any.all_out", or_fallback<&truth_out<gpu::kSum>>());
  library.impl("all.all_out", or_fallback<&truth_out<gpu::kProductOfAll>>());
  library.impl("any.out", or_fallback<&truth_along<gpu::kSum>>());
  library.impl("all.out", or_fallback<&truth_along<gpu::kProductOfAll>>());
  library.impl("any.dims_out", or_fallback<&truth_over<gpu::kSum>>());
  library.impl("all.dims_out", or_fallback<&truth_over<gpu::kProductOfAll>>());
  library.impl("linalg_vector_norm.out", or_fallback<&norm_out>());
}

}  // namespace flash::device
