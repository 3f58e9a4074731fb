#include "vulkan/launch/tiled.h"

namespace flash::vulkan {
namespace {

gpu::EpilogueArgs describe(Launch& launch, const Epilogue& job, const Operand& out) {
  const Matrix& size = out.layout();
  if (std::max(size.rows, size.cols) > INT32_MAX / 2)
    fail("a matrix on Vulkan must have sides below 2^30");
  gpu::EpilogueArgs args{{},
                         writes(launch, out),
                         reads(launch, Operand(job.residual)),
                         reads(launch, Operand(job.saved)),
                         vulkan::describe(job.dropout, compute_for(size.dtype)),
                         int(job.activation),
                         job.backward,
                         int(size.rows),
                         int(size.cols)};
  args.dropout.enabled = job.draws_bits();
  return args;
}

bool by_column(const Operand& factor) {
  return factor.layout().row_stride == 1 && factor.layout().col_stride != 1;
}

}  // namespace

void epilogue(Device& device, const Epilogue& job) {
  Launch launch(device);
  gpu::EpilogueArgs args = describe(launch, job, Operand(job.out));
  args.input = reads(launch, Operand(job.input));
  const Index groups = ceil_div(job.out.rows * ceil_div(job.out.cols, 4), gpu::kThreads);
  launch.run({"epilogue", flavour_of(compute_for(job.out.dtype)), {int(job.out.dtype)}}, args,
             groups, 256.0 * gpu::kThreads);
}

void matmul(Device& device, const BatchedMatmul& job, const Epilogue& then) {
  const DType dtype = job.out.layout().dtype, wide = compute_type(dtype);
  const Index rows = job.out.layout().rows, cols = job.out.layout().cols,
              depth = job.left.layout().cols;
  if (depth > INT32_MAX / 2) fail("a matrix on Vulkan must have sides below 2^30");
  const auto groups = [&](const Tiling& t) {
    return job.batch * ceil_div(rows, t.rows) * t.column_slices(cols);
  };
  if (job.batch * rows * cols == 0) return;
  // The depth is stepped by a tile's side too, which narrow results must not make tiny.
  Tiling tiling = choose_tiling(device.limits(), {dtype, rows, std::max<Index>(cols, 32), 1, {}});
  if (groups(tiling) < device.limits().multiprocessors && tiling.rows > 64) {
    tiling = choose_tiling(device.limits(), {dtype, 64, std::max<Index>(cols, 32), 1, {}});
  }
  const Rounds rounds(device.limits(), tiling, ceil_div(depth, tiling.side), tiling.chunks);
  const Temporary sums(device, rounds.several() ? job.batch * rows * cols * size_of(wide) : 0);

  // With an epilogue, `job.out` is its input. That is only written if it is kept apart.
  const bool keeps_product = then.out && then.out.data != job.out.layout().data;
  Launch launch(device);
  gpu::MatmulArgs args{reads(launch, job.left),
                       reads(launch, job.right),
                       reads(launch, job.addend),
                       writes(launch, dense(sums.data(), wide, job.batch, rows, cols)),
                       describe(launch, then, keeps_product ? Operand(then.out) : job.out),
                       number(compute_for(dtype), job.alpha),
                       number(compute_for(dtype), job.beta),
                       {},
                       int(depth),
                       0};
  if (keeps_product) args.epilogue.input = writes(launch, job.out);
  rounds.run(launch,
             tiled_shader("matmul", tiling, dtype, by_column(job.left), by_column(job.right)), args,
             groups(tiling));
}

}  // namespace flash::vulkan
