// Sums, means, norms and extremes.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>

#include "torch/vulkan/common.h"

namespace flash::device {
namespace {

enum class Finish { kNothing, kMean, kRoot };

Tensor& reduce(int how, Finish finish, const Tensor& self, at::OptionalIntArrayRef dims, bool keep,
               Tensor& out) {
  check_same_device({self, out});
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
  covered_if(std::max({outer, length, inner}) <= INT32_MAX &&
             (length > 0 || how <= gpu::kSumOfMagnitudes));
  kept.append(middle);
  kept.append(trailing);
  at::native::resize_output(out, shape);
  if (out.numel() == 0) return out;

  const Tensor input = (std::ranges::is_sorted(kept) ? self : self.permute(kept)).contiguous();
  const Tensor result = out.is_contiguous() ? out : at::empty(shape, out.options());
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
                                    {{data_of(input), data_of(result), length}}});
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

// `any` and `all`, which are the extremes of booleans.
template <int kHow>
Tensor& truth_out(const Tensor& self, Tensor& out) {
  covered_if(self.scalar_type() == at::kBool);
  return extreme_out<kHow>(self, {}, false, out);
}

Tensor& norm_out(const Tensor& self, const at::Scalar& order, at::OptionalIntArrayRef dims,
                 bool keep, std::optional<at::ScalarType>, Tensor& out) {
  if (order.equal(2)) return reduce(gpu::kSumOfSquares, Finish::kRoot, self, dims, keep, out);
  covered_if(order.equal(1) || order.equal(double(INFINITY)));
  return reduce(order.equal(1) ? gpu::kSumOfMagnitudes : gpu::kMaxMagnitude, Finish::kNothing, self,
                dims, keep, out);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, Vulkan, library) {
  library.impl("sum.IntList_out", or_fallback<&sum_out<Finish::kNothing>>());
  library.impl("mean.out", or_fallback<&sum_out<Finish::kMean>>());
  library.impl("amax.out", or_fallback<&extreme_out<gpu::kMax>>());
  library.impl("amin.out", or_fallback<&extreme_out<gpu::kMin>>());
  library.impl("max", or_fallback<&extreme<gpu::kMax>>());
  library.impl("min", or_fallback<&extreme<gpu::kMin>>());
  library.impl("any.all_out", or_fallback<&truth_out<gpu::kMax>>());
  library.impl("all.all_out", or_fallback<&truth_out<gpu::kMin>>());
  library.impl("linalg_vector_norm.out", or_fallback<&norm_out>());
}

}  // namespace flash::device
