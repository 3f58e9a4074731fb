#include <utility>

#include "vulkan/launch/sums.h"

namespace flash::vulkan {
namespace {

// What becomes of a product. See gpu::MatmulArgs.
struct Results {
  Strided added, product, output, skipped, saved;
  const Epilogue& then;

  Results(const Operand& out, const Epilogue& then)
      : output(out), skipped(Operand(then.residual)), saved(Operand(then.saved)), then(then) {}

  void transpose() {
    for (Strided* each : {&added, &product, &output, &skipped, &saved}) *each = each->transposed();
  }

  int options() const {
    bool wide = true;
    for (const Strided* each : {&added, &product, &output, &skipped, &saved})
      wide &= !*each || each->is_aligned(4);
    return wide * gpu::kWideResults | bool(added) * gpu::kAddend |
           bool(product) * gpu::kKeepsProduct | bool(skipped) * gpu::kResidual |
           (then.activation == Activation::kRelu) * gpu::kRelu |
           (then.activation == Activation::kGelu) * gpu::kGelu |
           (then.backward && saved) * gpu::kBackward | then.draws_bits() * gpu::kDropout;
  }

  gpu::MatmulArgs describe(Launch& launch, Index batch, double alpha, double beta) const {
    const Compute compute = compute_for(output.dtype);
    gpu::MatmulArgs args{};
    args.views[gpu::kAdded] = added.read_by(launch);
    args.views[gpu::kProduct] = product.written_by(launch);
    args.views[gpu::kOutput] = output.written_by(launch);
    args.views[gpu::kSkipped] = skipped.read_by(launch);
    args.views[gpu::kSaved] = saved.read_by(launch);
    args.dropout = vulkan::describe(then.dropout, compute);
    args.alpha = number(compute, alpha);
    args.beta = number(compute, beta);
    args.options = options();
    args.batch = batch;
    args.rows = output.rows;
    args.cols = output.cols;
    return args;
  }
};

void check_sides(std::initializer_list<Index> sides) {
  if (std::max(sides) > INT32_MAX / 2) fail("a matrix on Vulkan must have sides below 2^30");
}

bool by_column(const Strided& factor) {
  return factor.view.row_stride == 1 && (factor.view.col_stride != 1 || factor.cols == 1);
}

// A factor, aligned in the direction in which it already lies.
class Factor {
 public:
  Factor(Device& device, const Strided& given, bool by_column)
      : by_column(by_column), lines(device, by_column ? given.transposed() : given, true) {}

  gpu::View read_by(Launch& launch) const {
    return by_column ? lines.transposed().read_by(launch) : lines.read_by(launch);
  }

  const bool by_column;
  const Aligned lines;
};

// Whether the factor, or the copy that it may get, has lines too far apart for matmul.slang.
bool is_far(const Strided& factor) {
  const Strided lines = by_column(factor) ? factor.transposed() : factor;
  return lines.is_far() || lines.dense_like(nullptr, lines.dtype, lines.rows, lines.cols).is_far();
}

}  // namespace

void epilogue(Device& device, const Epilogue& job) {
  check_sides({job.out.rows, job.out.cols});
  Launch launch(device);
  const Strided input{Operand(job.input)};
  gpu::MatmulArgs args = Results(Operand(job.out), job).describe(launch, 1, 1, 0);
  args.views[gpu::kLeft] = input.read_by(launch);
  args.depth = input.cols;
  args.options |= input.is_aligned(4) * gpu::kWideInput;
  run_epilogue(device, launch, job.out.dtype, args);
}

Index idle_run_bytes(Index rows) { return ceil_div(rows, gpu::kRunRows) * sizeof(int); }

void find_idle_runs(Device& device, const RowSearch& job) {
  Launch launch(device);
  gpu::IdleArgs args{};
  double elements = 0;
  for (int i = 0; const Matrix& matrix : {job.grad, job.factors[0], job.factors[1]}) {
    check_sides({matrix.rows, matrix.cols});
    args.views[i] = Strided(Operand(matrix)).read_by(launch);
    elements += args.cols[i++] = matrix.cols;
  }
  args.rows = job.grad.rows;
  args.idle = launch.writes(job.is_idle);
  launch.run({"idle_runs", flavour_of(compute_for(job.grad.dtype)), {int(job.grad.dtype)}}, args,
             ceil_div(args.rows, gpu::kRunRows), 64.0 * gpu::kRunRows * elements);
}

void matmul(Device& device, const BatchedMatmul& job, const Epilogue& then) {
  // With an epilogue, `job.out` is its input. That is only written if it is kept apart.
  const bool keeps_product = then.out && then.out.data != job.out.layout().data;
  Results results(keeps_product ? Operand(then.out) : job.out, then);
  results.added = Strided(job.addend);
  if (keeps_product) results.product = Strided(job.out);
  Strided given_left(job.left), given_right(job.right);
  const Strided& out = results.output;
  const Index depth = given_left.cols;
  check_sides({out.rows, out.cols, depth});
  if (job.batch * out.rows * out.cols == 0) return;
  // Few columns are the few rows of the transposed product. Dropout's bits would move with them.
  if (out.cols <= kFewRows && out.cols < out.rows && !then.dropout && !job.ends) {
    given_left = std::exchange(given_right, given_left.transposed()).transposed();
    results.transpose();
  }

  const int groups = !job.ends ? 0 : job.groups_terms ? gpu::kGroupsTerms : gpu::kGroupsRows;
  const bool of_terms = groups == gpu::kGroupsTerms;
  const bool far = is_far(given_left) || is_far(given_right);
  if (of_terms && far) fail("a grouped product on Vulkan needs rows that lie under 8 MiB apart");
  const bool is_matvec = (out.rows <= kFewRows || far) && !of_terms;
  // A group may start anywhere, so what it divides has to be the factors' lines.
  const Factor left(device, given_left, groups ? of_terms : !is_matvec && by_column(given_left));
  const Factor right(device, given_right, !of_terms && by_column(given_right));
  const int role = left.by_column * gpu::kLeftByColumn | right.by_column * gpu::kRightByColumn;
  const int skips = !job.idle_runs || is_matvec ? 0
                    : job.runs_are_rows         ? gpu::kSkipsRows
                                                : gpu::kSkipsSteps;
  const SumPlan plan(
      device.limits(), results.options() | skips | groups,
      [&](int options) {
        // The other options wait for the epilogue.
        if (options & gpu::kPartial) options = gpu::kPartial | skips | groups;
        return (is_matvec ? matvec_shader : matmul_shader)(
            device, {out.dtype, role, options, job.batch, out.rows, out.cols, depth});
      },
      [&](const Tiling& t) -> SumPlan::Size {
        // Reading an element of the matrix takes as long as 32 multiply-adds.
        return {job.batch * ceil_div(out.rows, t.rows) * ceil_div(out.cols, t.cols),
                ceil_div(depth, t.side), 1.0 * std::max(t.rows, 32) * t.cols * t.side,
                is_matvec ? 4 : 256 / t.side};
      });
  const Index results_count = groups == gpu::kGroupsRows ? 1 : job.batch;
  const Temporary partials(
      device, plan.is_partial() *
                  partial_bytes(out.dtype, results_count * plan.splits, out.rows, out.cols));

  Launch launch(device);
  gpu::MatmulArgs args = results.describe(launch, job.batch, job.alpha, job.beta);
  args.views[gpu::kLeft] = left.read_by(launch);
  args.views[gpu::kRight] = right.read_by(launch);
  args.partials = launch.writes(partials.data());
  args.idle_runs = launch.reads(job.idle_runs);
  args.ends = launch.reads(job.ends);
  args.depth = depth;
  args.options = plan.options;
  plan.run(launch, args, [] {});
  args.batch = results_count;
  args.options &= ~groups;
  if (plan.is_partial()) run_epilogue(device, launch, out.dtype, args);
}

}  // namespace flash::vulkan
