#include "vulkan/launch/sums.h"

namespace flash::vulkan {
namespace {

gpu::MatmulArgs plain_epilogue(Launch& launch, const Strided& to) {
  gpu::MatmulArgs args{};
  args.views[gpu::kOutput] = to.written_by(launch);
  args.alpha = args.dropout.gain = number(compute_for(to.dtype), 1);
  args.options = to.is_aligned(4) ? gpu::kWideResults : 0;
  args.batch = to.slices();
  args.rows = to.rows;
  args.cols = to.cols;
  return args;
}

}  // namespace

void SumPlan::divide(const Limits& limits, const Size& size) {
  constexpr Index kMostSplits = 256;
  // Lavapipe silently ends a thread's loops after 65,535 turns in all.
  constexpr Index kSoftwareTurns = 4096;
  if (size.steps > INT32_MAX / 2) fail("a sum is too long for Vulkan");
  size_ = size;
  const Index threads = std::max<Index>(size.groups, 1) * tiling().threads;
  splits = std::clamp<Index>(
      std::min<Index>(384 * limits.multiprocessors / threads, size.steps / size.least_steps), 1,
      kMostSplits);
  // A submission has room for eight workgroups on every multiprocessor.
  double most = limits.work_per_submission / (8 * limits.multiprocessors) /
                (size.work_per_step * shader.cost());
  if (limits.kind == DeviceKind::kSoftware)
    most = std::min<double>(most, kSoftwareTurns / size.loops_per_step);
  most = std::min<double>(most, size.most_steps);
  per_round_ = std::clamp<double>(most, 1, std::max<Index>(ceil_div(size.steps, splits), 1));
}

void run_epilogue(Device& device, Launch& launch, DType dtype, const gpu::MatmulArgs& args) {
  const bool few_shapes = device.limits().few_shapes;
  Tiling t;
  t.type = int(dtype);
  t.options = few_shapes ? gpu::kAnyOptions : args.options;
  t.team = args.cols <= 32 || few_shapes ? 8 : args.rows * Index{args.batch} < 8 ? 256 : 32;
  const Index lines = Index{args.batch} * args.rows;
  if (lines > INT32_MAX) fail("an operation is too large for Vulkan: it has 2^31 rows or more");
  launch.run(t.shader("epilogue"), args,
             ceil_div(lines, gpu::kThreads / t.team) * ceil_div(args.cols, 4 * t.team),
             256.0 * gpu::kThreads * std::max(args.round.splits, 1));
}

void add_splits(Device& device, const char* partials, Index splits, const Strided& to) {
  Launch launch(device);
  gpu::MatmulArgs args = plain_epilogue(launch, to);
  args.partials = launch.reads(partials);
  args.round.splits = splits;
  args.options |= gpu::kPartial;
  run_epilogue(device, launch, to.dtype, args);
}

void copy_padded(Device& device, const Strided& from, const Strided& to) {
  Launch launch(device);
  gpu::MatmulArgs args = plain_epilogue(launch, to);
  args.views[gpu::kLeft] = from.read_by(launch);
  args.depth = from.cols;
  run_epilogue(device, launch, to.dtype, args);
}

}  // namespace flash::vulkan
