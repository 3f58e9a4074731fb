// Compute pipelines, built when first needed and remembered on disk.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <string_view>

#include "vulkan/adapter.h"
#include "vulkan/shaders/interface.h"

namespace flash::vulkan {

struct Folders {
  std::filesystem::path shaders, cache;  // an empty `cache` keeps nothing
};
inline Folders folders;

// A shader's file is <name><variant>.<flavour>.spv. Constant i has the specialisation number i.
struct Shader {
  std::string_view name, flavour;
  std::array<int, gpu::kOwnConstants> constants{};
  bool uses_subgroups = false;
  std::string_view variant{};

  auto operator<=>(const Shader&) const = default;

  // The time of one of its multiply-adds, in those of float32. Most GPUs have one unit for doubles
  // to every 32 or 64, and matrix units are at least four times as fast as the others.
  double cost() const { return flavour == "float64" ? 64 : flavour.ends_with("matrix") ? 0.25 : 1; }
};

struct Pipeline {
  VkPipeline handle = VK_NULL_HANDLE;
  std::size_t serial = 0;                    // how many were compiled before it
  std::map<std::string, double> statistics;  // the compiler's own, where the driver gives them
  double spills = 0;                         // the sum of those that tell of spilled registers
};

// What a driver's statistics say has left the registers, in the driver's own units.
double spills_in(const std::map<std::string, double>& statistics);

class Pipelines {
 public:
  Pipelines(const Adapter& adapter, VkDevice device);

  const Pipeline& get(const Shader& shader);
  const std::map<Shader, Pipeline>& all() const { return pipelines_; }

  // The first of `candidates()` that does not spill, or else the one that spills least. The choice
  // depends on the driver alone, so results repeat. It is remembered under `demand`.
  struct Choice {
    std::optional<Shader> shader;
    bool spills = false;
  };
  Choice choose(const Shader& demand, const std::function<std::vector<Shader>()>& candidates);
  void forget_choices() { choices_.clear(); }

  void save_cache();

  // Every shader takes one uniform buffer, at a dynamic offset, and one pushed word.
  VkDescriptorSetLayout set_layout;
  VkPipelineLayout layout;

 private:
  VkShaderModule module_of(const Shader& shader);
  std::map<std::string, double> statistics_of(VkPipeline pipeline) const;

  const Adapter& adapter_;
  VkDevice device_;
  std::filesystem::path cache_file_;
  VkPipelineCache cache_;
  bool unsaved_ = false;
  std::map<std::string, VkShaderModule> modules_;
  std::map<Shader, Pipeline> pipelines_;
  std::map<Shader, Choice> choices_;
};

}  // namespace flash::vulkan
