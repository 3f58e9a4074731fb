#include "vulkan/pipelines.h"

#include <unistd.h>

#include <fstream>
#include <sstream>
#include <utility>

namespace flash::vulkan {
namespace {

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(contents).str();
}

// Drivers may crash on a damaged cache, so the file starts with a line that vouches for the rest.
std::string seal_of(std::string_view data) {
  return std::to_string(data.size()) + " " + std::to_string(std::hash<std::string_view>{}(data)) +
         "\n";
}

std::string read_sealed(const std::filesystem::path& path) {
  const std::string contents = read_file(path);
  std::string data = contents.substr(contents.find('\n') + 1);
  return contents.starts_with(seal_of(data)) ? data : "";
}

}  // namespace

Pipelines::Pipelines(const Adapter& adapter, VkDevice device) : adapter_(adapter), device_(device) {
  const VkDescriptorSetLayoutBinding arguments{0, VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1,
                                               VK_SHADER_STAGE_COMPUTE_BIT, nullptr};
  auto set = FLASH_VK(DescriptorSetLayoutCreateInfo, DESCRIPTOR_SET_LAYOUT_CREATE_INFO);
  set.bindingCount = 1;
  set.pBindings = &arguments;
  check(vk.CreateDescriptorSetLayout(device, &set, nullptr, &set_layout), "creating a layout");

  const VkPushConstantRange first_group{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(std::uint32_t)};
  auto whole = FLASH_VK(PipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO);
  whole.setLayoutCount = whole.pushConstantRangeCount = 1;
  whole.pSetLayouts = &set_layout;
  whole.pPushConstantRanges = &first_group;
  check(vk.CreatePipelineLayout(device, &whole, nullptr, &layout), "creating a layout");

  if (!folders.cache.empty()) {
    std::ostringstream name;
    name << std::hex << adapter.properties.vendorID << '-' << adapter.properties.deviceID << '-';
    for (const unsigned byte : adapter.properties.pipelineCacheUUID) name << byte;
    cache_file_ = folders.cache / (name.str() + ".pipelines");
  }
  const std::string saved = read_sealed(cache_file_);
  auto cache = FLASH_VK(PipelineCacheCreateInfo, PIPELINE_CACHE_CREATE_INFO);
  cache.initialDataSize = saved.size();
  cache.pInitialData = saved.data();
  check(vk.CreatePipelineCache(device, &cache, nullptr, &cache_), "loading the pipeline cache");
}

// A cache that cannot be written only costs time later, so failures pass in silence.
void Pipelines::save_cache() {
  if (!std::exchange(unsaved_, false) || cache_file_.empty()) return;
  std::size_t size = 0;
  vk.GetPipelineCacheData(device_, cache_, &size, nullptr);
  std::string data(size, '\0');
  if (vk.GetPipelineCacheData(device_, cache_, &size, data.data()) != VK_SUCCESS) return;
  std::error_code ignored;
  std::filesystem::create_directories(folders.cache, ignored);
  const std::string unfinished = cache_file_.string() + "." + std::to_string(getpid());
  std::ofstream(unfinished, std::ios::binary) << seal_of(data) << data;
  std::filesystem::rename(unfinished, cache_file_, ignored);
}

VkShaderModule Pipelines::module_of(const Shader& shader) {
  const std::string file = std::string(shader.name) + "." + std::string(shader.flavour) + ".spv";
  VkShaderModule& module = modules_[file];
  if (module) return module;
  const std::string code = read_file(folders.shaders / file);
  if (code.empty()) fail("cannot read the shader " + (folders.shaders / file).string());
  auto info = FLASH_VK(ShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO);
  info.codeSize = code.size();
  info.pCode = reinterpret_cast<const std::uint32_t*>(code.data());
  check(vk.CreateShaderModule(device_, &info, nullptr, &module), "loading a shader");
  return module;
}

VkPipeline Pipelines::get(const Shader& shader) {
  VkPipeline& pipeline = pipelines_[shader];
  if (pipeline) return pipeline;
  std::vector<VkSpecializationMapEntry> entries;
  for (std::uint32_t i = 0; i < shader.constants.size(); ++i) entries.push_back({i, 4 * i, 4});
  const VkSpecializationInfo constants{std::uint32_t(entries.size()), entries.data(),
                                       sizeof shader.constants, shader.constants.data()};
  auto subgroup = FLASH_VK(PipelineShaderStageRequiredSubgroupSizeCreateInfo,
                           PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  subgroup.requiredSubgroupSize = adapter_.limits.subgroup;

  auto info = FLASH_VK(ComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO);
  info.layout = layout;
  info.stage = FLASH_VK(PipelineShaderStageCreateInfo, PIPELINE_SHADER_STAGE_CREATE_INFO);
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  info.stage.module = module_of(shader);
  info.stage.pName = "main";
  info.stage.pSpecializationInfo = &constants;
  if (shader.uses_subgroups) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    if (adapter_.can_require_subgroup) info.stage.pNext = &subgroup;
  }
  const std::string doing = "compiling the shader " + std::string(shader.name);
  check(vk.CreateComputePipelines(device_, cache_, 1, &info, nullptr, &pipeline), doing.c_str());
  unsaved_ = true;
  return pipeline;
}

}  // namespace flash::vulkan
