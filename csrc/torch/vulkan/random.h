// Random numbers. A Vulkan generator is a CPU generator, so a seed gives the CPU's numbers.
#pragma once

#include "torch/vulkan/common.h"

namespace flash::device {

// It shares its state with torch's default CPU generator, on every device.
const at::Generator& default_generator();
at::Generator new_generator(c10::DeviceIndex index);

// The CPU generator inside one of ours. Any other comes back as it is.
at::Generator on_host(const at::Generator& generator);

// A kernel that has torch make the numbers on the CPU, and uploads them. That needs no wait.
void make_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace flash::device
