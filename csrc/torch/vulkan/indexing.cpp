// Embeddings, index_select and index_add.
#include "torch/vulkan/indexing.h"

#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

namespace flash::device {
namespace {

vulkan::Indexing describe(const Tensor& input, const Tensor& index, const Tensor& output,
                          Index cols, Index bound) {
  check_same_device({input, index});
  covered_if(is_supported(input) &&
             (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt));
  covered_if(std::max(index.numel(), cols) <= INT32_MAX);
  return {compute_for(input.scalar_type()),
          storage_type(input),
          storage_type(index),
          data_of(input),
          data_of(index),
          data_of(output),
          index.numel(),
          cols,
          bound,
          0,
          0,
          {}};
}

Tensor index_select(const Tensor& self, Index dim, const Tensor& index) {
  covered_if(self.dim() > 0 && index.dim() <= 1);
  const Tensor rows = self.movedim(dim, 0).contiguous();
  auto shape = rows.sizes().vec();
  shape[0] = index.numel();
  const Index cols = c10::multiply_integers(rows.sizes().slice(1));
  return gather(rows, index, cols, rows.size(0), 0, cols).view(shape).movedim(0, dim).contiguous();
}

// Row `index[i]` of the result is the sum of the rows i of `source`, in the compute type.
Tensor sum_by_index(const Tensor& source, const Tensor& indices, Index rows, Index cols,
                    Index ignored) {
  const Tensor terms = source.contiguous(), index = indices.contiguous();
  const Tensor sums =
      at::zeros({rows, cols}, terms.options().dtype(at::toOpMathType(terms.scalar_type())));
  vulkan::Indexing job = describe(terms, index, sums, cols, rows);
  if (ignored >= 0) job.ignored = ignored;
  vulkan::scatter_add(runtime_of(terms), job);
  return sums;
}

Tensor& index_add_(Tensor& self, Index dim, const Tensor& index, const Tensor& source,
                   const at::Scalar& alpha) {
  covered_if(self.is_floating_point() && source.scalar_type() == self.scalar_type() &&
             self.dim() > 0 && source.dim() == self.dim() && index.dim() == 1 && self.numel() > 0);
  const Tensor target = self.movedim(dim, 0), terms = source.movedim(dim, 0);
  covered_if(terms.size(0) == index.numel() && terms.sizes().slice(1) == target.sizes().slice(1));
  check_same_device({self, source});
  const Index rows = target.size(0);
  target.add_(sum_by_index(terms, index, rows, target.numel() / rows, -1).view(target.sizes()),
              alpha);
  return self;
}

Tensor index_add(const Tensor& self, Index dim, const Tensor& index, const Tensor& source,
                 const at::Scalar& alpha) {
  return self.clone(at::MemoryFormat::Contiguous).index_add_(dim, index, source, alpha);
}

Tensor embedding_backward(const Tensor& out_grad, const Tensor& indices, Index rows, Index padding,
                          bool by_frequency) {
  covered_if(!by_frequency && out_grad.is_floating_point() && out_grad.dim() > 0 &&
             out_grad.numel() == indices.numel() * out_grad.size(-1));
  return sum_by_index(out_grad, indices, rows, out_grad.size(-1), padding)
      .to(out_grad.scalar_type());
}

}  // namespace

Tensor gather(const Tensor& source, const Tensor& index, Index cols, Index bound, Index row_step,
              Index index_step, std::optional<Index> ignored) {
  const Tensor dense_index = index.contiguous(),
               out = at::empty({index.numel(), cols}, source.options());
  vulkan::Indexing job = describe(source, dense_index, out, cols, bound);
  job.row_step = row_step;
  job.index_step = index_step;
  job.ignored = ignored;
  vulkan::gather(runtime_of(source), job);
  return out;
}

TORCH_LIBRARY_IMPL(aten, Vulkan, library) {
  library.impl("index_select", or_fallback<&index_select>());
  library.impl("index_add", or_fallback<&index_add>());
  library.impl("index_add_", or_fallback<&index_add_>());
  library.impl("embedding_dense_backward", or_fallback<&embedding_backward>());
}

}  // namespace flash::device
