#include "vulkan/device.h"

#include <atomic>

#include "core/system.h"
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
      allocator_(adapter, handle_, Placement::kDevice),
      pipelines_(adapter, handle_),
      queue_(adapter, handle_, pipelines_),
      pinned_(adapter, handle_, queue_) {}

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
    os::call_in_forked_children([] { forked = true; });
    Device* device = new Device(usable[index]);
    device->set_limits(checked_limits(*device));
    open_devices[index] = device;
  }
  return *open_devices[index];
}

Device* Device::pinning(const void* data) {
  for (Device* device : open_devices) {
    if (!device || forked) continue;
    const std::lock_guard lock(device->mutex_);
    if (device->pinned_.holds(data)) return device;
  }
  return nullptr;
}

bool Device::is_any_open() {
  return std::ranges::any_of(open_devices, [](Device* device) { return device != nullptr; });
}

bool Device::is_forked() { return forked; }

bool Device::is_open(int index) { return open_devices[index] != nullptr; }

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
    record_chains();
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

// A block that a chain uses is held back, or its next owner would seem to depend on that chain.
void Device::free(void* data) {
  if (!data || forked) return;
  const std::lock_guard lock(mutex_);
  const Allocator::Block& block = allocator_.block_at(address_of(data));
  if (is_in_a_chain(block.whole(true))) return held_.push_back(block.address);
  allocator_.free(block.address);
}

void Device::empty_cache() {
  locked([&](Queue& queue, Allocator& allocator) {
    queue.synchronize();
    allocator.release_unused();
    pinned_.release_unused();
  });
}

void Device::upload(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const std::lock_guard lock(mutex_);
  const VkDeviceAddress at = address_of(to);
  queue_.upload(block_for({at, at + bytes, true}), at, static_cast<const char*>(from), bytes);
}

void Device::download(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const VkDeviceAddress at = address_of(from);
  locked([&](Queue& queue, Allocator& allocator) {
    queue.download(allocator.block_at(at), static_cast<char*>(to), at, bytes);
  });
}

char* Device::allocate_pinned(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (char* data = pinned_.allocate(bytes)) return data;
  fail("Vulkan could not pin " + mebibytes(bytes) + " of the host's memory", Failure::kOutOfMemory);
}

void Device::free_pinned(void* data) {
  if (forked) return;
  const std::lock_guard lock(mutex_);
  pinned_.free(data);
}

void Device::upload_pinned(void* to, const void* from, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const VkDeviceAddress at = address_of(to);
  pinned_.upload(block_for({at, at + bytes, true}), at, from, bytes);
}

void Device::download_pinned(void* to, const void* from, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const VkDeviceAddress at = address_of(from);
  pinned_.download(block_for({at, at + bytes, false}), to, at, bytes);
}

void Device::settle_pinned(bool writing) {
  const std::lock_guard lock(mutex_);
  pinned_.settle(writing);
}

void Device::defer(std::string_view flavour, const gpu::Link& link,
                   std::span<const Footprint> uses) {
  const std::lock_guard lock(mutex_);
  queue_.check_alive(VK_SUCCESS, "recording work");
  Chain& chain = chains_.try_emplace(flavour, flavour).first->second;
  SmallVector<Footprint, gpu::kOperands> placed;
  SmallVector<Access, gpu::kOperands> accesses;
  for (Footprint use : uses) {
    const Allocator::Block& block = allocator_.block_at(use.access.begin);
    if (use.is_indirect) use.access = block.whole(use.access.writes);
    placed.push_back(use);
    accesses.push_back(use.access);
  }
  record_chains_before(accesses, &chain);
  if (!chain.can_take(placed)) record(chain);
  chain.add(link, placed);
}

void Device::record(const Shader& shader, std::span<const std::byte> arguments,
                    std::span<const Access> accesses, Index groups, double work) {
  const VkPipeline pipeline = pipelines_.get(shader).handle;
  queue_.dispatch(pipeline, arguments, accesses, groups, work * shader.cost());
  ++launches_[pipeline];
}

void Device::record(Chain& chain) {
  if (chain.is_empty()) return;
  chain.hand_over([&](auto... dispatch) { record(dispatch...); });
  std::erase_if(held_, [&](VkDeviceAddress address) {
    if (is_in_a_chain(allocator_.block_at(address).whole(true))) return false;
    allocator_.free(address);
    return true;
  });
}

bool Device::is_in_a_chain(const Access& access) const {
  return std::ranges::any_of(chains_,
                             [&](const auto& each) { return each.second.conflicts_with(access); });
}

void Device::record_chains() {
  for (auto& [flavour, chain] : chains_) record(chain);
}

// Work that has nothing to do with a chain overtakes it.
void Device::record_chains_before(std::span<const Access> accesses, const Chain* except) {
  for (auto& [flavour, chain] : chains_) {
    for (const Access& access : accesses) {
      if (&chain != except && chain.conflicts_with(access)) record(chain);
    }
  }
}

const Allocator::Block& Device::block_for(const Access& access) {
  record_chains_before({&access, 1});
  return allocator_.block_at(access.begin);
}

Pipelines::Choice Device::choose(const Shader& demand,
                                 const std::function<std::vector<Shader>()>& candidates) {
  const std::lock_guard lock(mutex_);
  return pipelines_.choose(demand, candidates);
}

std::vector<Device::Compiled> Device::compiled() {
  const std::lock_guard lock(mutex_);
  record_chains();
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
  for (Access& access : uses_)
    access = device_.allocator_.block_at(access.begin).whole(access.writes);
  device_.record_chains_before(uses_);
  device_.record(shader, arguments, uses_, groups, work);
}

}  // namespace flash::vulkan
