#include "vulkan/device.h"

#include <pthread.h>

#include <atomic>

#include "vulkan/launch/launch.h"

namespace flash::vulkan {
namespace {

constexpr int kMostDevices = 64;
std::atomic<Device*> open_devices[kMostDevices];
// A driver's threads do not survive a fork.
std::atomic<bool> forked{false};

std::string mebibytes(std::uint64_t bytes) {
  return std::to_string((bytes + (1 << 19)) >> 20) + " MiB";
}

}  // namespace

Device::Device(Adapter& adapter)
    : adapter_(adapter),
      handle_(adapter.open()),
      allocator_(adapter, handle_),
      pipelines_(adapter, handle_),
      queue_(adapter, handle_, pipelines_) {}

Device& Device::get(int index) {
  if (forked) {
    fail(
        "Vulkan cannot be used in a process that was forked after it started. Use the 'spawn' "
        "start method, or keep workers on the CPU");
  }
  auto& [usable, problems] = adapters();
  if (usable.empty()) fail("there is no Vulkan device: " + problems);
  if (index < 0 || index >= std::min<int>(usable.size(), kMostDevices)) {
    fail("there is no device vulkan:" + std::to_string(index) + ", only " +
         std::to_string(usable.size()) + " in all");
  }
  if (Device* device = open_devices[index]) return *device;
  static std::mutex opening;
  const std::lock_guard lock(opening);
  if (!open_devices[index]) {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    Device* device = new Device(usable[index]);
    device->set_limits(checked_limits(*device));
    open_devices[index] = device;
  }
  return *open_devices[index];
}

void Device::finish_all() {
  for (Device* device : open_devices) {
    if (!device || forked) continue;
    const std::lock_guard lock(device->mutex_);
    device->pipelines_.save_cache();
    device->queue_.synchronize();
  }
}

char* Device::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  VkDeviceAddress address = allocator_.allocate(bytes);
  if (!address) {
    queue_.synchronize();
    allocator_.release_unused();
    address = allocator_.allocate(bytes);
  }
  if (!address) {
    const MemoryStatistics& memory = allocator_.statistics;
    fail("Vulkan is out of memory: " + mebibytes(bytes) + " more were asked of " +
             adapter_.properties.deviceName + ", with " + mebibytes(memory.allocated) + " of " +
             mebibytes(memory.limit) + " in use, " + mebibytes(spare_memory(adapter_)) +
             " left in the driver's budget, and at most " + mebibytes(adapter_.largest_allocation) +
             " in one tensor",
         Failure::kOutOfMemory);
  }
  return reinterpret_cast<char*>(address ^ kNotOnHost);
}

void Device::free(void* data) {
  if (!data || forked) return;
  const std::lock_guard lock(mutex_);
  allocator_.free(address_of(data));
}

void Device::empty_cache() {
  const std::lock_guard lock(mutex_);
  queue_.synchronize();
  allocator_.release_unused();
}

void Device::upload(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const std::lock_guard lock(mutex_);
  queue_.upload(allocator_.block_at(address_of(to)), address_of(to), static_cast<const char*>(from),
                bytes);
}

void Device::download(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const std::lock_guard lock(mutex_);
  queue_.download(allocator_.block_at(address_of(from)), static_cast<char*>(to), address_of(from),
                  bytes);
}

Pipelines::Choice Device::choose(const Shader& demand,
                                 const std::function<std::vector<Shader>()>& candidates) {
  const std::lock_guard lock(mutex_);
  return pipelines_.choose(demand, candidates);
}

std::vector<Device::Compiled> Device::compiled() {
  const std::lock_guard lock(mutex_);
  std::vector<Compiled> list;
  for (const auto& [shader, pipeline] : pipelines_.all())
    list.push_back({shader, pipeline, launches_[pipeline.handle]});
  std::ranges::sort(list, {}, [](const Compiled& each) { return each.pipeline.serial; });
  return list;
}

void Device::set_limits(const Limits& limits) {
  const std::lock_guard lock(mutex_);
  adapter_.limits = limits;
  pipelines_.forget_choices();
}

VkDeviceAddress Launch::use(const void* data, bool writes) {
  if (!data) return 0;
  uses_.push_back({address_of(data), 0, writes});
  return address_of(data);
}

void Launch::submit(const Shader& shader, std::span<const std::byte> arguments, Index groups,
                    double work) {
  if (groups == 0) return;
  const std::lock_guard lock(device_.mutex_);
  for (Access& access : uses_) {
    const Allocator::Block& block = device_.allocator_.block_at(access.begin);
    access = {block.address, block.address + block.size, access.writes};
  }
  const VkPipeline pipeline = device_.pipelines_.get(shader).handle;
  device_.queue_.dispatch(pipeline, arguments, uses_, groups, work * shader.cost());
  ++device_.launches_[pipeline];
}

}  // namespace flash::vulkan
