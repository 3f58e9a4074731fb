// The extension's control surface. Importing it also registers the operators' CPU kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/kernels.h"

namespace py = pybind11;
using namespace flash;

PYBIND11_MODULE(_C, module) {
  module.def("supported_isas", cpu::supported_isas);
  module.def("select_isa", cpu::select_isa);
  module.def("selected_isa", cpu::selected_isa);
  module.def("scores_computed", [] { return cpu::counters().scores.load(); });
  module.def("workers_started", [] { return cpu::counters().workers.load(); });
  module.def(
      "multiply_adds",
      [](double operations, bool float64) {
        return cpu::kernels().multiply_adds(operations,
                                            float64 ? DType::kFloat64 : DType::kFloat32);
      },
      py::call_guard<py::gil_scoped_release>());
}
