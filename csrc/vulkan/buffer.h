// A buffer with memory of its own.
#pragma once

#include "vulkan/adapter.h"

namespace flash::vulkan {

enum class Placement {
  kDevice,
  kArguments,  // written by the host and read by shaders: on the device if the host can map it
  kHost,       // for staging and pinned memory, in either direction
};

struct Buffer {
  VkBuffer handle = VK_NULL_HANDLE;
  VkDeviceMemory memory = VK_NULL_HANDLE;
  VkDeviceAddress address = 0;
  VkDeviceSize size = 0;
  char* mapped = nullptr;  // unless on the device alone

  // Returns a buffer with no handle if there is no room.
  static Buffer create(const Adapter& adapter, VkDevice device, VkDeviceSize size, Placement where);
  void destroy(VkDevice device);

  explicit operator bool() const { return handle != VK_NULL_HANDLE; }
};

// The size of the heap that tensors live in.
VkDeviceSize device_memory(const Adapter& adapter);
// How much more of it the driver can give without paging, given what all programs use now.
VkDeviceSize spare_memory(const Adapter& adapter);

}  // namespace flash::vulkan
