#include "vulkan/api.h"

#include <dlfcn.h>

namespace flash::vulkan {

std::string open_instance() {
  void* loader = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!loader) return std::string("the Vulkan loader is not installed (") + dlerror() + ")";
  const auto find =
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(loader, "vkGetInstanceProcAddr"));
  const auto create =
      reinterpret_cast<PFN_vkCreateInstance>(find(VK_NULL_HANDLE, "vkCreateInstance"));

  auto application = FLASH_VK(ApplicationInfo, APPLICATION_INFO);
  application.pEngineName = "flash_ext";
  application.apiVersion = VK_API_VERSION_1_3;
  auto info = FLASH_VK(InstanceCreateInfo, INSTANCE_CREATE_INFO);
  info.pApplicationInfo = &application;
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
