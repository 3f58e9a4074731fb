// What a device reports of itself, and what we know of its kind, as far as shaders depend on it.
#pragma once

#include <optional>

#include "core/matrix.h"

namespace flash::vulkan {

// A cooperative matrix product: (m x k) * (k x n), summed in float32.
struct MatrixShape {
  int m, n, k;
};

// How a subgroup holds a matrix of sums. Its lanes form a grid with `n_lanes` along n, and take
// runs of `m_run` rows and `n_run` columns in turn. See shaders/attention/layout.slang.
struct MatrixLayout {
  int n_lanes, n_run, m_run;
  bool transposed;  // whether attention computes K Q^T in place of Q K^T
  int handover;     // one of gpu::kInPlace and those beside it
};

enum class DeviceKind { kDiscrete, kIntegrated, kSoftware };

// What a shader may take while enough others still run beside it.
struct Budget {
  int registers = 64;           // of 32 bits, for a thread
  int shared_per_thread = 128;  // bytes
};

struct Limits {
  DeviceKind kind = DeviceKind::kDiscrete;
  int shared_bytes = 0, max_threads = 0;
  int subgroup = 0;  // the size that the tiled shaders run with
  int multiprocessors = 0;
  bool float64 = false;
  bool keeps_subnormal_halves = false, rounds_halves_to_nearest = false;
  std::optional<MatrixShape> float16_matrix, bfloat16_matrix;
  std::optional<MatrixLayout> layout;  // without one, attention leaves the matrix units alone

  Budget budget, backward_budget;
  bool turns_tiles = false;  // whether matrices load quickly only along the sum
  // Multiply-adds in float32 that end well before a desktop's watchdog resets the device.
  double work_per_submission = 0;
  // A software driver takes a second to compile each shader, and gains nothing from large tiles.
  bool few_shapes = false;
  // Elementwise operators on up to so many elements take less time than a dispatch of their own.
  int chained_elements = 0;
  // Whether to ask for the statistics of every shader. Only the tiled ones are chosen by them.
  bool inspects_all = false;

  std::optional<MatrixShape> matrix_for(DType dtype) const {
    if (dtype == DType::kFloat16) return float16_matrix;
    return dtype == DType::kBFloat16 ? bfloat16_matrix : std::nullopt;
  }
};

}  // namespace flash::vulkan
