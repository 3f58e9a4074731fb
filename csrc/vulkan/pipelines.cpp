#include "vulkan/pipelines.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>
#include <utility>

#include "core/system.h"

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

// Takes out of a module the modes for halves that the driver does not offer.
std::vector<std::uint32_t> with_modes_of(const Limits& limits, const std::string& file) {
  constexpr std::uint32_t kHeaderWords = 5, kExecutionMode = 16, kCapability = 17;
  std::vector<std::uint32_t> code(file.size() / 4);
  std::memcpy(code.data(), file.data(), 4 * code.size());
  const auto remove = [&](std::uint32_t capability, std::uint32_t mode) {
    for (auto at = code.begin() + kHeaderWords; at + 2 < code.end() && *at >> 16 > 0;) {
      const std::uint32_t opcode = *at & 0xFFFF;
      const auto next = at + std::min<std::ptrdiff_t>(*at >> 16, code.end() - at);
      const bool asks = (opcode == kCapability && at[1] == capability) ||
                        (opcode == kExecutionMode && at[2] == mode);
      at = asks ? code.erase(at, next) : next;
    }
  };
  if (!limits.keeps_subnormal_halves) remove(4464, 4459);    // DenormPreserve
  if (!limits.rounds_halves_to_nearest) remove(4467, 4462);  // RoundingModeRTE
  return code;
}

}  // namespace

// No two drivers use the same names. NVIDIA's also sets a flag above a count's 32 bits.
double spills_in(const std::map<std::string, double>& statistics) {
  double total = 0;
  for (const auto& [given, value] : statistics) {
    std::string name = given;
    for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
    if (name.ends_with("to reg")) continue;  // from one kind of register to another
    for (const char* sign : {"spill", "scratch", "local memory size", "slm size", "stp count"})
      total += name.find(sign) != std::string::npos ? std::fmod(value, 0x1p32) : 0;
  }
  return total;
}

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
  const std::string unfinished = cache_file_.string() + "." + std::to_string(os::process_id());
  std::ofstream(unfinished, std::ios::binary) << seal_of(data) << data;
  std::filesystem::rename(unfinished, cache_file_, ignored);
}

VkShaderModule Pipelines::module_of(const Shader& shader) {
  std::string file;
  file.append(shader.name).append(shader.variant).append(".").append(shader.flavour).append(".spv");
  VkShaderModule& module = modules_[file];
  if (module) return module;
  const std::string contents = read_file(folders.shaders / file);
  if (contents.size() < 32) fail("cannot read the shader " + (folders.shaders / file).string());
  const std::vector<std::uint32_t> code = with_modes_of(adapter_.limits, contents);
  auto info = FLASH_VK(ShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO);
  info.codeSize = 4 * code.size();
  info.pCode = code.data();
  check(vk.CreateShaderModule(device_, &info, nullptr, &module), "loading a shader");
  return module;
}

std::map<std::string, double> Pipelines::statistics_of(VkPipeline pipeline) const {
  auto executable = FLASH_VK(PipelineExecutableInfoKHR, PIPELINE_EXECUTABLE_INFO_KHR);
  executable.pipeline = pipeline;
  const auto blank = FLASH_VK(PipelineExecutableStatisticKHR, PIPELINE_EXECUTABLE_STATISTIC_KHR);
  std::map<std::string, double> statistics;
  for (const auto& s :
       enumerate(blank, vk.GetPipelineExecutableStatisticsKHR, device_, &executable)) {
    const double as_each_format[] = {double(s.value.b32), double(s.value.i64), double(s.value.u64),
                                     s.value.f64};
    statistics[s.name] = as_each_format[s.format];
  }
  return statistics;
}

const Pipeline& Pipelines::get(const Shader& shader) {
  if (const auto found = pipelines_.find(shader); found != pipelines_.end()) return found->second;
  if (shader.flavour == "float64" && !adapter_.limits.float64)
    fail(std::string(adapter_.properties.deviceName) + " has no float64 arithmetic");
  std::vector<int> values(shader.constants.begin(), shader.constants.end());
  values.push_back(adapter_.limits.keeps_subnormal_halves);
  std::vector<VkSpecializationMapEntry> entries;
  for (std::uint32_t i = 0; i < values.size(); ++i) entries.push_back({i, 4 * i, 4});
  const VkSpecializationInfo constants{std::uint32_t(entries.size()), entries.data(),
                                       4 * values.size(), values.data()};
  auto subgroup = FLASH_VK(PipelineShaderStageRequiredSubgroupSizeCreateInfo,
                           PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  subgroup.requiredSubgroupSize = adapter_.limits.subgroup;

  auto info = FLASH_VK(ComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO);
  info.layout = layout;
  const bool reports =
      adapter_.reports_statistics && (shader.uses_subgroups || adapter_.limits.inspects_all);
  if (reports) info.flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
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
  Pipeline pipeline;
  pipeline.serial = pipelines_.size();
  check(vk.CreateComputePipelines(device_, cache_, 1, &info, nullptr, &pipeline.handle),
        doing.c_str());
  unsaved_ = true;
  if (reports) pipeline.statistics = statistics_of(pipeline.handle);
  pipeline.spills = spills_in(pipeline.statistics);
  return pipelines_[shader] = pipeline;
}

Pipelines::Choice Pipelines::choose(const Shader& demand,
                                    const std::function<std::vector<Shader>()>& candidates) {
  if (const auto found = choices_.find(demand); found != choices_.end()) return found->second;
  Choice choice;
  for (const Shader& shader : candidates()) {
    if (!choice.shader || get(shader).spills < get(*choice.shader).spills) choice.shader = shader;
    choice.spills = get(*choice.shader).spills > 0;
    if (!choice.spills) break;
  }
  return choices_[demand] = choice;
}

}  // namespace flash::vulkan
