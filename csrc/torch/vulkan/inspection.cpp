#include "torch/vulkan/inspection.h"

#include <pybind11/stl.h>

#include "vulkan/launch/launch.h"
#include "vulkan/tiling/tiling.h"
#include "vulkan/vendors.h"

namespace flash::device {
namespace {

namespace py = pybind11;
using namespace vulkan;

#define FLASH_FIELD(Struct, name) def_readwrite(#name, &Struct::name)

void bind_limits(py::module_& module) {
  py::enum_<DeviceKind>(module, "DeviceKind")
      .value("discrete", DeviceKind::kDiscrete)
      .value("integrated", DeviceKind::kIntegrated)
      .value("software", DeviceKind::kSoftware);
  py::class_<MatrixShape>(module, "MatrixShape")
      .def(py::init<int, int, int>())
      .FLASH_FIELD(MatrixShape, m)
      .FLASH_FIELD(MatrixShape, n)
      .FLASH_FIELD(MatrixShape, k);
  py::class_<MatrixLayout>(module, "MatrixLayout")
      .def(py::init<int, int, int, bool, int>())
      .FLASH_FIELD(MatrixLayout, transposed)
      .FLASH_FIELD(MatrixLayout, handover);
  py::class_<Budget>(module, "Budget")
      .FLASH_FIELD(Budget, registers)
      .FLASH_FIELD(Budget, shared_per_thread);
  py::class_<Limits>(module, "Limits")
      .def(py::init())
      .def(py::init<Limits>())
      .FLASH_FIELD(Limits, kind)
      .FLASH_FIELD(Limits, shared_bytes)
      .FLASH_FIELD(Limits, max_threads)
      .FLASH_FIELD(Limits, subgroup)
      .FLASH_FIELD(Limits, multiprocessors)
      .FLASH_FIELD(Limits, float64)
      .FLASH_FIELD(Limits, keeps_subnormal_halves)
      .FLASH_FIELD(Limits, float16_matrix)
      .FLASH_FIELD(Limits, bfloat16_matrix)
      .FLASH_FIELD(Limits, layout)
      .FLASH_FIELD(Limits, budget)
      .FLASH_FIELD(Limits, backward_budget)
      .FLASH_FIELD(Limits, turns_tiles)
      .FLASH_FIELD(Limits, work_per_submission)
      .FLASH_FIELD(Limits, few_shapes)
      .FLASH_FIELD(Limits, chained_elements)
      .FLASH_FIELD(Limits, inspects_all);
  py::class_<Adapter>(module, "Adapter")
      .FLASH_FIELD(Adapter, driver)
      .FLASH_FIELD(Adapter, limits)
      .FLASH_FIELD(Adapter, reports_budget)
      .FLASH_FIELD(Adapter, shares_graphics_queue)
      .def_property_readonly("name",
                             [](const Adapter& a) { return std::string(a.properties.deviceName); })
      .def_property_readonly("total_memory", device_memory);
}

std::map<std::string, int> tiling_of(const Shader& shader) {
  const Tiling tiling = Tiling::of(shader);
#define FLASH_ENTRY(number, name, field) {#field, tiling.field},
  return {FLASH_TILE_CONSTANTS(FLASH_ENTRY)};
#undef FLASH_ENTRY
}

void bind_shaders(py::module_& module) {
  using Compiled = Device::Compiled;
  py::class_<Compiled>(module, "CompiledShader")
      .FLASH_FIELD(Compiled, launches)
      .def_property_readonly("name", [](const Compiled& c) { return c.shader.name; })
      .def_property_readonly("variant", [](const Compiled& c) { return c.shader.variant; })
      .def_property_readonly("flavour", [](const Compiled& c) { return c.shader.flavour; })
      .def_property_readonly("tiling", [](const Compiled& c) { return tiling_of(c.shader); })
      .def_property_readonly("statistics", [](const Compiled& c) { return c.pipeline.statistics; })
      .def_property_readonly("spills", [](const Compiled& c) { return c.pipeline.spills; });
  module.def(
      "compiled_shaders", [](int index) { return Device::get(index).compiled(); },
      py::call_guard<py::gil_scoped_release>());
}

// No driver can be asked to be another, to spill, to run short of memory or to lose its device.
void bind_test_hooks(py::module_& module) {
  py::class_<Chip>(module, "Chip")
      .def(py::init<std::uint32_t, bool, int, int, int, bool, bool>(), py::arg("vendor"),
           py::arg("is_mesa") = false, py::arg("least_subgroup") = 32,
           py::arg("most_subgroup") = 32, py::arg("warps_per_multiprocessor") = 0,
           py::arg("has_mixed_sign_dot") = false, py::arg("has_float8") = false);
  module.def("with_vendor_rules", with_vendor_rules);
  module.def("spills_in", spills_in);
  module.def("set_limits", [](int index, const Limits& to) { Device::get(index).set_limits(to); });
  module.def("checked_limits", [](int index) { return checked_limits(Device::get(index)); });
  // Each of the next `count` tiled shaders to be compiled reports a spill.
  module.def("simulate_spills", [](int count) {
    static int remaining;
    remaining = count;
    vk.GetPipelineExecutableStatisticsKHR = [](VkDevice, const VkPipelineExecutableInfoKHR*,
                                               std::uint32_t* size,
                                               VkPipelineExecutableStatisticKHR* list) {
      *size = 1;
      if (list) *list = {list->sType, nullptr, "Spills", "", {}, {remaining-- > 0}};
      return VK_SUCCESS;
    };
    for (Adapter& adapter : adapters().usable) adapter.reports_statistics = true;
  });
  module.def("simulate_memory_budget", [](VkDeviceSize bytes) {
    static VkDeviceSize spare;
    spare = bytes;
    vk.GetPhysicalDeviceMemoryProperties2 = [](VkPhysicalDevice,
                                               VkPhysicalDeviceMemoryProperties2* all) {
      std::ranges::fill(
          static_cast<VkPhysicalDeviceMemoryBudgetPropertiesEXT*>(all->pNext)->heapBudget, spare);
    };
    for (Adapter& adapter : adapters().usable) adapter.reports_budget = true;
  });
  module.def("simulate_device_loss", [] {
    vk.WaitForFences = [](VkDevice, std::uint32_t, const VkFence*, VkBool32, std::uint64_t) {
      return VK_ERROR_DEVICE_LOST;
    };
  });
}

#undef FLASH_FIELD

}  // namespace

void bind_inspection(py::module_& module) {
  bind_limits(module);
  bind_shaders(module);
  bind_test_hooks(module);
}

}  // namespace flash::device
