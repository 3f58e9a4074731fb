#include "vulkan/adapter.h"

#include <cstdlib>
#include <set>

#include "vulkan/vendors.h"

namespace flash::vulkan {
namespace {

// A device that offers this must have it enabled. It only concerns graphics.
constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";

// Appends a structure to the chain that starts at `head`.
template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(head.pNext);
  head.pNext = &link;
}

struct Features {
  VkPhysicalDeviceFeatures2 all = FLASH_VK(PhysicalDeviceFeatures2, PHYSICAL_DEVICE_FEATURES_2);
  VkPhysicalDeviceVulkan11Features v11 =
      FLASH_VK(PhysicalDeviceVulkan11Features, PHYSICAL_DEVICE_VULKAN_1_1_FEATURES);
  VkPhysicalDeviceVulkan12Features v12 =
      FLASH_VK(PhysicalDeviceVulkan12Features, PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  VkPhysicalDeviceVulkan13Features v13 =
      FLASH_VK(PhysicalDeviceVulkan13Features, PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix = FLASH_VK(
      PhysicalDeviceCooperativeMatrixFeaturesKHR, PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR);
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16 = FLASH_VK(
      PhysicalDeviceShaderBfloat16FeaturesKHR, PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR);
  VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics =
      FLASH_VK(PhysicalDevicePipelineExecutablePropertiesFeaturesKHR,
               PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR);

  Features(bool with_matrix, bool with_bfloat16, bool with_statistics) {
    chain(all, v11);
    chain(all, v12);
    chain(all, v13);
    if (with_matrix) chain(all, matrix);
    if (with_bfloat16) chain(all, bfloat16);
    if (with_statistics) chain(all, statistics);
  }
  Features(const Features&) = delete;

  using List = std::vector<std::pair<const char*, VkBool32*>>;
#define FLASH_FEATURE(group, name) {#name, &group.name}
  List required() {
    return {FLASH_FEATURE(all.features, shaderInt64),
            FLASH_FEATURE(all.features, shaderInt16),
            FLASH_FEATURE(v11, storageBuffer16BitAccess),
            FLASH_FEATURE(v12, storageBuffer8BitAccess),
            FLASH_FEATURE(v12, shaderInt8),
            FLASH_FEATURE(v12, bufferDeviceAddress),
            FLASH_FEATURE(v12, scalarBlockLayout),
            FLASH_FEATURE(v13, subgroupSizeControl),
            FLASH_FEATURE(v13, computeFullSubgroups),
            FLASH_FEATURE(v13, maintenance4)};
  }
  List for_matrices() {
    return {FLASH_FEATURE(matrix, cooperativeMatrix), FLASH_FEATURE(v12, shaderFloat16),
            FLASH_FEATURE(v12, vulkanMemoryModel),
            FLASH_FEATURE(v12, vulkanMemoryModelDeviceScope)};
  }
  List for_bfloat16() {
    return {FLASH_FEATURE(bfloat16, shaderBFloat16Type),
            FLASH_FEATURE(bfloat16, shaderBFloat16CooperativeMatrix)};
  }
  List for_statistics() { return {FLASH_FEATURE(statistics, pipelineExecutableInfo)}; }
#undef FLASH_FEATURE
};

const char* first_missing(const Features::List& list) {
  for (const auto& [name, present] : list) {
    if (!*present) return name;
  }
  return nullptr;
}

// The largest shape that multiplies `type` into float32 and divides our smallest tiles.
std::optional<MatrixShape> matrix_shape(VkPhysicalDevice handle, VkComponentTypeKHR type) {
  std::optional<MatrixShape> best;
  const auto blank = FLASH_VK(CooperativeMatrixPropertiesKHR, COOPERATIVE_MATRIX_PROPERTIES_KHR);
  for (const auto& p :
       enumerate(blank, vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR, handle)) {
    const MatrixShape shape{int(p.MSize), int(p.NSize), int(p.KSize)};
    const auto fits = [](int size) { return size == 8 || size == 16; };
    const bool usable = p.scope == VK_SCOPE_SUBGROUP_KHR && p.AType == type && p.BType == type &&
                        p.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && p.ResultType == p.CType &&
                        fits(shape.m) && fits(shape.n) && fits(shape.k);
    if (usable && (!best || shape.m * shape.n * shape.k > best->m * best->n * best->k))
      best = shape;
  }
  return best;
}

bool is_set(const char* variable, std::string_view to) {
  const char* value = std::getenv(variable);
  return value && value == to;
}

DeviceKind kind_of(VkPhysicalDeviceType type) {
  if (type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return DeviceKind::kDiscrete;
  return type == VK_PHYSICAL_DEVICE_TYPE_CPU ? DeviceKind::kSoftware : DeviceKind::kIntegrated;
}

// These three fill in part of an adapter, and return what it lacks, or null.

const char* read_features(Adapter& adapter, const std::set<std::string>& extensions) {
  const bool matrices = extensions.contains(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) &&
                        !is_set("FLASH_EXT_VULKAN_MATRIX", "0");
  Features features(matrices, extensions.contains(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME),
                    extensions.contains(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME));
  vk.GetPhysicalDeviceFeatures2(adapter.handle, &features.all);
  adapter.limits.float64 = features.all.features.shaderFloat64;
  adapter.reports_statistics = !first_missing(features.for_statistics());
  adapter.reports_budget = extensions.contains(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  adapter.is_portability_subset = extensions.contains(kPortabilitySubset);
  if (!first_missing(features.for_matrices())) {
    adapter.limits.float16_matrix = matrix_shape(adapter.handle, VK_COMPONENT_TYPE_FLOAT16_KHR);
    if (!first_missing(features.for_bfloat16())) {
      adapter.limits.bfloat16_matrix = matrix_shape(adapter.handle, VK_COMPONENT_TYPE_BFLOAT16_KHR);
    }
  }
  return first_missing(features.required());
}

const char* read_properties(Adapter& adapter, const std::set<std::string>& extensions) {
  auto all = FLASH_VK(PhysicalDeviceProperties2, PHYSICAL_DEVICE_PROPERTIES_2);
  auto v11 = FLASH_VK(PhysicalDeviceVulkan11Properties, PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  auto v12 = FLASH_VK(PhysicalDeviceVulkan12Properties, PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  auto v13 = FLASH_VK(PhysicalDeviceVulkan13Properties, PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  auto nvidia = FLASH_VK(PhysicalDeviceShaderSMBuiltinsPropertiesNV,
                         PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV);
  auto amd = FLASH_VK(PhysicalDeviceShaderCoreProperties2AMD,
                      PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD);
  chain(all, v11);
  chain(all, v12);
  chain(all, v13);
  if (extensions.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(all, nvidia);
  if (extensions.contains(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(all, amd);
  vk.GetPhysicalDeviceProperties2(adapter.handle, &all);

  Limits& limits = adapter.limits;
  const VkPhysicalDeviceLimits& reported = adapter.properties.limits;
  limits.kind = kind_of(adapter.properties.deviceType);
  limits.few_shapes = limits.kind == DeviceKind::kSoftware;
  limits.float64 &= v12.shaderSignedZeroInfNanPreserveFloat64;
  limits.shared_bytes = reported.maxComputeSharedMemorySize;
  limits.max_threads =
      std::min(reported.maxComputeWorkGroupInvocations, reported.maxComputeWorkGroupSize[0]);
  limits.multiprocessors = nvidia.shaderSMCount + amd.activeComputeUnitCount;
  // A mode for halves alone needs them to be independent of floats.
  constexpr auto kTied = VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  limits.keeps_subnormal_halves =
      v12.shaderDenormPreserveFloat16 && v12.denormBehaviorIndependence != kTied;
  limits.rounds_halves_to_nearest =
      v12.shaderRoundingModeRTEFloat16 && v12.roundingModeIndependence != kTied;
  const bool chooses = adapter.can_require_subgroup =
      v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  limits = with_vendor_rules(
      limits, {v12.driverID == VK_DRIVER_ID_MESA_HONEYKRISP ? kApple : adapter.properties.vendorID,
               std::string_view(v12.driverInfo).starts_with("Mesa"),
               int(chooses ? v13.minSubgroupSize : v11.subgroupSize),
               int(chooses ? v13.maxSubgroupSize : v11.subgroupSize), int(nvidia.shaderWarpsPerSM),
               v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0,
               extensions.contains("VK_EXT_shader_float8")});
  adapter.largest_allocation = std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  adapter.driver = std::string(v12.driverName) + " " + v12.driverInfo;

  constexpr VkFlags kSubgroupOperations =
      VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  if ((v11.subgroupSupportedOperations & kSubgroupOperations) != kSubgroupOperations)
    return "subgroup shuffles";
  if (limits.max_threads < 256) return "workgroups of 256 threads";
  return v12.shaderSignedZeroInfNanPreserveFloat32 ? nullptr
                                                   : "shaderSignedZeroInfNanPreserveFloat32";
}

const char* find_queue(Adapter& adapter) {
  const auto families = enumerate(VkQueueFamilyProperties{},
                                  vk.GetPhysicalDeviceQueueFamilyProperties, adapter.handle);
  // Long work on the graphics queue would stall the desktop.
  const auto merit = [](const VkQueueFamilyProperties& family) {
    return std::pair(family.queueFlags & VK_QUEUE_COMPUTE_BIT,
                     !(family.queueFlags & VK_QUEUE_GRAPHICS_BIT));
  };
  const auto found = std::ranges::max_element(families, {}, merit);
  if (found == families.end() || !merit(*found).first) return "a compute queue";
  adapter.shares_graphics_queue = !merit(*found).second;
  adapter.queue_family = found - families.begin();
  adapter.timestamp_bits = found->timestampValidBits;
  return nullptr;
}

const char* inspect(Adapter& adapter) {
  vk.GetPhysicalDeviceProperties(adapter.handle, &adapter.properties);
  if (adapter.properties.apiVersion < VK_API_VERSION_1_3) return "Vulkan 1.3";
  vk.GetPhysicalDeviceMemoryProperties(adapter.handle, &adapter.memory);
  std::set<std::string> extensions;
  for (const auto& extension :
       enumerate(VkExtensionProperties{}, vk.EnumerateDeviceExtensionProperties, adapter.handle,
                 nullptr)) {
    extensions.insert(extension.extensionName);
  }
  if (const char* missing = read_features(adapter, extensions)) return missing;
  if (const char* missing = read_properties(adapter, extensions)) return missing;
  return find_queue(adapter);
}

Adapters discover() {
  Adapters found{{}, open_instance()};
  if (!found.problems.empty()) return found;
  for (const VkPhysicalDevice handle :
       enumerate(VkPhysicalDevice{}, vk.EnumeratePhysicalDevices, vk.instance)) {
    Adapter adapter{};
    adapter.handle = handle;
    if (const char* missing = inspect(adapter)) {
      found.problems += (found.problems.empty() ? "" : "; ") +
                        std::string(adapter.properties.deviceName) + " lacks " + missing;
    } else {
      found.usable.push_back(adapter);
    }
  }
  if (found.usable.empty() && found.problems.empty())
    found.problems = "no Vulkan driver found a device";
  std::ranges::stable_sort(found.usable, {},
                           [](const Adapter& adapter) { return adapter.limits.kind; });
  return found;
}

}  // namespace

Adapters& adapters() {
  static Adapters& found = *new Adapters(discover());
  return found;
}

VkDevice Adapter::open() const {
  const bool bfloat16 = limits.bfloat16_matrix.has_value(),
             matrices = bfloat16 || limits.float16_matrix;
  Features features(matrices, bfloat16, reports_statistics);
  std::vector<const char*> extensions;
  const auto enable = [&](const Features::List& list, const char* extension) {
    for (const auto& [name, flag] : list) *flag = VK_TRUE;
    if (extension) extensions.push_back(extension);
  };
  enable(features.required(), nullptr);
  if (matrices) enable(features.for_matrices(), VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  if (bfloat16) enable(features.for_bfloat16(), VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
  if (reports_statistics)
    enable(features.for_statistics(), VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
  if (reports_budget) enable({}, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  if (is_portability_subset) enable({}, kPortabilitySubset);
  features.all.features.shaderFloat64 = limits.float64;

  const float priority = 1;
  auto queue = FLASH_VK(DeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO);
  queue.queueFamilyIndex = queue_family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  auto info = FLASH_VK(DeviceCreateInfo, DEVICE_CREATE_INFO);
  info.pNext = &features.all;
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queue;
  info.enabledExtensionCount = extensions.size();
  info.ppEnabledExtensionNames = extensions.data();
  VkDevice device;
  check(vk.CreateDevice(handle, &info, nullptr, &device), "opening the device");
  return device;
}

}  // namespace flash::vulkan
