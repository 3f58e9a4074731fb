#pragma once

#include "torch/vulkan/common.h"

namespace flash::device {

// Takes torch's slot for an outside device, and registers every kernel.
void install();

// Torch's streams and events, and the profiler's clock.
void install_streams();

}  // namespace flash::device
