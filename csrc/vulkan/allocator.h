// A caching allocator: best fit within large buffers.
//
// A device has one queue, on which dependent work runs in order. A freed block can therefore be
// handed out at once to other work on that queue, even though work that uses it is still pending.
#pragma once

#include <list>
#include <map>
#include <set>

#include "vulkan/buffer.h"

namespace flash::vulkan {

// A range of memory that a command reads or writes.
struct Access {
  VkDeviceAddress begin, end;
  bool writes;

  bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && begin < other.end && other.begin < end;
  }
};

struct MemoryStatistics {
  std::uint64_t allocated = 0, peak_allocated = 0, reserved = 0, peak_reserved = 0, limit = 0;
};

class Allocator {
 public:
  struct Block {
    VkDeviceAddress address;
    VkDeviceSize size;
    const Buffer* buffer;
    bool in_use;

    Access whole(bool writes) const { return {address, address + size, writes}; }
  };

  Allocator(const Adapter& adapter, VkDevice device, Placement where);

  // Returns 0 if there is no room.
  VkDeviceAddress allocate(VkDeviceSize bytes);
  void free(VkDeviceAddress address);
  // Returns unused buffers to the driver. No work may be pending.
  void release_unused();

  // The block in use that holds an address.
  const Block& block_at(VkDeviceAddress address) const;
  // The device's address of memory that this has mapped for the host, and 0 for any other.
  VkDeviceAddress address_of_mapped(const void* data) const;

  MemoryStatistics statistics;

 private:
  bool grow(VkDeviceSize bytes);

  const Adapter& adapter_;
  VkDevice device_;
  Placement placement_;
  std::list<Buffer> buffers_;
  std::map<VkDeviceAddress, Block> blocks_;
  std::set<std::pair<VkDeviceSize, VkDeviceAddress>> free_;
};

}  // namespace flash::vulkan
