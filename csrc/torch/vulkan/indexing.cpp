// Torch's indexing operators, as lookups.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/native/IndexingUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "torch/vulkan/lookups.h"

namespace flash::device {
namespace {

using Sizes = at::DimVector;
using OptionalIndices = c10::List<std::optional<Tensor>>;

constexpr int kOverwrite = -1;  // in place of a way to combine

// An operator's walk through the tensor that it indexes. See lookups.h.
struct Walk {
  c10::SmallVector<Lookup, 2> lookups;
  Sizes shape, strides;
};

bool is_index(const Tensor& t) {
  return t.scalar_type() == at::kLong || t.scalar_type() == at::kInt;
}
Tensor at_least_1d(const Tensor& t) { return t.dim() == 0 ? t.unsqueeze(0) : t; }

void check_writable(const Tensor& out, std::initializer_list<Tensor> inputs) {
  at::assert_no_internal_overlap(out);
  for (const Tensor& input : inputs) {
    check_same_device({out, input});
    at::assert_no_overlap(out, input);
  }
}

// Calls `change` on a contiguous twin of `self`, if it is not contiguous itself.
template <class Change>
void densely(const Tensor& self, Change change) {
  const Tensor dense = self.contiguous();
  change(dense);
  self.copy_(dense);
}

// ---- self[indices]

// The indices broadcast together. Their shape takes the place of the dimensions that they index, or
// goes to the front if those are not neighbours.
class Subscript {
 public:
  Subscript(const Tensor& self, const OptionalIndices& given) {
    covered_if(self.is_privateuseone() && Index(given.size()) <= self.dim());
    at::native::checkIndexTensorTypes(given, /*allow_int=*/true);
    const std::vector<Tensor> indices =
        at::native::expandTensors(self, at::IOptTensorListRef(given));
    covered_if(std::ssize(indices) <= self.dim());
    for (Index dim = 0; dim < self.dim(); ++dim) {
      if (dim >= std::ssize(indices) || !indices[dim].defined()) {
        others_.push_back(dim);
        continue;
      }
      covered_if(at::are_expandable(shape_, indices[dim].sizes()));
      shape_ = at::infer_size_dimvector(shape_, indices[dim].sizes());
      lookups_.push_back(
          {dim, indices[dim].is_cpu() ? indices[dim].to(self.device()) : indices[dim], true});
    }
    covered_if(!lookups_.empty());
    const Index first = lookups_[0].dim;
    before_ = lookups_.back().dim - first + 1 == std::ssize(lookups_) ? first : 0;
  }

  Walk walk(const Tensor& self) const {
    Walk walk{lookups_, {}, {}};
    for (const Index dim : others_) {
      walk.shape.push_back(self.size(dim));
      walk.strides.push_back(self.stride(dim));
    }
    walk.shape.insert(walk.shape.begin() + before_, shape_.begin(), shape_.end());
    walk.strides.insert(walk.strides.begin() + before_, shape_.size(), 0);
    for (Lookup& lookup : walk.lookups) {
      for (Index i = before_; i < std::ssize(others_); ++i)
        lookup.index = lookup.index.unsqueeze(-1);
    }
    return walk;
  }

  // `values` have the walk's shape.
  void combine(int how, const Tensor& self, const Tensor& values) const {
    Sizes order, from(shape_.size()), to(shape_.size());
    auto lookups = lookups_;
    for (Lookup& lookup : lookups) order.push_back(std::exchange(lookup.dim, order.size()));
    order.append(others_);
    std::iota(from.begin(), from.end(), before_);
    std::iota(to.begin(), to.end(), 0);
    densely(self.permute(order), [&](const Tensor& target) {
      accumulate(how, target, lookups.size(), lookups, shape_, Sizes(shape_.size(), 0),
                 values.movedim(from, to));
    });
  }

  Subscript& refusing_negatives(Index ignored = gpu::kNoIndex) {
    lookups_[0].wraps = false;
    lookups_[0].ignored = ignored;
    return *this;
  }

 private:
  c10::SmallVector<Lookup, 2> lookups_;
  Sizes shape_, others_;
  Index before_ = 0;  // how many of the other dimensions stand before the indices' shape
};

void put(int how, const Tensor& self, const Subscript& subscript, const Tensor& values) {
  const Walk walk = subscript.walk(self);
  covered_if(values.scalar_type() == self.scalar_type() &&
             at::is_expandable_to(values.sizes(), walk.shape));
  if (how == kOverwrite) return scatter(self, walk.lookups, walk.shape, walk.strides, values);
  covered_if(is_supported(self));
  subscript.combine(how, self, values.expand(walk.shape));
}

Tensor index(const Tensor& self, const OptionalIndices& indices) {
  const Walk walk = Subscript(self, indices).walk(self);
  return gather(self, walk.lookups, walk.shape, walk.strides);
}

// The mask, in a shape that broadcasts to `self`, if the indices are just that.
Tensor only_mask(const Tensor& self, const OptionalIndices& indices) {
  Index dim = 0;
  while (dim < Index(indices.size()) && !(indices.get(dim) && indices.get(dim)->defined())) ++dim;
  if (dim + 1 != Index(indices.size())) return {};
  Tensor mask = *indices.get(dim);
  if (mask.scalar_type() != at::kBool || dim + mask.dim() > self.dim() ||
      mask.sizes() != self.sizes().slice(dim, mask.dim())) {
    return {};
  }
  while (dim + mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
  return mask.to(self.device());
}

Tensor& index_put_(Tensor& self, const OptionalIndices& indices, const Tensor& given, bool adds,
                   bool) {
  covered_if(self.is_privateuseone() && at::has_internal_overlap(self) != at::MemOverlap::Yes);
  if (!adds && given.dim() == 0 && given.scalar_type() == self.scalar_type()) {
    // This needs no count of the mask's elements, and so no wait.
    if (const Tensor mask = only_mask(self, indices); mask.defined())
      return self.masked_fill_(mask, given);
  }
  const Tensor values = given.is_cpu() && given.dim() == 0 ? given.to(self.device()) : given;
  check_writable(self, {values});
  for (const std::optional<Tensor>& index : indices.vec()) {
    if (index && index->defined()) at::assert_no_overlap(self, *index);
  }
  put(adds ? gpu::kSum : kOverwrite, self, Subscript(self, indices), values);
  return self;
}

// ---- One index for whole slices along a dimension

Subscript slices(const Tensor& self, Index dim, const Tensor& index) {
  check_same_device({self, index});
  covered_if(index.dim() <= 1 && is_index(index));
  OptionalIndices indices;
  indices.resize(at::maybe_wrap_dim(dim, self.dim()));
  indices.push_back(at_least_1d(index));
  return {self, indices};
}

Tensor index_select(const Tensor& self, Index dim, const Tensor& index) {
  covered_if(self.dim() > 0 || index.numel() == 1);
  const Tensor source = at_least_1d(self);
  const Walk walk = slices(source, dim, index).refusing_negatives().walk(source);
  const Tensor out = at::empty(walk.shape, self.options());
  gather(source, walk.lookups, walk.shape, walk.strides, out);
  return self.dim() > 0 ? out : out.squeeze(0);
}

Tensor& put_slices(int how, const Tensor& self, Index dim, const Tensor& index,
                   const Tensor& source, Tensor& out) {
  const Tensor whole = at_least_1d(self), values = at_least_1d(source);
  Subscript subscript = slices(whole, dim, index).refusing_negatives();
  covered_if(self.scalar_type() == out.scalar_type() &&
             self.scalar_type() == source.scalar_type() &&
             values.sizes() == at::IntArrayRef(subscript.walk(whole).shape));
  covered_if(is_supported(self) && (self.numel() > 0 || source.numel() == 0));
  check_writable(out, {index, source});
  put(how, at_least_1d(deliver(self, out)), subscript, values);
  return out;
}

Tensor& index_copy_out(const Tensor& self, Index dim, const Tensor& index, const Tensor& source,
                       Tensor& out) {
  return put_slices(kOverwrite, self, dim, index, source, out);
}

Tensor& index_add_out(const Tensor& self, Index dim, const Tensor& index, const Tensor& source,
                      const at::Scalar& alpha, Tensor& out) {
  return put_slices(gpu::kSum, self, dim, index, alpha.equal(1) ? source : source.mul(alpha), out);
}

Tensor& index_fill_(Tensor& self, Index dim, const Tensor& index, const Tensor& value) {
  covered_if(value.dim() == 0 && at::has_internal_overlap(self) != at::MemOverlap::Yes);
  check_writable(self, {index});
  const Tensor whole = at_least_1d(self);
  put(kOverwrite, whole, slices(whole, dim, index), at::empty({}, self.options()).fill_(value));
  return self;
}

Tensor& index_fill_with_number(Tensor& self, Index dim, const Tensor& index,
                               const at::Scalar& value) {
  return index_fill_(self, dim, index, at::full({}, value, self.options()));
}

Tensor embedding_backward(const Tensor& out_grad, const Tensor& indices, Index rows, Index padding,
                          bool by_frequency) {
  covered_if(!by_frequency && out_grad.is_floating_point() && out_grad.dim() > 0 &&
             out_grad.numel() == indices.numel() * out_grad.size(-1));
  const Tensor sums = at::zeros({rows, out_grad.size(-1)}, out_grad.options());
  put(gpu::kSum, sums,
      slices(sums, 0, indices.reshape(-1))
          .refusing_negatives(padding < 0 ? gpu::kNoIndex : padding),
      out_grad.reshape({indices.numel(), out_grad.size(-1)}));
  return sums;
}

// ---- An index for each element

Walk elements(const Tensor& given, Index dim, const Tensor& given_index) {
  const Tensor self = at_least_1d(given), index = at_least_1d(given_index);
  dim = at::maybe_wrap_dim(dim, self.dim());
  Walk walk{{{dim, index}}, Sizes(index.sizes()), Sizes(self.strides())};
  if (index.numel() == 0) return walk;
  covered_if(is_index(index) && index.dim() == self.dim() && self.numel() > 0);
  for (Index d = 0; d < self.dim(); ++d) covered_if(d == dim || index.size(d) <= self.size(d));
  walk.strides[dim] = 0;
  return walk;
}

Tensor& gather_out(const Tensor& self, Index dim, const Tensor& index, bool, Tensor& out) {
  const Walk walk = elements(self, dim, index);
  covered_if(self.scalar_type() == out.scalar_type() && self.itemsize() <= 8);
  check_writable(out, {self, index});
  at::native::resize_output(out, index.sizes());
  gather(at_least_1d(self), walk.lookups, walk.shape, walk.strides, at_least_1d(out));
  return out;
}

Tensor& put_elements(int how, const Tensor& self, Index dim, const Tensor& index,
                     const Tensor& source, Tensor& out) {
  Walk walk = elements(self, dim, index);
  covered_if(self.scalar_type() == out.scalar_type() &&
             self.scalar_type() == source.scalar_type() && is_supported(self));
  check_writable(out, {index, source});
  if (index.numel() == 0) return deliver(self, out);
  Tensor values = at_least_1d(source);
  covered_if(values.dim() == std::ssize(walk.shape));
  for (Index d = 0; d < values.dim(); ++d) covered_if(walk.shape[d] <= values.size(d));
  values = values.as_strided(walk.shape, values.strides());
  const Tensor target = at_least_1d(deliver(self, out));
  if (how == kOverwrite) {
    scatter(target, walk.lookups, walk.shape, elements(target, dim, index).strides, values);
    return out;
  }
  densely(target, [&](const Tensor& dense) {
    accumulate(how, dense, dense.dim(), walk.lookups, walk.shape,
               elements(dense, dim, index).strides, values);
  });
  return out;
}

int way_named(std::string_view name) {
  if (name == "add" || name == "sum") return gpu::kSum;
  if (name == "multiply" || name == "prod") return gpu::kProductOfAll;
  covered_if(name == "amax" || name == "amin");
  return name == "amax" ? gpu::kMax : gpu::kMin;
}

// Every overload of `scatter`, and `scatter_add`: (self, dim, index, source, [reduce,] out).
template <int kHow>
void scatter_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  const Tensor &self = arguments[0].toTensor(), &index = arguments[2].toTensor();
  Tensor out = arguments.back().toTensor();
  try {
    const Tensor source =
        arguments[3].isTensor()
            ? arguments[3].toTensor()
            : at::full({}, arguments[3].toScalar(), self.options()).expand(index.sizes());
    put_elements(arguments[4].isString() ? way_named(arguments[4].toStringView()) : kHow, self,
                 arguments[1].toInt(), index, source, out);
  } catch (const NotCovered&) {
    return fall_back(op, stack);
  }
  torch::jit::drop(stack, arguments.size());
  stack->emplace_back(std::move(out));
}

// `scatter_reduce` or `index_reduce`, which `kPut` tells apart.
template <auto kPut>
Tensor& reduce_into(const Tensor& self, Index dim, const Tensor& index, const Tensor& source,
                    std::string_view name, bool includes_self, Tensor& out) {
  const bool averages = name == "mean";
  const int how = averages ? gpu::kSum : way_named(name);
  covered_if(self.scalar_type() == out.scalar_type() &&
             (!averages || self.scalar_type() != at::kBool));
  const auto filled = [](const Tensor& like, const Tensor& value) { return value.expand_as(like); };
  Tensor result = self.clone();
  // The neutral value of an extreme would depend on the type, so one of the values stands in.
  const Tensor neutral = at::full({}, int(how == gpu::kProductOfAll), self.options());
  if (!includes_self) {
    const bool is_extreme = how == gpu::kMax || how == gpu::kMin;
    kPut(kOverwrite, result, dim, index, is_extreme ? source : filled(source, neutral), result);
  }
  kPut(how, result, dim, index, source, result);
  if (!averages) return deliver(result, out);
  const auto whole = self.options().dtype(at::kInt);
  Tensor counts = at::full(self.sizes(), int(includes_self), whole);
  kPut(gpu::kSum, counts, dim, index, filled(source, at::full({}, 1, whole)), counts);
  counts.clamp_min_(1);
  return deliver(self.is_floating_point() ? result.div(counts) : result.div(counts, "floor"), out);
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  using torch::CppFunction;
  library.impl("index.Tensor", or_fallback<&index>());
  library.impl("_index_put_impl_", or_fallback<&index_put_>());
  library.impl("index_select", or_fallback<&index_select>());
  library.impl("index_copy.out", or_fallback<&index_copy_out>());
  library.impl("index_add.out", or_fallback<&index_add_out>());
  library.impl("index_reduce.out", or_fallback<&reduce_into<put_slices>>());
  library.impl("index_fill_.int_Tensor", or_fallback<&index_fill_>());
  library.impl("index_fill_.int_Scalar", or_fallback<&index_fill_with_number>());
  library.impl("embedding_dense_backward", or_fallback<&embedding_backward>());
  library.impl("gather.out", or_fallback<&gather_out>());
  for (const char* name :
       {"scatter.src_out", "scatter.value_out", "scatter.reduce_out", "scatter.value_reduce_out"}) {
    library.impl(name, CppFunction::makeFromBoxedFunction<&scatter_kernel<kOverwrite>>());
  }
  library.impl("scatter_add.out", CppFunction::makeFromBoxedFunction<&scatter_kernel<gpu::kSum>>());
  library.impl("scatter_reduce.two_out", or_fallback<&reduce_into<put_elements>>());
}

}  // namespace flash::device
