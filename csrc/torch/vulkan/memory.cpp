// Factories, views and copies.
#include "torch/vulkan/memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "torch/vulkan/elementwise.h"
#include "torch/vulkan/random.h"

namespace flash::device {
namespace {

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// Gives `self` a shape, and grows its storage if that needs it.
void reshape_storage(const Tensor& self, const c10::Storage& storage, Index offset,
                     at::IntArrayRef size, at::IntArrayRef stride) {
  const std::size_t needed =
      at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset);
  if (needed > storage.nbytes()) resize_storage(storage, needed);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
}

const Tensor& resize_(const Tensor& self, at::IntArrayRef size,
                      std::optional<at::MemoryFormat> format) {
  if (self.sizes() == size && !format) return self;
  const Tensor model = at::detail::empty_meta(size, self.scalar_type(), format);
  reshape_storage(self, self.storage(), self.storage_offset(), size, model.strides());
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, Index offset, at::IntArrayRef size,
                    at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "cannot set a tensor on ", self.device(),
              " to a storage on ", storage.device());
  const Tensor model = at::detail::empty_meta(size, self.scalar_type());
  reshape_storage(self, storage, offset, size, stride.empty() ? model.strides() : stride);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  return self;
}

// The same memory, read without a pending conjugation or negation.
Tensor without_flags(const Tensor& tensor) {
  const Tensor alias = tensor.alias();
  alias._set_conj(false);
  alias._set_neg(false);
  return alias;
}

// Conversions happen on the host, so that every type can be uploaded.
void upload(const Tensor& self, const Tensor& source, bool non_blocking) {
  const Tensor staged =
      self.is_non_overlapping_and_dense() ? self : at::empty(self.sizes(), self.options());
  copy_flags(self, staged);
  vulkan::Device& runtime = runtime_of(self);
  vulkan::Device* pinning = vulkan::Device::pinning(source.const_data_ptr());
  if (non_blocking && pinning == &runtime && lie_alike(staged, source)) {
    runtime.upload_pinned(data_of(staged), source.const_data_ptr(), source.nbytes());
  } else {
    if (pinning) pinning->settle_pinned(false);
    Tensor host = source;
    if (!lie_alike(staged, host)) {
      host = at::empty_like(staged, staged.options().device(at::kCPU));
      copy_flags(self, host);
      host.copy_(source);
    }
    runtime.upload(data_of(staged), host.const_data_ptr(), host.nbytes());
  }
  if (!staged.is_same(self)) without_flags(self).copy_(without_flags(staged));
}

// `self` may be on any other device.
void download(const Tensor& self, const Tensor& source, bool non_blocking) {
  const Tensor dense =
      source.is_non_overlapping_and_dense() ? source : without_flags(source).contiguous();
  const bool direct =
      self.is_cpu() && !source.is_conj() && !source.is_neg() && lie_alike(dense, self);
  vulkan::Device& runtime = runtime_of(dense);
  vulkan::Device* pinning = vulkan::Device::pinning(self.const_data_ptr());
  if (non_blocking && pinning == &runtime && direct)
    return runtime.download_pinned(self.mutable_data_ptr(), data_of(dense), dense.nbytes());
  if (pinning && pinning != &runtime) pinning->settle_pinned(true);
  const Tensor host =
      direct ? self : at::empty_like(without_flags(dense), dense.options().device(at::kCPU));
  runtime.download(host.mutable_data_ptr(), data_of(dense), dense.nbytes());
  if (direct) return;
  copy_flags(source, host);
  self.copy_(host);
}

Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking) {
  if (self.numel() == 0 || self.is_same(source) || self.is_meta()) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::assert_no_internal_overlap(self);
  const bool plain = !(self.is_conj() || self.is_neg() || source.is_conj() || source.is_neg());
  if (self.device() == source.device() && plain) {
    const Tensor spread = source.sizes() == self.sizes() ? source : source.expand(self.sizes());
    const bool converts = self.scalar_type() != source.scalar_type();
    if (is_supported(self) && is_supported(source)) {
      apply(converts ? gpu::Operator::Copy : gpu::Operator::Move, Rule::kAssigning, self, {spread});
      return self;
    }
    if (!converts) {
      as_bits(self).copy_(as_bits(spread));
      return self;
    }
  }
  if (source.is_cpu()) {
    upload(self, source, non_blocking);
    return self;
  }
  if (!source.is_privateuseone()) return copy_(self, source.cpu(), false);
  download(self, source, non_blocking);
  return self;
}

// Autograd's stand-in for a gradient that is known to be zero.
Tensor zeros(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
             std::optional<at::Layout> layout, std::optional<at::Device> device,
             std::optional<bool> pinned) {
  return empty(size, dtype, layout, device, pinned, {}).zero_();
}

at::Scalar item(const Tensor& self) { return self.cpu().item(); }

// Whole numbers are exact, so the device can count them. For others it would round differently.
void arange_out(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, 4);
  const Tensor out = arguments[3].toTensor();
  const auto is_small = [](const c10::IValue& x) {
    return x.isInt() && std::abs(x.toInt() / 2) < 1 << 29;
  };
  if (out.scalar_type() != at::kLong || out.numel() > 0 ||
      !std::ranges::all_of(arguments.slice(0, 3), is_small)) {
    return make_on_host(op, stack);
  }
  const Index start = arguments[0].toInt(), step = arguments[2].toInt();
  const Index span = arguments[1].toInt() - start;
  if (span == 0 || step == 0 || (span < 0) != (step < 0)) return make_on_host(op, stack);
  out.resize_({ceil_div(std::abs(span), std::abs(step))});
  if (out.numel() > INT32_MAX / 8) return make_on_host(op, stack);  // it would be split
  apply(gpu::Operator::Range, Rule::kAssigning, out, {wrapped(start), wrapped(step)});
  torch::jit::drop(stack, 4);
  stack->emplace_back(out);
}

// Slices of the result that are each one run share a dispatch.
Tensor& cat_out(const at::ITensorListRef& list, Index dim, Tensor& out) {
  std::vector<Tensor> parts;
  for (const Tensor& part : list) {
    check_same_device({out, part});
    TORCH_CHECK(part.dim() > 0, "zero-dimensional tensor cannot be concatenated");
    TORCH_CHECK_TYPE(at::canCast(part.scalar_type(), out.scalar_type()), "cat cannot cast ",
                     part.scalar_type(), " to ", out.scalar_type());
    if (part.dim() != 1 || part.numel() > 0) parts.push_back(part);  // torch skips these
  }
  if (parts.empty()) return const_cast<Tensor&>(out.resize_({0}));
  dim = at::maybe_wrap_dim(dim, parts[0].dim());
  auto shape = parts[0].sizes().vec();
  shape[dim] = 0;
  for (const Tensor& part : parts) shape[dim] += part.size(dim);
  const auto format = parts[0].suggest_memory_format();
  const bool alike = std::ranges::all_of(
      parts, [&](const Tensor& t) { return t.suggest_memory_format() == format; });
  if (at::native::resize_output(out, shape) && alike) out.resize_(shape, format);
  at::assert_no_internal_overlap(out);
  for (const Tensor& part : parts) at::assert_no_overlap(out, part);

  vulkan::Elementwise job(gpu::Operator::Move, compute_for(out.scalar_type()), 0);
  job.strides[0][0] = job.strides[1][0] = 1;
  Index first = 0;
  for (const Tensor& part : parts) {
    const Tensor target =
        out.narrow(dim, std::exchange(first, first + part.size(dim)), part.size(dim));
    TORCH_CHECK(target.sizes() == part.sizes(), "cat needs equal sizes outside dimension ", dim,
                ", but got ", parts[0].sizes(), " and ", part.sizes());
    if (!is_supported(out) || !part.is_contiguous() || !lie_alike(target, part) ||
        part.numel() > INT32_MAX) {
      target.copy_(part);
      continue;
    }
    job.types[0] = job.types[1] = storage_type(out);
    job.segments.push_back({{reinterpret_cast<std::uint64_t>(data_of(target)),
                             reinterpret_cast<std::uint64_t>(data_of(part))},
                            part.numel()});
  }
  vulkan::elementwise(runtime_of(out), job);
  return out;
}

// Module.to keeps a Parameter, and so its ties and its optimiser, only if this says that it can.
bool can_take_data(const Tensor& self, const Tensor& from) {
  const auto ours = [](const Tensor& t) {
    return (t.is_privateuseone() || t.is_cpu()) && t.layout() == at::kStrided && !t.is_quantized();
  };
  return (ours(self) && ours(from) && (self.is_privateuseone() || from.is_privateuseone())) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

void register_can_take_data(torch::Library& library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data);
}

}  // namespace

void resize_storage(const c10::Storage& storage, std::size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const Tensor resized = at::empty({Index(bytes)}, at::device(storage.device()).dtype(at::kByte));
  const Index kept = std::min(bytes, storage.nbytes());
  resized.narrow(0, 0, kept).copy_(bytes_of(storage).narrow(0, 0, kept));
  storage.set_data_ptr_noswap(std::move(resized.storage().mutable_data_ptr()));
  storage.set_nbytes(bytes);
}

Tensor bytes_of(const c10::Storage& storage) {
  Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys_of(storage),
                                                          caffe2::TypeMeta::Make<std::uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({Index(storage.nbytes())});
  return bytes;
}

Tensor as_bits(const Tensor& tensor) {
  constexpr at::ScalarType kBySize[] = {at::kByte, at::kShort, at::kInt, at::kLong};
  if (tensor.itemsize() == 16) return as_bits(at::native::view_as_real(tensor));
  return tensor.view(kBySize[std::countr_zero(tensor.itemsize())]);
}

FLASH_KERNELS(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_efficientzerotensor", zeros);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", [](Tensor& self, c10::Storage storage) -> Tensor& {
    return set_storage(self, storage, 0, {Index(storage.nbytes() / self.itemsize())}, {});
  });
  library.impl("set_.source_Tensor", [](Tensor& self, const Tensor& source) -> Tensor& {
    return set_storage(self, source.storage(), source.storage_offset(), source.sizes().vec(),
                       source.strides().vec());
  });
  library.impl("set_",
               [](Tensor& self) -> Tensor& { return self.set_(at::empty({0}, self.options())); });
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("copy_", copy_);
  library.impl("_local_scalar_dense", item);
  library.impl("cat.out", cat_out);
  library.impl("arange.start_out", torch::CppFunction::makeFromBoxedFunction<&arange_out>());
  library.impl("record_stream", [](Tensor&, c10::Stream) {});  // all streams share one queue
  register_can_take_data(library);
}
FLASH_KERNELS(aten, AutogradPrivateUse1, library) { register_can_take_data(library); }
FLASH_KERNELS(aten, AutogradCPU, library) { register_can_take_data(library); }

}  // namespace flash::device
