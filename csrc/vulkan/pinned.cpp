#include "vulkan/pinned.h"

namespace flash::vulkan {

char* PinnedMemory::allocate(std::size_t bytes) {
  reclaim();
  const VkDeviceAddress address = allocator_.allocate(std::max<std::size_t>(bytes, 1));
  if (!address) return nullptr;
  const Buffer& buffer = *allocator_.block_at(address).buffer;
  return buffer.mapped + (address - buffer.address);
}

void PinnedMemory::free(void* data) {
  freed_.emplace_back(last_copy_, allocator_.address_of_mapped(data));
}

void PinnedMemory::reclaim() {
  for (; !freed_.empty() && queue_.has_reached(freed_.front().first); freed_.pop_front())
    allocator_.free(freed_.front().second);
}

void PinnedMemory::release_unused() {
  reclaim();
  allocator_.release_unused();
}

void PinnedMemory::upload(const Allocator::Block& block, VkDeviceAddress to, const void* from,
                          std::size_t bytes) {
  const VkDeviceAddress source = allocator_.address_of_mapped(from);
  queue_.copy(block, to, allocator_.block_at(source), source, bytes);
  last_copy_ = queue_.mark();
}

void PinnedMemory::download(const Allocator::Block& block, void* to, VkDeviceAddress from,
                            std::size_t bytes) {
  const VkDeviceAddress target = allocator_.address_of_mapped(to);
  queue_.copy(allocator_.block_at(target), target, block, from, bytes);
  last_copy_ = last_download_ = queue_.mark();
}

void PinnedMemory::settle(bool writing) {
  const Mark& mark = writing ? last_copy_ : last_download_;
  if (!queue_.has_reached(mark)) queue_.wait_for(mark);
}

}  // namespace flash::vulkan
