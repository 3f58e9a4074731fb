// The physical devices that can run our shaders.
#pragma once

#include "vulkan/api.h"
#include "vulkan/device_limits.h"

namespace flash::vulkan {

struct Adapter {
  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties;
  VkPhysicalDeviceMemoryProperties memory;
  std::string driver;
  Limits limits;
  VkDeviceSize largest_allocation;
  std::uint32_t queue_family, timestamp_bits;
  bool can_require_subgroup;

  // Opens the device, with the features that `limits` promises.
  VkDevice open() const;
};

struct Adapters {
  std::vector<Adapter> usable;  // real GPUs first
  std::string problems;         // why there are no more
};

// Looks once, on the first call.
const Adapters& adapters();

}  // namespace flash::vulkan
