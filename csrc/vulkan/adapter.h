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
  bool can_require_subgroup, reports_statistics, reports_budget, is_portability_subset;
  bool shares_graphics_queue;  // only where there is no other

  // Opens the device, with the features that `limits` promises.
  VkDevice open() const;
};

struct Adapters {
  std::vector<Adapter> usable;  // real GPUs first
  std::string problems;         // why there are no more
};

// Looks once, on the first call. Opening a device settles its adapter's matrix layout.
Adapters& adapters();

}  // namespace flash::vulkan
