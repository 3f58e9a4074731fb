// What a device reports of itself, as far as the choice of shaders depends on it.
#pragma once

#include <optional>

#include "core/matrix.h"

namespace flash::vulkan {

// A cooperative matrix product: (m x k) * (k x n), summed in float32.
struct MatrixShape {
  int m, n, k;
};

enum class DeviceKind { kDiscrete, kIntegrated, kSoftware };

struct Limits {
  DeviceKind kind = DeviceKind::kDiscrete;
  int shared_bytes = 0, max_threads = 0;
  int subgroup = 0;  // the size that the tiled shaders run with
  int multiprocessors = 0;
  bool float64 = false;
  // A software driver takes seconds to compile each tile shape, and gains nothing from large ones.
  bool few_shapes = false;
  std::optional<MatrixShape> float16_matrix, bfloat16_matrix;

  std::optional<MatrixShape> matrix_for(DType dtype) const {
    if (dtype == DType::kFloat16) return float16_matrix;
    return dtype == DType::kBFloat16 ? bfloat16_matrix : std::nullopt;
  }
};

}  // namespace flash::vulkan
