#include "vulkan/buffer.h"

namespace flash::vulkan {
namespace {

// The memory types to try, best first. The driver already lists faster types before slower ones.
std::vector<std::uint32_t> memory_types(const Adapter& adapter, std::uint32_t allowed,
                                        Placement where) {
  constexpr VkFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  constexpr VkFlags kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const VkFlags needed = where == Placement::kDevice ? kLocal : kMapped;
  const VkFlags liked =
      where == Placement::kHost ? VkFlags{VK_MEMORY_PROPERTY_HOST_CACHED_BIT} : kLocal;
  const auto flags = [&](std::uint32_t type) {
    return adapter.memory.memoryTypes[type].propertyFlags;
  };
  std::vector<std::uint32_t> types;
  for (std::uint32_t type = 0; type < adapter.memory.memoryTypeCount; ++type) {
    // Later flags belong to features that are not enabled.
    const bool ordinary = flags(type) < VK_MEMORY_PROPERTY_PROTECTED_BIT;
    if (allowed >> type & 1 && ordinary && (flags(type) & needed) == needed) types.push_back(type);
  }
  std::ranges::stable_partition(types, [&](std::uint32_t type) { return flags(type) & liked; });
  if (where == Placement::kDevice && !types.empty()) types.resize(1);
  return types;
}

std::uint32_t device_heap(const Adapter& adapter) {
  return adapter.memory.memoryTypes[memory_types(adapter, ~0u, Placement::kDevice)[0]].heapIndex;
}

}  // namespace

Buffer Buffer::create(const Adapter& adapter, VkDevice device, VkDeviceSize size, Placement where) {
  Buffer buffer;
  buffer.size = size;
  auto info = FLASH_VK(BufferCreateInfo, BUFFER_CREATE_INFO);
  info.size = size;
  info.usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
               VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
               (where == Placement::kArguments ? VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
                                               : VK_BUFFER_USAGE_STORAGE_BUFFER_BIT);
  if (size > adapter.largest_allocation ||
      vk.CreateBuffer(device, &info, nullptr, &buffer.handle) != VK_SUCCESS)
    return {};

  VkMemoryRequirements needs;
  vk.GetBufferMemoryRequirements(device, buffer.handle, &needs);
  auto addressable = FLASH_VK(MemoryAllocateFlagsInfo, MEMORY_ALLOCATE_FLAGS_INFO);
  addressable.flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
  auto allocation = FLASH_VK(MemoryAllocateInfo, MEMORY_ALLOCATE_INFO);
  allocation.pNext = &addressable;
  allocation.allocationSize = needs.size;
  for (const std::uint32_t type : memory_types(adapter, needs.memoryTypeBits, where)) {
    allocation.memoryTypeIndex = type;
    if (vk.AllocateMemory(device, &allocation, nullptr, &buffer.memory) == VK_SUCCESS) break;
    buffer.memory = VK_NULL_HANDLE;
  }
  if (!buffer.memory) {
    buffer.destroy(device);
    return {};
  }
  check(vk.BindBufferMemory(device, buffer.handle, buffer.memory, 0), "binding memory");
  auto named = FLASH_VK(BufferDeviceAddressInfo, BUFFER_DEVICE_ADDRESS_INFO);
  named.buffer = buffer.handle;
  buffer.address = vk.GetBufferDeviceAddress(device, &named);
  if (where != Placement::kDevice) {
    void* mapped;
    check(vk.MapMemory(device, buffer.memory, 0, VK_WHOLE_SIZE, 0, &mapped), "mapping memory");
    buffer.mapped = static_cast<char*>(mapped);
  }
  return buffer;
}

void Buffer::destroy(VkDevice device) {
  vk.DestroyBuffer(device, handle, nullptr);
  vk.FreeMemory(device, memory, nullptr);
  *this = {};
}

VkDeviceSize device_memory(const Adapter& adapter) {
  return adapter.memory.memoryHeaps[device_heap(adapter)].size;
}

VkDeviceSize spare_memory(const Adapter& adapter) {
  if (!adapter.reports_budget) return device_memory(adapter);
  auto all = FLASH_VK(PhysicalDeviceMemoryProperties2, PHYSICAL_DEVICE_MEMORY_PROPERTIES_2);
  auto now = FLASH_VK(PhysicalDeviceMemoryBudgetPropertiesEXT,
                      PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
  all.pNext = &now;
  vk.GetPhysicalDeviceMemoryProperties2(adapter.handle, &all);
  const std::uint32_t heap = device_heap(adapter);
  return now.heapBudget[heap] - std::min(now.heapUsage[heap], now.heapBudget[heap]);
}

}  // namespace flash::vulkan
