// Running sums and products, sorting, and searching in what is sorted.
#include <ATen/WrapDimUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/result_type.h>

#include "torch/vulkan/common.h"

namespace flash::device {
namespace {

using Pair = std::tuple<Tensor&, Tensor&>;

// `out` with the result's shape, if the shader can write straight to it, or else a new tensor.
Tensor dense_result(const Tensor& out, at::IntArrayRef shape, const Tensor& input) {
  const bool is_direct = out.sizes() == shape && out.is_contiguous() && !out.is_alias_of(input);
  return is_direct ? out : at::empty(shape, out.options());
}

template <int kHow>
Tensor& scan_out(const Tensor& self, Index dim, std::optional<at::ScalarType> dtype, Tensor& out) {
  check_same_device({self, out});
  covered_if(is_supported(out) && out.scalar_type() != at::kBool &&
             dtype.value_or(out.scalar_type()) == out.scalar_type());
  const bool as_is = !self.is_floating_point() && !self.is_complex() && !out.is_floating_point();
  const Tensor input = (as_is ? self : self.to(out.scalar_type())).contiguous();
  const vulkan::Lines lines = lines_of(input, dim);
  const Tensor result = dense_result(out, self.sizes(), input);
  vulkan::scan(runtime_of(out), kHow, lines, data_of(result), storage_type(out));
  return deliver(result, out);
}

Pair first_of_sorted(const Tensor& self, std::optional<Index> keep, Index dim, bool descending,
                     Tensor& values, Tensor& positions) {
  check_same_device({self, values, positions});
  covered_if(values.scalar_type() == self.scalar_type() && positions.scalar_type() == at::kLong);
  const bool is_last = at::maybe_wrap_dim(dim, self.dim()) >= self.dim() - 1;
  const auto turned = [&](const Tensor& t) { return is_last ? t : t.transpose(dim, -1); };
  const Tensor rows = turned(self).contiguous();
  const vulkan::Lines lines = lines_of(rows, -1);
  const Index kept = keep.value_or(lines.length);
  covered_if(kept >= 0 && kept <= lines.length && (self.dim() > 0 || kept == 1));
  c10::SmallVector<Index> shape(rows.sizes());
  if (self.dim() > 0) shape.back() = kept;
  const auto result = [&](const Tensor& out) {
    return is_last ? dense_result(out, shape, rows) : at::empty(shape, out.options());
  };
  const Tensor sorted = result(values), order = result(positions);
  vulkan::sort(runtime_of(self), lines, descending, kept, data_of(sorted), data_of(order));
  return {deliver(turned(sorted), values), deliver(turned(order), positions)};
}

Pair sort_out(const Tensor& self, std::optional<bool>, Index dim, bool descending, Tensor& values,
              Tensor& positions) {
  return first_of_sorted(self, {}, dim, descending, values, positions);
}

Pair topk_out(const Tensor& self, Index k, Index dim, bool largest, bool, Tensor& values,
              Tensor& positions) {
  return first_of_sorted(self, k, dim, largest, values, positions);
}

Tensor search(const Tensor& sorted, const Tensor& self, bool as_int32, bool right,
              std::optional<std::string_view> side, const std::optional<Tensor>& order) {
  check_same_device({sorted, self});
  covered_if(!side || side == "right" || (side == "left" && !right));
  covered_if(sorted.dim() == 1 ||
             (sorted.dim() > 1 && sorted.dim() == self.dim() &&
              sorted.sizes().slice(0, self.dim() - 1) == self.sizes().slice(0, self.dim() - 1)));
  const bool reorders = order && order->defined();
  covered_if(!reorders || order->sizes() == sorted.sizes());
  const at::ScalarType type = at::result_type(sorted, self);
  const Tensor rows = (reorders ? sorted.gather(-1, *order) : sorted).to(type).contiguous();
  const Tensor inputs = self.to(type).contiguous();
  const Tensor out = at::empty(self.sizes(), self.options().dtype(at::kLong));
  vulkan::search(runtime_of(self), lines_of(rows, -1),
                 lines_of(sorted.dim() == 1 ? inputs.view(-1) : inputs, -1),
                 right || side == "right", data_of(out));
  return as_int32 ? out.to(at::kInt) : out;
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  library.impl("cumsum.out", or_fallback<&scan_out<gpu::kSum>>());
  library.impl("cumprod.out", or_fallback<&scan_out<gpu::kProductOfAll>>());
  library.impl("sort.values_stable", or_fallback<&sort_out>());
  library.impl("topk.values", or_fallback<&topk_out>());
  library.impl("searchsorted.Tensor", or_fallback<&search>());
}

}  // namespace flash::device
