// Converts between Python's tensor objects and the stable ABI's tensors. Callers hold the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "torch/tensors.h"

namespace flash::binding {

// Called once, as the extension loads.
void prepare_python_tensors();

// The tensor behind an object that is exactly a Tensor or a Parameter, and whose memory holds its
// values as its strides say. Any other is for torch's dispatcher.
OptionalTensor plain_tensor(pybind11::handle object);

// Only for use once `plain_tensor` has given a tensor.
pybind11::object to_python(const TorchTensor& tensor);

}  // namespace flash::binding
