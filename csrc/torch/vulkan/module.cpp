// The Vulkan extension's control surface.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

#include "torch/python_call.h"
#include "torch/vulkan/device.h"
#include "torch/vulkan/inspection.h"

namespace py = pybind11;
using namespace flash;
using namespace flash::vulkan;

namespace {

// Autograd counts the devices once, when the first backward starts its threads.
struct EngineState : torch::autograd::Engine {
  static bool has_threads() {
    return bool(get_default_engine().*&EngineState::thread_pool_shared_);
  }
  static bool lacks_queues(std::size_t devices) {
    return has_threads() &&
           (get_default_engine().*&EngineState::device_ready_queues_).size() < devices;
  }
};

// A device's autograd thread lets go of a backward's Python objects only after its caller has gone
// on. Once Python has begun to shut down, that aborts the process. So each thread is first given an
// empty backward, which holds no such object.
void outwait_autograd() {
  if (!EngineState::has_threads() || Device::is_forked()) return;
  const c10::InferenceMode ordinary(false);
  for (int index = 0; index < std::ssize(adapters().usable); ++index) {
    if (!Device::is_open(index)) continue;
    const at::Device where(at::kPrivateUse1, static_cast<at::DeviceIndex>(index));
    const auto nothing = [&] { return at::empty({0}, at::TensorOptions(where)); };
    torch::autograd::backward({nothing().requires_grad_()}, {nothing()});
  }
}

// Runs `function(queue, allocator)` without the GIL, with torch's kinds of exception.
template <class Function>
auto on_device(int index, Function function) {
  return torch::wrap_pybind_function_no_gil([&] { return Device::get(index).locked(function); })();
}

}  // namespace

PYBIND11_MODULE(_vulkan, module) {
  using Numbers = std::map<std::string, std::uint64_t>;
  device::bind_inspection(module);
  binding::bind_python_call(module,
                            [](auto call) { return torch::wrap_pybind_function(std::move(call)); });
  module.def("set_folders", [](const std::string& shaders, const std::string& cache) {
    folders = {shaders, cache};
  });
  module.def("adapters", [] { return adapters().usable; });
  module.def("problems", [] { return adapters().problems; });
  module.def("is_too_late", [] { return EngineState::lacks_queues(adapters().usable.size()); });
  module.def("install", torch::wrap_pybind_function([] { device::install(); }));
  module.def("is_any_open", Device::is_any_open);
  module.def("is_forked", Device::is_forked);
  module.def("current_device", [] { return int(device::current_device()); });
  module.def("set_device", [](int index) { device::current_device() = index; });
  module.def("finish", torch::wrap_pybind_function_no_gil([] {
               Device::finish_all();
               outwait_autograd();
             }));

  module.def("synchronize", [](int index) {
    on_device(index, [](Queue& queue, Allocator&) { queue.synchronize(); });
  });
  module.def("empty_cache", torch::wrap_pybind_function_no_gil(
                                [](int index) { Device::get(index).empty_cache(); }));
  module.def("set_memory_limit", [](int index, std::uint64_t bytes) {
    on_device(index, [&](Queue&, Allocator& memory) { memory.statistics.limit = bytes; });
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
  module.def("fallback_counts", device::fallback_counts);
}
