#include "vulkan/tiling.h"

#include <bit>
#include <tuple>

#include "vulkan/errors.h"

namespace flash::vulkan {
namespace {

// On NVIDIA and AMD a thread can have about 256 registers, and a workgroup 65,536. A quarter is
// left for addresses and indices.
int tile_registers(int threads) { return std::min(256, 65536 / threads) * 3 / 4; }

int shared_bytes(const Tiling& tiling, DType dtype) {
  const int real = size_of(compute_type(dtype)), spilled_row = (tiling.side + 4) * real;
  const int tile_row = tiling.matrix ? (tiling.side + 8) * 2 : spilled_row;
  const int per_line = 2 * tiling.rows * real + tiling.side * (4 * real + 4) + 64;
  return (tiling.slots * tiling.rows + tiling.side) * tile_row + tiling.rows * spilled_row +
         per_line;
}

// Whether the threads divide the tile as the shaders assume.
bool divides(const Tiling& tiling, const Limits& limits) {
  const int sharers = tiling.threads / tiling.rows, quads = tiling.side / 4;
  if (tiling.threads < limits.subgroup || tiling.threads > limits.max_threads) return false;
  if (sharers < 1 || sharers > quads || sharers > limits.subgroup) return false;
  if (!tiling.matrix) return tiling.threads / tiling.across <= tiling.rows;
  return tiling.rows >= tiling.side &&
         tiling.rows / (tiling.threads / limits.subgroup) >= tiling.matrix->m;
}

// Completes a shape with as many accumulators and resident tiles as fit, if any do.
std::optional<Tiling> fit(Tiling tiling, const Limits& limits, const TileDemand& demand) {
  const bool attention = demand.resident_widths.has_value();
  const int per_tile =
      tiling.rows * tiling.side / tiling.threads * size_of(compute_type(demand.dtype)) / 4;
  // Scores, their bias and gradient, and the factors on their way in take registers too.
  const int spare =
      tile_registers(tiling.threads) / std::max(per_tile, 1) - (attention ? 2 + demand.results : 1);
  if (!divides(tiling, limits) || spare < demand.results) return std::nullopt;
  const Index most = attention ? (limits.few_shapes ? 4 : 8) : tiling.rows / tiling.side;
  const Index wanted =
      limits.few_shapes ? most : std::min(ceil_div(demand.cols, tiling.side), most);
  tiling.chunks = std::clamp<Index>(wanted, 1, spare / demand.results);
  if (attention) {
    const auto tiles = [&](Index width) {
      return width < 0 ? 0 : std::max<Index>(1, ceil_div(width, tiling.side));
    };
    tiling.slots = 1 + tiles(demand.resident_widths->first) + tiles(demand.resident_widths->second);
    if (limits.few_shapes) tiling.slots = tiling.slots <= 1 + 2 * most ? 1 + 2 * most : 1;
    if (shared_bytes(tiling, demand.dtype) > limits.shared_bytes) tiling.slots = 1;
  }
  tiling.shared_bytes = shared_bytes(tiling, demand.dtype);
  return tiling.shared_bytes <= limits.shared_bytes ? std::optional(tiling) : std::nullopt;
}

}  // namespace

Tiling choose_tiling(const Limits& limits, const TileDemand& demand) {
  const auto matrix = limits.matrix_for(demand.dtype);
  const bool attention = demand.resident_widths.has_value();
  const Index tallest = limits.few_shapes
                            ? 32
                            : std::clamp<Index>(std::bit_ceil<std::uint64_t>(demand.rows), 16, 128);
  const Index widest =
      limits.few_shapes
          ? 16
          : std::clamp<Index>(std::bit_ceil<std::uint64_t>(demand.cols), 16, matrix ? 64 : 32);
  // Slicing attention's columns repeats its scores, so avoiding that comes first. Then larger
  // tiles read less memory per product, and fewer threads less shared memory.
  const auto merit = [&](const Tiling& t) {
    const Index slices = attention && !limits.few_shapes ? t.column_slices(demand.cols) : 0;
    return std::tuple(-std::max<Index>(t.rows - tallest, 0), -slices,
                      t.rows * t.side * (attention ? 1 : t.chunks), t.side, t.slots > 1, t.chunks,
                      -t.threads);
  };
  std::optional<Tiling> best;
  for (int side = widest; side >= 16; side /= 2) {
    for (int rows = 128; rows >= 16; rows /= 2) {
      for (int threads = 16; threads <= 512; threads *= 2) {
        const int across = matrix ? limits.subgroup : side / 4;
        const auto tiling = fit({threads, rows, side, 1, 1, across, matrix, 0}, limits, demand);
        if (tiling && (!best || merit(*tiling) > merit(*best))) best = tiling;
      }
    }
  }
  if (!best) fail("no tile shape fits this Vulkan device");
  return *best;
}

}  // namespace flash::vulkan
