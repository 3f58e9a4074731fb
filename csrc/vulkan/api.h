// The Vulkan loader, opened at run time so that neither building nor importing needs it.
#pragma once

#include <vulkan_core.h>

#include <vector>

#include "vulkan/errors.h"

namespace flash::vulkan {

// clang-format off
#define FLASH_VULKAN_FUNCTIONS(X)                                                                  \
  X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties)                                \
  X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2)     \
  X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceQueueFamilyProperties)                   \
  X(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) X(CreateDevice) X(GetDeviceQueue)             \
  X(GetPhysicalDeviceMemoryProperties2) X(GetPipelineExecutableStatisticsKHR)                      \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress)        \
  X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory)                                 \
  X(CreateDescriptorSetLayout) X(CreateDescriptorPool) X(AllocateDescriptorSets)                   \
  X(UpdateDescriptorSets) X(CreatePipelineLayout) X(CreateShaderModule) X(CreateComputePipelines)  \
  X(CreatePipelineCache) X(GetPipelineCacheData) X(CreateCommandPool) X(ResetCommandPool)          \
  X(AllocateCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer) X(CmdBindPipeline)           \
  X(CmdBindDescriptorSets) X(CmdPushConstants) X(CmdDispatch) X(CmdCopyBuffer)                     \
  X(CmdPipelineBarrier) X(CreateQueryPool) X(CmdResetQueryPool) X(CmdWriteTimestamp)               \
  X(GetQueryPoolResults) X(CreateFence) X(ResetFences) X(WaitForFences) X(QueueSubmit)
// clang-format on

struct Api {
  VkInstance instance = VK_NULL_HANDLE;
#define FLASH_DECLARE(name) PFN_vk##name name = nullptr;
  FLASH_VULKAN_FUNCTIONS(FLASH_DECLARE)
#undef FLASH_DECLARE
};

// Filled by `open_instance`.
inline Api vk;

// Returns why Vulkan cannot be used here, or nothing.
std::string open_instance();

// Turns a failed call into an error that names it.
void check(VkResult result, const char* doing);

// A structure of the API, zeroed but for its type.
template <class Struct>
Struct described(VkStructureType type) {
  Struct value{};
  value.sType = type;
  return value;
}
#define FLASH_VK(Struct, TYPE) described<Vk##Struct>(VK_STRUCTURE_TYPE_##TYPE)

// The API's two-call idiom for lists.
template <class Item, class Function, class... Leading>
std::vector<Item> enumerate(Item blank, Function function, Leading... leading) {
  std::uint32_t count = 0;
  function(leading..., &count, nullptr);
  std::vector<Item> items(count, blank);
  function(leading..., &count, items.data());
  items.resize(count);
  return items;
}

}  // namespace flash::vulkan
