// The shapes of matmul.slang and matvec.slang.
#include <tuple>

#include "vulkan/tiling/tiling.h"

namespace flash::vulkan {
namespace {

Tiling begun(const Limits& limits, const MatmulDemand& demand) {
  Tiling t;
  t.type = int(demand.dtype);
  t.role = demand.role;
  t.options = limits.few_shapes ? gpu::kAnyOptions : demand.options;
  t.subgroup = limits.subgroup;
  return t;
}

// Fills in what follows from the choices.
Tiling completed_matmul(Tiling t) {
  t.threads = t.rows / t.team_rows * (t.cols / t.team_cols) * t.team;
  t.part = t.uses_matrices() ? t.side : 8;
  t.shared = t.pieces = 0;
  for (const auto& [size, along_sum] : {std::pair(t.rows, !(t.role & gpu::kLeftByColumn)),
                                        std::pair(t.cols, !!(t.role & gpu::kRightByColumn))}) {
    const int lines = along_sum ? size : t.side, width = along_sum ? t.side : size;
    t.shared += t.buffers * t.slots(lines, width, t.turns && !along_sum);
    t.pieces = std::max(t.pieces, t.pieces_of(lines, width, t.turns && !along_sum));
  }
  if (t.uses_matrices())
    t.shared = std::max(t.shared, t.threads / t.subgroup * gpu::drainSlots(t.m, t.n));
  return t;
}

// An estimate, fitted to what Mesa's compilers report for AMD's, NVIDIA's and Apple's chips.
int matmul_registers(const Tiling& t) {
  const int sums = t.team_rows * t.team_cols / t.team;
  const int in_flight = 5 * ceil_div((t.rows + t.cols) * t.side, t.piece() * t.threads);
  const int factors = t.uses_matrices() ? (t.team_cols + t.m) * t.k / t.team : 4 * t.team_cols + 16;
  const bool turned = t.turns && t.role != gpu::kRightByColumn;
  return t.words() * (sums + in_flight + factors) + (turned ? 16 : 8);
}

// `wanted` has as its rows and columns the most that are useful.
std::optional<Tiling> best_matmul_shape(const Limits& limits, const Tiling& wanted, Budget budget) {
  const bool matrices = wanted.uses_matrices();
  // Larger blocks read less global memory for each product, and larger teams less shared memory.
  const auto merit = [&](const Tiling& t) {
    const bool leaves_room = t.shared * t.slot_bytes() <= budget.shared_per_thread * t.threads;
    return std::tuple(leaves_room, std::min(t.rows * t.cols, 128 * 128),
                      std::min(t.threads / t.subgroup, 4), t.team_rows * t.team_cols,
                      -t.rows * t.cols, -(t.rows + t.cols), -(t.team_rows + t.team_cols),
                      t.team_rows, std::min(t.side, matrices ? 32 : 16), t.buffers, t.side, t.rows);
  };
  const int least = matrices ? 16 : 4, most = matrices ? 2 * wanted.subgroup : 8;
  const int longest = matrices && !limits.few_shapes ? 64 : 16;
  std::optional<Tiling> best;
  Tiling t = wanted;
  for (t.rows = 16; t.rows <= wanted.rows; t.rows *= 2)
    for (t.cols = 16; t.cols <= wanted.cols; t.cols *= 2)
      for (t.team_rows = least; t.team_rows <= std::min(t.rows, most); t.team_rows *= 2)
        for (t.team_cols = least; t.team_cols <= std::min(t.cols, most); t.team_cols *= 2)
          for (t.side = matrices ? 16 : 8; t.side <= longest; t.side *= 2)
            for (t.buffers = 1; t.buffers <= 2; ++t.buffers) {
              const Tiling shape = completed_matmul(t);
              const bool fits = shape.threads >= limits.subgroup &&
                                shape.threads <= std::min(limits.max_threads, 256) &&
                                shape.shared * shape.slot_bytes() <= limits.shared_bytes &&
                                matmul_registers(shape) <= budget.registers;
              if (fits && (!best || merit(shape) > merit(*best))) best = shape;
            }
  return best;
}

template <class Best>
Shader chosen(Device& device, std::string_view name, const Tiling& wanted, Best best) {
  const auto candidates = [&] {
    std::vector<Shader> list;
    // Where nothing fits the budget, the smallest shape has to spill.
    for (int registers = device.limits().budget.registers; list.empty(); registers += 16) {
      if (registers > 4096) fail("no tile shape fits this Vulkan device");
      add_step_downs(list, name, [&](int percent) { return best(registers * percent / 100); });
    }
    return list;
  };
  return *device.choose(wanted.shader(name), candidates).shader;
}

}  // namespace

Shader matmul_shader(Device& device, const MatmulDemand& demand) {
  const Limits& limits = device.limits();
  Tiling t = begun(limits, demand);
  t.team = 1;
  if (const auto matrix = limits.matrix_for(demand.dtype)) {
    t.use(*matrix);
    t.team = t.subgroup;
    t.turns = limits.turns_tiles;
  }
  // The smallest plain block still has a thread for every lane.
  const int least = t.uses_matrices() ? 16 : t.subgroup > 64 ? 64 : 32;
  t.rows = power_of_two(demand.rows, least, 256);
  t.cols = power_of_two(demand.cols, least, 128);
  // A long sum fills the device by being split, and a short one through smaller blocks.
  const auto groups = [&] {
    return demand.batch * ceil_div(demand.rows, t.rows) * ceil_div(demand.cols, t.cols) *
           ceil_div(demand.depth, 1024);
  };
  while (std::max(t.rows, t.cols) > 64 && groups() < limits.multiprocessors)
    (t.rows > t.cols ? t.rows : t.cols) /= 2;
  if (limits.few_shapes) t.rows = t.cols = t.uses_matrices() ? 32 : 64;
  return chosen(device, "matmul", t, [&](int registers) {
    return best_matmul_shape(limits, t, {registers, limits.budget.shared_per_thread});
  });
}

Shader matvec_shader(Device& device, const MatmulDemand& demand) {
  const Limits& limits = device.limits();
  Tiling t = begun(limits, demand);
  const bool along_sum = t.role & gpu::kRightByColumn;
  // Across the sum, eight lanes read one line of the cache.
  t.team = along_sum ? t.subgroup : std::max(t.subgroup / 8, 1);
  if (along_sum && !limits.few_shapes)
    t.team = power_of_two(ceil_div(demand.depth, t.piece()), 4, t.subgroup);
  t.team_cols = along_sum ? 4 : t.piece();
  t.threads = std::max(t.subgroup, 64);
  t.cols = t.threads / t.team * t.team_cols;
  t.part = t.team * t.piece();
  t.rows = limits.few_shapes && demand.rows > 1 ? 4 : power_of_two(demand.rows, 1, kFewRows);
  return chosen(device, "matvec", t, [&](int registers) -> std::optional<Tiling> {
    const int loads = along_sum ? t.team_cols : t.piece();
    for (Tiling shape = t; shape.rows > 0; shape.rows /= 2) {
      for (int at_once = 8 / loads; at_once > 0; --at_once) {
        shape.side = at_once * t.part;
        const int held = shape.rows * t.team_cols + at_once * 4 * (loads + shape.rows) +
                         (shape.rows > 1) * loads * t.piece();
        if (t.words() * held + 20 <= registers) return shape;
      }
    }
    return std::nullopt;
  });
}

}  // namespace flash::vulkan
