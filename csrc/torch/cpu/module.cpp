// The extension's control surface. Importing it also registers the operators' CPU kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/processor.h"
#include "torch/cpu/products.h"
#include "torch/python_call.h"

namespace py = pybind11;
using namespace flash;

PYBIND11_MODULE(_C, module) {
  binding::bind_python_call(module, std::identity{});
  module.def("supported_isas", cpu::supported_isas);
  module.def("select_isa", cpu::select_isa);
  module.def("selected_isa", [] { return cpu::selected_isa().name; });
  module.def("is_amd", cpu::is_amd);
  using binding::OwnProduct;
  py::enum_<OwnProduct>(module, "OwnProduct")
      .value("never", OwnProduct::kNever)
      .value("for_few_rows", OwnProduct::kForFewRows)
      .value("unless_thin", OwnProduct::kUnlessThin)
      .value("always", OwnProduct::kAlways);
  module.def(
      "use_own_product",
      [](OwnProduct float32, OwnProduct bfloat16, OwnProduct float16) {
        binding::use_own_product(DType::kFloat32, float32);
        binding::use_own_product(DType::kBFloat16, bfloat16);
        binding::use_own_product(DType::kFloat16, float16);
      },
      py::arg("float32"), py::arg("bfloat16"), py::arg("float16"));
  module.def("idle_rows_left_out", [] { return cpu::counters().idle_rows.load(); });
  module.def("products_run", [] { return cpu::counters().products.load(); });
  module.def("bundled_calls", [] { return cpu::counters().bundled_calls.load(); });
  module.def("paired_calls", [] { return cpu::counters().paired_calls.load(); });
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
