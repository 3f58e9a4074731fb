// Host memory that a device copies to and from by itself, while the host goes on.
#pragma once

#include <deque>

#include "vulkan/queue.h"

namespace flash::vulkan {

class PinnedMemory {
 public:
  PinnedMemory(const Adapter& adapter, VkDevice device, Queue& queue)
      : allocator_(adapter, device, Placement::kHost), queue_(queue) {}

  // Returns null if there is no room.
  char* allocate(std::size_t bytes);
  void free(void* data);
  // No work may be pending.
  void release_unused();
  bool holds(const void* data) const { return allocator_.address_of_mapped(data) != 0; }

  void upload(const Allocator::Block& block, VkDeviceAddress to, const void* from,
              std::size_t bytes);
  void download(const Allocator::Block& block, void* to, VkDeviceAddress from, std::size_t bytes);
  // Waits for the downloads, and with `writing` for the uploads too.
  void settle(bool writing);

 private:
  void reclaim();

  Allocator allocator_;
  Queue& queue_;
  Mark last_copy_, last_download_;
  // The host would write to a block as soon as it got it, so a freed one waits for its copies.
  std::deque<std::pair<Mark, VkDeviceAddress>> freed_;
};

}  // namespace flash::vulkan
