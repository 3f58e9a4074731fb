// Makes torch's built-in Vulkan device type real: its guard, its allocator and its errors.
#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "torch/vulkan/common.h"

namespace flash::device {
namespace {

constexpr auto kVulkan = c10::DeviceType::Vulkan;

// A device has one queue, so there is only the default stream.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kVulkan; }
  c10::Device getDevice() const override { return {kVulkan, current_device()}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return vulkan::adapters().usable.size();
  }
};

struct Allocator final : c10::Allocator {
  struct Allocation {
    vulkan::Device& device;
    void* data;
  };

  c10::DataPtr allocate(std::size_t bytes) override {
    vulkan::Device& device = vulkan::Device::get(current_device());
    void* data = device.allocate(bytes);
    const auto release = [](void* context) {
      const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
      allocation->device.free(allocation->data);
    };
    return {data, new Allocation{device, data}, release, {kVulkan, current_device()}};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    vulkan::Device& device = vulkan::Device::get(current_device());
    std::vector<char> staged(bytes);
    device.download(staged.data(), from, bytes);
    device.upload(to, staged.data(), bytes);
  }
};

void raise(vulkan::Failure kind, const std::string& message) {
  TORCH_CHECK_WITH(OutOfMemoryError, kind != vulkan::Failure::kOutOfMemory, message);
  TORCH_CHECK_INDEX(kind != vulkan::Failure::kIndex, message);
  TORCH_CHECK(false, message);
}

[[maybe_unused]] const bool registered = [] {
  vulkan::raise = raise;
  c10::impl::DeviceGuardImplRegistrar(kVulkan, new Guard);
  c10::SetAllocator(kVulkan, allocator());
  return true;
}();

}  // namespace

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

c10::Allocator* allocator() {
  static Allocator* const instance = new Allocator;
  return instance;
}

std::optional<int> storage_type(at::ScalarType type, const vulkan::Limits& limits) {
  constexpr std::pair<at::ScalarType, int> kTypes[] = {
      {at::kFloat, gpu::kFloat32}, {at::kHalf, gpu::kFloat16}, {at::kBFloat16, gpu::kBFloat16},
      {at::kLong, gpu::kInt64},    {at::kBool, gpu::kBool},    {at::kInt, gpu::kInt32},
      {at::kShort, gpu::kInt16},   {at::kChar, gpu::kInt8},    {at::kByte, gpu::kUInt8}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return type == at::kDouble && limits.float64 ? std::optional(gpu::kFloat64) : std::nullopt;
}

void check_same_device(std::initializer_list<std::reference_wrapper<const Tensor>> tensors) {
  const Tensor& first = *tensors.begin();
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || tensor.device() == first.device(),
                "Expected all tensors to be on the same device, but found ", first.device(),
                " and ", tensor.device());
  }
}

}  // namespace flash::device
