// Chooses the tiled shaders' shapes from what a device reports. See shaders/lib/tile.slang.
#pragma once

#include "vulkan/device_limits.h"

namespace flash::vulkan {

// What a shader needs of its tiles.
struct TileDemand {
  DType dtype;
  Index rows, cols;  // of the result that the workgroups share out
  int results = 1;   // how many of those each one sums at a time
  // The widths of the left factors that attention uses at every step. Empty for a matmul.
  std::optional<std::pair<Index, Index>> resident_widths;
};

struct Tiling {
  int threads, rows, side, chunks, slots, across;
  std::optional<MatrixShape> matrix;
  int shared_bytes;

  Index column_slices(Index cols) const {
    return std::max<Index>(1, ceil_div(cols, chunks * side));
  }
  double multiply_adds() const { return 1.0 * rows * side * side; }  // of one tile product
};

Tiling choose_tiling(const Limits& limits, const TileDemand& demand);

// The most tile products that a workgroup does in one dispatch. On a GPU that keeps a dispatch
// within the watchdog's patience. Lavapipe silently ends a thread's loops after 65,535 iterations.
inline int products_per_round(const Limits& limits) {
  return limits.kind == DeviceKind::kSoftware ? 256 : 8192;
}

}  // namespace flash::vulkan
