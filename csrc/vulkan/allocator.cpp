#include "vulkan/allocator.h"

namespace flash::vulkan {
namespace {

constexpr Index kGranule = 256;
// Drivers may allow only 4096 allocations, so small blocks share a buffer of this size.
constexpr Index kSharedBuffer = 32 << 20;

}  // namespace

Allocator::Allocator(const Adapter& adapter, VkDevice device, Placement where)
    : adapter_(adapter), device_(device), placement_(where) {
  statistics.limit = where == Placement::kDevice ? device_memory(adapter) : INT64_MAX;
}

bool Allocator::grow(VkDeviceSize bytes) {
  // Past its budget a driver still says yes, and then pages in silence or loses the device.
  if (statistics.reserved + bytes > statistics.limit ||
      (placement_ == Placement::kDevice && bytes > spare_memory(adapter_)))
    return false;
  const Buffer created = Buffer::create(adapter_, device_, bytes, placement_);
  if (!created) return false;
  const Buffer& buffer = buffers_.emplace_back(created);
  blocks_[buffer.address] = {buffer.address, bytes, &buffer, false};
  free_.insert({bytes, buffer.address});
  statistics.reserved += bytes;
  statistics.peak_reserved = std::max(statistics.peak_reserved, statistics.reserved);
  return true;
}

VkDeviceAddress Allocator::allocate(VkDeviceSize bytes) {
  if (bytes > statistics.limit) return 0;
  bytes = round_up(bytes, kGranule);
  auto fit = free_.lower_bound({bytes, 0});
  if (fit == free_.end()) {
    const VkDeviceSize generous = std::max(kSharedBuffer, round_up(bytes, 2 << 20));
    if (!grow(generous) && !grow(bytes)) return 0;
    fit = free_.lower_bound({bytes, 0});
  }
  Block& block = blocks_.at(fit->second);
  free_.erase(fit);
  if (block.size > bytes) {
    const Block rest{block.address + bytes, block.size - bytes, block.buffer, false};
    blocks_[rest.address] = rest;
    free_.insert({rest.size, rest.address});
  }
  block.size = bytes;
  block.in_use = true;
  statistics.allocated += bytes;
  statistics.peak_allocated = std::max(statistics.peak_allocated, statistics.allocated);
  return block.address;
}

void Allocator::free(VkDeviceAddress address) {
  auto at = blocks_.find(address);
  at->second.in_use = false;
  statistics.allocated -= at->second.size;
  const auto joins = [&](auto other) {
    if (other == blocks_.end() || other->second.in_use || other->second.buffer != at->second.buffer)
      return false;
    return free_.erase({other->second.size, other->first}) > 0;
  };
  if (const auto next = std::next(at); joins(next)) {
    at->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (at != blocks_.begin() && joins(std::prev(at))) {
    std::prev(at)->second.size += at->second.size;
    at = std::prev(blocks_.erase(at));
  }
  free_.insert({at->second.size, at->first});
}

void Allocator::release_unused() {
  buffers_.remove_if([&](Buffer& buffer) {
    if (!free_.erase({buffer.size, buffer.address})) return false;
    blocks_.erase(buffer.address);
    statistics.reserved -= buffer.size;
    buffer.destroy(device_);
    return true;
  });
}

const Allocator::Block& Allocator::block_at(VkDeviceAddress address) const {
  const auto after = blocks_.upper_bound(address);
  if (after != blocks_.begin()) {
    const Block& block = std::prev(after)->second;
    if (block.in_use && address < block.address + block.size) return block;
  }
  fail("a tensor's memory is not on this Vulkan device, or has been freed");
}

VkDeviceAddress Allocator::address_of_mapped(const void* data) const {
  for (const Buffer& buffer : buffers_) {
    const std::uintptr_t offset = std::uintptr_t(data) - std::uintptr_t(buffer.mapped);
    if (offset < buffer.size) return buffer.address + offset;
  }
  return 0;
}

}  // namespace flash::vulkan
