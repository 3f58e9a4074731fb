#pragma once

#include <pybind11/pybind11.h>

namespace flash::device {

// Binds the descriptions of devices and of their compiled shaders, and the hooks that tests use.
void bind_inspection(pybind11::module_& module);

}  // namespace flash::device
