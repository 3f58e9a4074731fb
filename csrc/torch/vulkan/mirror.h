// The arguments of one call, rebuilt in host memory so that a CPU kernel can run on them.
#pragma once

#include <unordered_map>

#include "torch/vulkan/common.h"

namespace flash::device {

// Each Vulkan tensor gets a twin on the host with the same sizes, strides and offset, and twins
// share a storage where their originals do. So the kernel sees what it would see in a CPU program.
// Only a tensor's own elements travel; the rest of a twin's storage is never touched.
class Mirror {
 public:
  // With `closes_gaps`, the twin of a tensor that is not dense is contiguous and shares nothing.
  explicit Mirror(bool closes_gaps) : closes_gaps_(closes_gaps) {}

  // `value` with twins for its Vulkan tensors, in lists too, and with the CPU's device and
  // generators for Vulkan's.
  c10::IValue to_host(const c10::IValue& value);

  // Does to the originals whatever has been done to their twins. Writes are found by comparison,
  // because schemas do not declare them all: batch norm's and the collectives' do not.
  void write_back();

  // A result with the originals for its twins, and with its new tensors uploaded.
  c10::IValue to_device(const c10::IValue& value);

 private:
  struct Twin {
    Tensor original, host;
    Tensor first_original, first_host;  // views of the two as they lay before the call
    Tensor first_bits;                  // a copy of what they held
  };

  Tensor twin_of(const Tensor& original);
  Tensor result_for(const Tensor& host);
  c10::Storage counterpart(const c10::Storage& storage);

  bool closes_gaps_;
  c10::Device device_{kVulkan};
  std::vector<Twin> twins_;
  // Both lead from the host to the device, and from the device to the host.
  std::unordered_map<const c10::TensorImpl*, Tensor> tensors_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
};

}  // namespace flash::device
