// What the launchers of the tiled shaders share.
#pragma once

#include "vulkan/launch/launch.h"
#include "vulkan/tiling.h"

namespace flash::vulkan {

inline gpu::View view_at(VkDeviceAddress address, const Operand& operand) {
  const Matrix& layout = operand.layout();
  gpu::View view{address, layout.row_stride, layout.col_stride, int(layout.dtype), 0, {}};
  if (operand.axes().size() > gpu::kAxes) {
    fail("on Vulkan, a tensor's strides may cut its leading dimensions into at most " +
         std::to_string(gpu::kAxes) + " runs: make it contiguous");
  }
  for (const auto& [heads_per_step, size, stride] : operand.axes()) {
    view.axes[view.axis_count++] = {gpu::uint(heads_per_step), gpu::uint(size), stride};
  }
  return view;
}

// An empty matrix has no memory to depend on, and the shaders never touch it.
inline char* data_of(const Operand& operand) {
  return operand.layout().rows && operand.layout().cols ? operand.layout().data : nullptr;
}
inline gpu::View reads(Launch& launch, const Operand& operand) {
  return view_at(launch.reads(data_of(operand)), operand);
}
inline gpu::View writes(Launch& launch, const Operand& operand) {
  return view_at(launch.writes(data_of(operand)), operand);
}

// One dense matrix for each of `count` heads.
inline Operand dense(char* data, DType dtype, Index count, Index rows, Index cols) {
  return {{data, dtype, rows, cols, cols, 1},
          std::array{count},
          std::array{rows * cols},
          std::array{count}};
}

// `seeds` is device memory, and needed only if there are several.
inline gpu::DropoutArgs describe(const Dropout& dropout, Compute compute,
                                 VkDeviceAddress seeds = 0) {
  const std::int64_t seed = dropout ? *dropout.seed.at(0).row<std::int64_t>(0) : 0;
  return {seed,
          seeds,
          number(compute, dropout.gain()),
          gpu::uint(dropout.heads_per_seed),
          bool(dropout),
          dropout.bits(0).threshold(),
          int(dropout.first_row),
          int(dropout.first_column),
          0};
}

inline Shader tiled_shader(std::string_view name, const Tiling& tiling, DType dtype, int own = 0,
                           int second_own = 0) {
  const MatrixShape shape = tiling.matrix.value_or(MatrixShape{});
  const std::string_view matrix = dtype == DType::kFloat16 ? "float16_matrix" : "bfloat16_matrix";
  return {name,
          tiling.matrix ? matrix : flavour_of(compute_for(dtype)),
          {tiling.threads, tiling.rows, tiling.side, tiling.chunks, tiling.slots, int(dtype),
           tiling.across, shape.m, shape.n, shape.k, own, second_own},
          true};
}

// Cuts a workgroup's steps, of `products` tile products each, into rounds.
class Rounds {
 public:
  Rounds(const Limits& limits, const Tiling& tiling, Index steps, Index products)
      : steps_(steps),
        per_round_(
            std::clamp<Index>(products_per_round(limits) / products, 1, std::max<Index>(steps, 1))),
        // Matrix units are at least this much faster than the arithmetic that budgets assume.
        work_(tiling.multiply_adds() * (products * per_round_ + 1) / (tiling.matrix ? 4 : 1)) {
    if (steps > INT32_MAX) fail("a sum is too long for Vulkan");
  }

  bool several() const { return steps_ > per_round_; }

  template <class Args>
  void run(Launch& launch, const Shader& shader, Args& args, Index groups) const {
    for (Index first = 0; first == 0 || first < steps_; first += per_round_) {
      args.round = {int(first), int(per_round_), first + per_round_ >= steps_, 0};
      launch.run(shader, args, groups, work_);
    }
  }

 private:
  Index steps_, per_round_;
  double work_;
};

// Positions, and their sums with a window, must fit the shaders' 32-bit integers.
constexpr Index kLongest = 1 << 28;

}  // namespace flash::vulkan
