// What a shader finds wrong with its input. The host learns of it when it next waits.
#pragma once

#include <string>

#include "vulkan/shaders/interface.h"

namespace flash::vulkan {

// The number under which a shader can report this message.
std::int64_t fault_number(const std::string& message);

// Raises the fault, if there is one, and clears it.
void report(gpu::Fault& fault);

}  // namespace flash::vulkan
