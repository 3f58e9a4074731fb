// The Vulkan extension's control surface. Importing it also registers the device with torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/engine.h>

#include "torch/direct.h"
#include "torch/vulkan/common.h"
#include "vulkan/tiling.h"

namespace py = pybind11;
using namespace flash;
using namespace flash::vulkan;

namespace {

// Autograd counts the devices once, when the first backward starts its threads.
struct EngineState : torch::autograd::Engine {
  static bool lacks_queues(std::size_t devices) {
    const Engine& engine = get_default_engine();
    return engine.*&EngineState::thread_pool_shared_ &&
           (engine.*&EngineState::device_ready_queues_).size() < devices;
  }
};

// Runs `function(queue, allocator)` without the GIL, with torch's kinds of exception.
template <class Function>
auto on_device(int index, Function function) {
  return torch::wrap_pybind_function_no_gil([&] { return Device::get(index).locked(function); })();
}

void bind_descriptions(py::module_& module) {
  py::enum_<DeviceKind>(module, "DeviceKind")
      .value("discrete", DeviceKind::kDiscrete)
      .value("integrated", DeviceKind::kIntegrated)
      .value("software", DeviceKind::kSoftware);
  py::class_<MatrixShape>(module, "MatrixShape")
      .def(py::init<int, int, int>())
      .def_readonly("m", &MatrixShape::m)
      .def_readonly("n", &MatrixShape::n)
      .def_readonly("k", &MatrixShape::k);
#define FLASH_FIELD(Struct, name) def_readwrite(#name, &Struct::name)
  py::class_<Limits>(module, "Limits")
      .def(py::init())
      .FLASH_FIELD(Limits, kind)
      .FLASH_FIELD(Limits, shared_bytes)
      .FLASH_FIELD(Limits, max_threads)
      .FLASH_FIELD(Limits, subgroup)
      .FLASH_FIELD(Limits, multiprocessors)
      .FLASH_FIELD(Limits, float64)
      .FLASH_FIELD(Limits, float16_matrix)
      .FLASH_FIELD(Limits, bfloat16_matrix);
  py::class_<Tiling>(module, "Tiling")
      .FLASH_FIELD(Tiling, threads)
      .FLASH_FIELD(Tiling, rows)
      .FLASH_FIELD(Tiling, side)
      .FLASH_FIELD(Tiling, chunks)
      .FLASH_FIELD(Tiling, slots)
      .FLASH_FIELD(Tiling, across)
      .FLASH_FIELD(Tiling, matrix)
      .FLASH_FIELD(Tiling, shared_bytes);
  py::class_<Adapter>(module, "Adapter")
      .FLASH_FIELD(Adapter, driver)
      .FLASH_FIELD(Adapter, limits)
      .def_property_readonly("name",
                             [](const Adapter& a) { return std::string(a.properties.deviceName); })
      .def_property_readonly("total_memory", device_memory);
#undef FLASH_FIELD
  module.def("choose_tiling",
             [](const Limits& limits, int dtype, Index rows, Index cols, int results,
                std::optional<std::pair<Index, Index>> resident_widths) {
               return choose_tiling(limits, {DType(dtype), rows, cols, results, resident_widths});
             });
}

}  // namespace

PYBIND11_MODULE(_vulkan, module) {
  using Numbers = std::map<std::string, std::uint64_t>;
  bind_descriptions(module);
  binding::bind_direct_calls(
      module, [](auto call) { return torch::wrap_pybind_function(std::move(call)); });
  module.def("set_folders", [](const std::string& shaders, const std::string& cache) {
    folders = {shaders, cache};
  });
  module.def("adapters", [] { return adapters().usable; });
  module.def("problems", [] { return adapters().problems; });
  module.def("is_too_late", [] { return EngineState::lacks_queues(adapters().usable.size()); });
  module.def("current_device", [] { return int(device::current_device()); });
  module.def("set_device", [](int index) { device::current_device() = index; });
  module.def("finish", torch::wrap_pybind_function_no_gil(Device::finish_all));

  module.def("synchronize", [](int index) {
    on_device(index, [](Queue& queue, Allocator&) { queue.synchronize(); });
  });
  module.def("mark_time", [](int index, bool end) {
    on_device(index, [&](Queue& queue, Allocator&) { queue.mark_time(end); });
  });
  module.def("seconds_between_marks", [](int index) {
    return on_device(index, [](Queue& queue, Allocator&) { return queue.seconds_between_marks(); });
  });
  module.def("empty_cache", torch::wrap_pybind_function_no_gil(
                                [](int index) { Device::get(index).empty_cache(); }));
  module.def("set_memory_limit", [](int index, std::uint64_t bytes) {
    on_device(index, [&](Queue&, Allocator& memory) { memory.statistics.limit = bytes; });
  });
  module.def("reset_peak", [](int index) {
    on_device(index, [](Queue&, Allocator& memory) {
      memory.statistics.peak_allocated = memory.statistics.allocated;
    });
  });
  module.def("statistics", [](int index) {
    return on_device(index, [](Queue& queue, Allocator& allocator) {
      const MemoryStatistics& m = allocator.statistics;
      const QueueCounters& c = queue.counters;
      return Numbers{{"allocated", m.allocated}, {"peak_allocated", m.peak_allocated},
                     {"reserved", m.reserved},   {"dispatches", c.dispatches},
                     {"barriers", c.barriers},   {"submissions", c.submissions},
                     {"uploads", c.uploads},     {"downloads", c.downloads},
                     {"waits", c.waits}};
    });
  });
  module.def("dispatch_counts", torch::wrap_pybind_function_no_gil([](int index) {
               return Device::get(index).dispatch_counts();
             }));
  module.def("fallback_counts", device::fallback_counts);
  // No driver can be asked to lose its device, so tests make the next wait report it.
  module.def("simulate_device_loss", [] {
    vk.WaitForFences = [](VkDevice, std::uint32_t, const VkFence*, VkBool32, std::uint64_t) {
      return VK_ERROR_DEVICE_LOST;
    };
  });
}
