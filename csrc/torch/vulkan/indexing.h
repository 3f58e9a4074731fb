#pragma once

#include "torch/vulkan/common.h"

namespace flash::device {

// out[i][j] = source[i * row_step + index[i] * index_step + j], or 0 where the index is `ignored`.
// `source` is dense, and each index must lie below `bound`.
Tensor gather(const Tensor& source, const Tensor& index, Index cols, Index bound, Index row_step,
              Index index_step, std::optional<Index> ignored = {});

}  // namespace flash::device
