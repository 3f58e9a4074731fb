#include "torch/vulkan/mirror.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "torch/vulkan/memory.h"
#include "torch/vulkan/random.h"

namespace flash::device {
namespace {

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

// A tensor that lies in `storage` as `model` does in its own, without a conjugation or negation.
Tensor placed_like(const Tensor& model, const c10::Storage& storage) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys_of(storage),
                                                           model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  return tensor;
}

Tensor plain_view(const Tensor& tensor) { return placed_like(tensor, tensor.storage()); }

// The bits of a tensor's elements. A broadcast dimension counts once, so that they can be written.
Tensor elements_of(const Tensor& tensor) {
  Tensor bits = as_bits(plain_view(tensor));
  for (Index dim = 0; dim < bits.dim(); ++dim) {
    if (bits.stride(dim) == 0) bits = bits.slice(dim, 0, 1);
  }
  return bits;
}

}  // namespace

c10::IValue Mirror::to_host(const c10::IValue& value) {
  if (value.isDevice() && value.toDevice().is_privateuseone()) {
    device_ = value.toDevice();
    return c10::Device(at::kCPU);
  }
  if (value.isGenerator()) return on_host(value.toGenerator());
  return map_tensors(value, [&](const Tensor& tensor) { return twin_of(tensor); });
}

void Mirror::write_back() {
  // Autograd has already seen the call, and has counted the writes that it counts on the CPU.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (const Twin& twin : twins_) {
    const Tensor &host = twin.host, bits = elements_of(twin.first_host);
    if (!bits.equal(twin.first_bits)) elements_of(twin.first_original).copy_(bits);
    if (!plain_view(host).is_set_to(twin.first_host)) {
      twin.original.set_(counterpart(host.storage()), host.storage_offset(), host.sizes(),
                         host.strides());
      elements_of(twin.original).copy_(elements_of(host));
    }
    copy_flags(host, twin.original);
  }
}

c10::IValue Mirror::to_device(const c10::IValue& value) {
  return map_tensors(value, [&](const Tensor& tensor) { return result_for(tensor); });
}

Tensor Mirror::twin_of(const Tensor& original) {
  Tensor& host = tensors_[original.unsafeGetTensorImpl()];
  if (!original.is_privateuseone()) return host = original;
  if (host.defined()) return host;
  device_ = original.device();
  host = closes_gaps_ && !original.is_non_overlapping_and_dense()
             ? at::empty(original.sizes(), original.options().device(at::kCPU))
             : placed_like(original, counterpart(original.storage()));
  copy_flags(original, host);
  tensors_[host.unsafeGetTensorImpl()] = original;
  const Tensor elements = elements_of(host), bits = elements_of(original).cpu().expand_as(elements);
  elements.copy_(bits);
  twins_.push_back({original, host, plain_view(original), plain_view(host), bits});
  return host;
}

Tensor Mirror::result_for(const Tensor& host) {
  if (const auto known = tensors_.find(host.unsafeGetTensorImpl()); known != tensors_.end())
    return known->second;
  TORCH_CHECK_NOT_IMPLEMENTED(
      host.layout() == at::kStrided && !host.is_quantized() && !host.is_nested(),
      "Vulkan has no sparse, quantized or nested tensors");
  const bool is_new = !storages_.contains(host.storage().unsafeGetStorageImpl());
  const c10::Storage storage = counterpart(host.storage());
  if (is_new) bytes_of(storage).copy_(bytes_of(host.storage()));
  const Tensor result = placed_like(host, storage);
  copy_flags(host, result);
  return result;
}

// The storage that stands for this one on the other side. It starts uninitialised.
c10::Storage Mirror::counterpart(const c10::Storage& storage) {
  c10::Storage& other = storages_[storage.unsafeGetStorageImpl()];
  if (other) return other;
  const c10::DeviceGuard guard(device_);
  other = c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                       storage.device_type() == at::kCPU ? allocator() : c10::GetCPUAllocator(),
                       /*resizable=*/true);
  storages_[other.unsafeGetStorageImpl()] = storage;
  return other;
}

}  // namespace flash::device
