// A caching allocator over device-local memory: best fit within large buffers.
//
// A device has one queue, on which dependent work runs in order. A freed block can therefore be
// handed out at once, even though work that uses it is still pending.
#pragma once

#include <list>
#include <map>
#include <set>

#include "vulkan/buffer.h"

namespace flash::vulkan {

struct MemoryStatistics {
  std::uint64_t allocated = 0, peak_allocated = 0, reserved = 0, limit = 0;
};

class Allocator {
 public:
  struct Block {
    VkDeviceAddress address;
    VkDeviceSize size;
    const Buffer* buffer;
    bool in_use;
  };

  Allocator(const Adapter& adapter, VkDevice device);

  // Returns 0 if there is no room.
  VkDeviceAddress allocate(VkDeviceSize bytes);
  void free(VkDeviceAddress address);
  // Returns unused buffers to the driver. No work may be pending.
  void release_unused();

  // The block in use that holds an address.
  const Block& block_at(VkDeviceAddress address) const;

  MemoryStatistics statistics;

 private:
  bool grow(VkDeviceSize bytes);

  const Adapter& adapter_;
  VkDevice device_;
  std::list<Buffer> buffers_;
  std::map<VkDeviceAddress, Block> blocks_;
  std::set<std::pair<VkDeviceSize, VkDeviceAddress>> free_;
};

}  // namespace flash::vulkan
