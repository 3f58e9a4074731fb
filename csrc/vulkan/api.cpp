#include "vulkan/api.h"

#include "core/system.h"

namespace flash::vulkan {
namespace {

bool offers(PFN_vkGetInstanceProcAddr find, std::string_view extension) {
  const auto list = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      find(VK_NULL_HANDLE, "vkEnumerateInstanceExtensionProperties"));
  return std::ranges::any_of(enumerate(VkExtensionProperties{}, list, nullptr),
                             [&](const auto& each) { return each.extensionName == extension; });
}

}  // namespace

std::string open_instance() {
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      os::find_in_vulkan_loader("vkGetInstanceProcAddr"));
  if (!find) return "the Vulkan loader is not installed (" + os::vulkan_loader_names() + ")";
  const auto create =
      reinterpret_cast<PFN_vkCreateInstance>(find(VK_NULL_HANDLE, "vkCreateInstance"));

  auto application = FLASH_VK(ApplicationInfo, APPLICATION_INFO);
  application.pEngineName = "flash_ext";
  application.apiVersion = VK_API_VERSION_1_3;
  auto info = FLASH_VK(InstanceCreateInfo, INSTANCE_CREATE_INFO);
  info.pApplicationInfo = &application;
  // The loader hides a driver that is not fully conformant, as MoltenVK is not, unless asked.
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  if (offers(find, portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  if (const VkResult result = create(&info, nullptr, &vk.instance); result != VK_SUCCESS) {
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER) return "no Vulkan driver is installed";
    return "the Vulkan loader could not start (VkResult " + std::to_string(result) + ")";
  }
#define FLASH_FIND(name) vk.name = reinterpret_cast<PFN_vk##name>(find(vk.instance, "vk" #name));
  FLASH_VULKAN_FUNCTIONS(FLASH_FIND)
#undef FLASH_FIND
  return {};
}

void check(VkResult result, const char* doing) {
  if (result >= VK_SUCCESS) return;
  const std::string during = std::string(" while ") + doing;
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY) {
    fail("Vulkan ran out of memory" + during, Failure::kOutOfMemory);
  }
  if (result == VK_ERROR_DEVICE_LOST) {
    fail("the Vulkan device was lost" + during +
         ": its driver was reset or has crashed. Its tensors are gone, so restart the process");
  }
  fail("Vulkan failed" + during + " (VkResult " + std::to_string(result) + ")");
}

}  // namespace flash::vulkan
