// How a long sum is shared out between workgroups and dispatches, and put together again.
#pragma once

#include "vulkan/launch/views.h"
#include "vulkan/tiling/tiling.h"

namespace flash::vulkan {

// A shader, and how it gets through a sum. Splits run side by side, to fill the device. Rounds run
// one after the other, so that no dispatch outlasts a watchdog's patience.
class SumPlan {
 public:
  struct Size {
    Index groups, steps;
    double work_per_step;  // in multiply-adds
    Index least_steps;     // that are worth a split
    Index loops_per_step = 1;
    Index most_steps = INT32_MAX;  // in a round, whose sum is rounded by itself
  };

  // Calls `shader_for(options)`, a second time with gpu::kPartial if the sum is not whole, and
  // `size_of(tiling)`.
  template <class ShaderFor, class SizeOf>
  SumPlan(const Limits& limits, int given_options, ShaderFor shader_for, SizeOf size_of)
      : options(given_options), shader(shader_for(options)) {
    divide(limits, size_of(tiling()));
    if (splits == 1 && !has_rounds()) return;
    shader = shader_for(options |= gpu::kPartial);
    divide(limits, size_of(tiling()));
  }

  Tiling tiling() const { return Tiling::of(shader); }
  bool is_partial() const { return options & gpu::kPartial; }
  bool has_rounds() const { return size_.steps > splits * per_round_; }

  // Dispatches each round, and calls `after_each` with `args` still set for it.
  template <class Args, class After>
  void run(Launch& launch, Args& args, After after_each) const {
    const Index steps = ceil_div(size_.steps, splits);
    for (Index first = 0; first == 0 || first < steps; first += per_round_) {
      args.round = {int(splits), int(first), int(per_round_), first + per_round_ >= steps};
      launch.run(shader, args, size_.groups * splits, size_.work_per_step * (per_round_ + 1));
      after_each();
    }
  }

  int options;
  Shader shader;
  Index splits = 1;

 private:
  void divide(const Limits& limits, const Size& size);

  Size size_{};
  Index per_round_ = 1;
};

// The bytes of the partial sums that `count` matrices take.
inline Index partial_bytes(DType dtype, Index count, Index rows, Index cols) {
  return count * rows * round_up(cols, 4) * size_of(compute_type(dtype));
}

// Runs epilogue.slang over `args.batch` matrices.
void run_epilogue(Device& device, Launch& launch, DType dtype, const gpu::MatmulArgs& args);
// These two take matrices that are numbered by slice.
void add_splits(Device& device, const char* partials, Index splits, const Strided& to);
void copy_padded(Device& device, const Strided& from, const Strided& to);

}  // namespace flash::vulkan
