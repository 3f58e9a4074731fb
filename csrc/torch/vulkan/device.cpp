// Vulkan as one of torch's accelerators: its allocators, its hooks and its errors.
#include "torch/vulkan/device.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "torch/vulkan/memory.h"
#include "torch/vulkan/random.h"

namespace flash::device {
namespace {

using vulkan::Device;

struct Allocation {
  Device& device;
  void* data;
};

template <void (Device::*kFree)(void*)>
c10::DataPtr owning(Device& device, void* data, c10::Device place) {
  const auto release = [](void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    (allocation->device.*kFree)(allocation->data);
  };
  return {data, new Allocation{device, data}, release, place};
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    Device& device = Device::get(current_device());
    return owning<&Device::free>(device, device.allocate(bytes), {kVulkan, current_device()});
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    Device& device = Device::get(current_device());
    std::vector<char> staged(bytes);
    device.download(staged.data(), from, bytes);
    device.upload(to, staged.data(), bytes);
  }

  bool initialized() override { return Device::is_any_open(); }
  void emptyCache(c10::MempoolId_t) override { Device::get(current_device()).empty_cache(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const vulkan::MemoryStatistics ours = memory_of(index);
    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr int kAll = int(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocated_bytes[kAll].current = ours.allocated;
    stats.allocated_bytes[kAll].peak = ours.peak_allocated;
    stats.active_bytes = stats.allocated_bytes;
    stats.reserved_bytes[kAll].current = ours.reserved;
    stats.reserved_bytes[kAll].peak = ours.peak_reserved;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {}  // there are none
  void resetPeakStats(c10::DeviceIndex index) override {
    Device::get(index).locked([](vulkan::Queue&, vulkan::Allocator& memory) {
      memory.statistics.peak_allocated = memory.statistics.allocated;
      memory.statistics.peak_reserved = memory.statistics.reserved;
    });
  }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const vulkan::MemoryStatistics ours = memory_of(index);
    const vulkan::Adapter& adapter = vulkan::adapters().usable[index];
    const std::size_t total = vulkan::device_memory(adapter);
    return {std::min(vulkan::spare_memory(adapter), total - ours.reserved), total};
  }

  static vulkan::MemoryStatistics memory_of(c10::DeviceIndex index) {
    return Device::get(index).locked(
        [](vulkan::Queue&, vulkan::Allocator& memory) { return memory.statistics; });
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    Device& device = Device::get(current_device());
    return owning<&Device::free_pinned>(device, device.allocate_pinned(bytes), at::kCPU);
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return Device::is_any_open(); }
  c10::DeviceIndex deviceCount() const override { return vulkan::adapters().usable.size(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_device(), index < 0 ? current_device() : index);
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }

  bool isPinnedPtr(const void* data) const override { return Device::pinning(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator* const instance = new PinnedAllocator;
    return instance;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// Torch has a type of its own named "vulkan". The name stands for it until we take the slot.
[[noreturn]] void refuse_builtin_type() {
  const auto& [usable, problems] = vulkan::adapters();
  TORCH_CHECK(!usable.empty(), "there is no Vulkan device: ", problems);
  TORCH_CHECK(false,
              "this torch.device(\"vulkan\") was made before `import flash_ext.vulkan`: "
              "make it after the import");
}

struct BuiltinGuard final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::Vulkan> {
  c10::Device getDevice() const override { refuse_builtin_type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }
};

void builtin_kernel(const c10::OperatorHandle&, torch::jit::Stack*) { refuse_builtin_type(); }

void raise(vulkan::Failure kind, const std::string& message) {
  TORCH_CHECK_WITH(OutOfMemoryError, kind != vulkan::Failure::kOutOfMemory, message);
  TORCH_CHECK_INDEX(kind != vulkan::Failure::kIndex, message);
  TORCH_CHECK(false, message);
}

[[maybe_unused]] const bool registered = [] {
  vulkan::raise = raise;
  c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::Vulkan, new BuiltinGuard);
  return true;
}();

std::vector<std::function<void()>>& registrations() {
  static std::vector<std::function<void()>> list;
  return list;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, Vulkan, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&builtin_kernel>());
}

bool add_kernels(const char* space, c10::DispatchKey key, void (*block)(torch::Library&)) {
  registrations().push_back(
      [=] { block(*new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__)); });
  return true;
}

void install() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;  // about the collectives' kernels, which replace torch's
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kVulkan, allocator());
  install_streams();
  for (const auto& registration : registrations()) registration();
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

c10::Allocator* allocator() {
  static DeviceAllocator* const instance = new DeviceAllocator;
  return instance;
}

}  // namespace flash::device
