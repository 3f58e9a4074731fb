// Compute pipelines, built when first needed and remembered on disk.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string_view>

#include "vulkan/adapter.h"

namespace flash::vulkan {

struct Folders {
  std::filesystem::path shaders, cache;  // an empty `cache` keeps nothing
};
inline Folders folders;

// A shader's file is <name>.<flavour>.spv. Constant i has the specialisation number i.
struct Shader {
  std::string_view name, flavour;
  std::array<int, 12> constants{};
  bool uses_subgroups = false;

  auto operator<=>(const Shader&) const = default;
};

class Pipelines {
 public:
  Pipelines(const Adapter& adapter, VkDevice device);

  VkPipeline get(const Shader& shader);
  void save_cache();

  // Every shader takes one uniform buffer, at a dynamic offset, and one pushed word.
  VkDescriptorSetLayout set_layout;
  VkPipelineLayout layout;

 private:
  VkShaderModule module_of(const Shader& shader);

  const Adapter& adapter_;
  VkDevice device_;
  std::filesystem::path cache_file_;
  VkPipelineCache cache_;
  bool unsaved_ = false;
  std::map<std::string, VkShaderModule> modules_;
  std::map<Shader, VkPipeline> pipelines_;
};

}  // namespace flash::vulkan
