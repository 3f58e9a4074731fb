// Calls of our kernels straight from Python. For a small problem, the way through torch's
// dispatcher takes longer than the arithmetic. flash_ext/direct.py says when it may be skipped.
#pragma once

#include <pybind11/pybind11.h>

#include "torch/frame.h"
#include "torch/python_tensors.h"

namespace flash::binding {

// A kernel's results, or None unless its tensors are plain and on this extension's device. With
// `sparing`, those that are not wanted are None.
pybind11::object call_directly(Kernel* kernel, const pybind11::tuple& arguments, bool sparing);

// Whether the attention operator's `arguments` are plain, and a user's query, key, value and mask
// among them are valid as they stand, with no view to be taken.
bool is_ready(const pybind11::tuple& arguments, pybind11::handle enable_gqa);
// Attention's sparing results if `is_ready`, and otherwise None.
pybind11::object attend_if_ready(const pybind11::tuple& arguments, pybind11::handle enable_gqa);

// `guarded(function)` adds what the extension needs around a function, such as its error types.
template <class Guard>
void bind_direct_calls(pybind11::module_& module, Guard guarded) {
  prepare_python_tensors();
  const auto bind = [&](const char* name, Kernel* kernel) {
    module.def(name, guarded([kernel](const pybind11::tuple& arguments, bool sparing) {
                 return call_directly(kernel, arguments, sparing);
               }));
  };
  bind("attention", attention_forward);
  bind("attention_backward", attention_backward);
  bind("linear", linear_forward);
  bind("linear_backward", linear_backward);
  module.def("is_ready", is_ready);
  module.def("attend_if_ready", guarded(attend_if_ready));
}

}  // namespace flash::binding
