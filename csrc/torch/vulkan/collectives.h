// torch.distributed's operators return before they have written their results.
#pragma once

#include "torch/vulkan/mirror.h"

namespace flash::device {

// If `result` is the handle of a transfer, replaces it with one that writes `mirror` back once the
// transfer is done, and returns true.
bool write_back_later(const std::shared_ptr<Mirror>& mirror, c10::IValue& result);

}  // namespace flash::device
