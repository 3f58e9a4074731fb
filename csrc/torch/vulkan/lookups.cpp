#include "torch/vulkan/lookups.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include "torch/vulkan/elementwise.h"

namespace flash::device {
namespace {

using gpu::Operator;

// One step of elementwise.slang. Its strides count in `unit` elements.
Tensor run(Operator op, const Tensor& result, const Tensor& operand, const Tensor& self,
           const Lookup& lookup, const Tensor& earlier, Index unit = 1) {
  const Tensor& given = lookup.index;
  covered_if(self.itemsize() <= 8 && self.numel() > 0 &&
             (given.scalar_type() == at::kLong || given.scalar_type() == at::kInt));
  const Index size = self.dim() > 0 ? self.size(lookup.dim) : 1;
  vulkan::Elementwise job(op, Compute::kInt64, 1);
  job.lookup = {lookup.wraps ? -size : 0, size, lookup.ignored,
                self.dim() > 0 ? self.stride(lookup.dim) / unit : 0};
  job.segments[0].operands[3] = 0;

  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).resize_outputs(false);
  config.add_output(result);
  if (!result.defined())
    config.declare_static_dtype(op == Operator::Locate ? at::kLong : self.scalar_type());
  c10::SmallVector<int> places{0};
  for (int place = 1; const Tensor* each : {&operand, &given, &earlier}) {
    if (each->defined()) {
      config.add_const_input(*each);
      places.push_back(place);
    }
    ++place;
  }
  at::TensorIterator tensors = config.build();
  launch(tensors, job, places, /*as_bits=*/true);
  return tensors.output();
}

// The offsets to which all but the last lookup lead, or nothing if there is only one.
Tensor earlier_offsets(const Tensor& self, Lookups lookups, Index unit = 1) {
  Tensor offsets;
  for (const Lookup& lookup : lookups) check_same_device({self, lookup.index});
  for (const Lookup& lookup : lookups.slice(0, lookups.size() - 1))
    offsets = run(Operator::Locate, {}, {}, self, lookup, offsets, unit);
  return offsets;
}

}  // namespace

Tensor gather(const Tensor& self, Lookups lookups, at::IntArrayRef shape, at::IntArrayRef strides,
              const Tensor& out) {
  if (c10::multiply_integers(shape) == 0)
    return out.defined() ? out : at::empty(shape, self.options());
  covered_if(self.numel() > 0);
  return run(Operator::Gather, out, self.as_strided(shape, strides), self, lookups.back(),
             earlier_offsets(self, lookups));
}

void scatter(const Tensor& self, Lookups lookups, at::IntArrayRef shape, at::IntArrayRef strides,
             const Tensor& values) {
  if (c10::multiply_integers(shape) == 0) return;
  covered_if(self.numel() > 0);
  run(Operator::Scatter, self.as_strided(shape, strides), values, self, lookups.back(),
      earlier_offsets(self, lookups));
}

// Sorting brings the values for one place together, and keeps them in their order.
void accumulate(int how, const Tensor& self, Index leading, Lookups lookups, at::IntArrayRef shape,
                at::IntArrayRef strides, const Tensor& values) {
  if (values.numel() == 0) return;
  covered_if(self.numel() > 0);
  const Index cols = c10::multiply_integers(self.sizes().slice(leading));
  const Tensor dense = values.contiguous();
  const vulkan::Lines rows = lines_of(dense.view({-1, cols}), 0);
  const Tensor keys = at::empty(shape, self.options().dtype(at::kLong));
  run(Operator::Locate, keys, self.as_strided(shape, strides), self, lookups.back(),
      earlier_offsets(self, lookups, cols), cols);
  const auto [sorted, order] = keys.view(-1).sort(std::optional(true), 0);
  vulkan::accumulate(runtime_of(self), how, data_of(sorted), data_of(order), rows, data_of(self),
                     storage_type(self));
}

}  // namespace flash::device
