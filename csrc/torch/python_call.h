// Calls of our kernels straight from Python. For a small problem, the way through torch's
// dispatcher takes longer than the arithmetic. flash_ext/_ops/dispatch.py says when it is skipped.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

#include "arguments.h"
#include "torch/python_tensors.h"

namespace flash::binding {

// An operator's results, or None unless its tensors are plain and on this extension's device.
// Results that are not wanted are None too.
pybind11::object call_from_python(std::string_view name, const pybind11::tuple& arguments);

// `guarded(function)` adds what the extension needs around a function, such as its error types.
template <class Guard>
void bind_python_call(pybind11::module_& module, Guard guarded) {
  prepare_python_tensors();
  module.def("call", guarded(call_from_python));
  module.def("argument_names", [] {
    pybind11::list names;
    for (const char* name : kArgumentNames) names.append(name);
    return names;
  });
}

}  // namespace flash::binding
