// Chooses the tiled shaders' shapes, from a device's limits and from what its compiler reports.
#pragma once

#include <bit>

#include "vulkan/launch/launch.h"
#include "vulkan/shaders/tiled_interface.h"

namespace flash::vulkan {

// The constants of one tiled shader.
struct Tiling {
#define FLASH_FIELD(number, name, field) int field = 0;
  FLASH_TILE_CONSTANTS(FLASH_FIELD)
#undef FLASH_FIELD

  static Tiling of(const Shader& shader) { return std::bit_cast<Tiling>(shader.constants); }
  Shader shader(std::string_view name) const;

  DType dtype() const { return DType(type); }
  int piece() const { return gpu::pieceOf(type); }
  int words() const { return size_of(compute_type(dtype())) / 4; }  // registers for one sum
  bool uses_matrices() const { return m > 0; }
  void use(MatrixShape shape) { m = shape.m, n = shape.n, k = shape.k; }
  void use(MatrixLayout layout);

  // The shared memory of a tile, in slots, and how many pieces of it a thread carries.
  int slots(int lines, int width, bool turned) const;
  int pieces_of(int lines, int width, bool turned) const;
  int slot_bytes() const { return uses_matrices() ? 16 : 16 * words(); }
};

// The best shape within the budget of registers, and then smaller ones for a compiler that spills
// all the same. `best(percent)` returns an optional Tiling that takes so much of the budget.
template <class Best>
void add_step_downs(std::vector<Shader>& list, std::string_view name, Best best) {
  for (const int percent : {100, 88, 76, 64, 50}) {
    const std::optional<Tiling> tiling = best(percent);
    if (tiling && (list.empty() || list.back() != tiling->shader(name)))
      list.push_back(tiling->shader(name));
  }
}

struct AttentionDemand {
  DType dtype;
  int role, options;
  Index key_width, value_width;
  Index owners, own_rows, streamed_rows;
  bool feeds_backward = true;  // which then needs the same scores, to the last bit
  int lookups = 0;
};

// Gives no shader only for dK and dV together, if they do not fit the registers.
Pipelines::Choice attention_shader(Device& device, const AttentionDemand& demand);

struct MatmulDemand {
  DType dtype;
  int role, options;
  Index batch, rows, cols, depth;
};

Shader matmul_shader(Device& device, const MatmulDemand& demand);

constexpr Index kFewRows = 8;  // for which matvec.slang and direct attention are the faster
Shader matvec_shader(Device& device, const MatmulDemand& demand);

}  // namespace flash::vulkan
