#include "vulkan/launch/attention.h"

#include "vulkan/launch/attention_call.h"

namespace flash::vulkan {
namespace {

// The workgroups side by side that cover a result's columns.
Index column_slices(const Tiling& t, Index width) {
  return t.flow == gpu::kChunked ? std::max<Index>(ceil_div(width, t.widest), 1) : 1;
}

// What one owner's blocks have to do, if `members` heads share them.
SumPlan::Size size_of_pass(const AttentionCall& call, const Tiling& t, Index members) {
  const Index widths = std::max<Index>(call.problem.key_width() + call.problem.value_width(),
                                       t.key_width + t.value_width);
  // Decoding takes as long as reading its keys, and a score's exponential as 64 multiply-adds.
  const double per_score = widths * (t.role == gpu::kForward ? 1 : 2) + 64;
  const Index loops =
      t.flow == gpu::kChunked ? 4 * ceil_div(widths, t.widest) : 2 * t.side / t.part;
  // A second attempt takes the streamed rows one by one.
  const Index guarded_loops =
      call.problem.may_hide() * (loops + t.side * (t.uses_matrices() ? t.widest / t.k : 1) / 6);
  return {Blocks::count(call, t), members * call.tiles(t),
          per_score * std::max(t.rows, 32) * t.side, t.flow == gpu::kDirect ? 2 : 256 / t.side,
          loops + guarded_loops};
}

// For results whose rows only a few workgroups share out, or with `splits` as many that sum them.
void set_lanes(gpu::AttentionArgs& args, Index quads_per_lane, Index splits) {
  args.column_lanes = power_of_two(ceil_div(args.value_width, 4 * quads_per_lane), 1, 32);
  args.split_lanes = power_of_two(ceil_div(splits, 4), 1, gpu::kThreads / args.column_lanes);
}

// What each pass of a backward reads besides the problem.
struct Upstream {
  Strided result_grad, lse_grad;
  const char *statistics, *busy;
};

// One role of attention_backward.slang.
class BackwardPass {
 public:
  // The first target is that of dQ, dK or a mask, and the second that of dV, or the sinks' rows
  // that the queries' pass completes.
  BackwardPass(const AttentionCall& call, int role, const Strided& first, const Strided& second,
               int options = 0)
      : call_(call),
        role_(role),
        targets_{first, second},
        written_{role != gpu::kValueGradient && !of_mask(), bool(role & gpu::kValueGradient)},
        owners_(by_key(role) ? targets_[role == gpu::kValueGradient].slices() : call.problem.heads),
        options_(options | call.options() | of_sinks() * gpu::kSinkGradient | gpu::kWideResults) {
    for (int i = 0; i < 2; ++i) {
      if (written_[i] && !targets_[i].is_aligned(4)) options_ &= ~gpu::kWideResults;
    }
  }

  // Only dK and dV together can be too much for the registers.
  bool fits() const { return choose(options_).shader && !choose(make_plan().options).spills; }

  void run(const Upstream& upstream) const {
    const SumPlan plan = make_plan();
    const Tiling t = plan.tiling();
    const Blocks blocks(call_, t);
    Launch launch(call_.device);
    gpu::AttentionArgs args = call_.describe(launch);
    blocks.describe(launch, args);
    args.views[gpu::kResultGrad] = upstream.result_grad.read_by(launch);
    args.views[gpu::kLseGrad] = upstream.lse_grad.read_by(launch);
    args.statistics = launch.reads(upstream.statistics);
    args.busy = launch.reads(upstream.busy);
    if (options_ & gpu::kWeights)
      args.dropout.gain = number(compute_for(call_.dtype), call_.problem.dropout.gain() / laps(t));
    args.options = plan.options | gpu::kRagged;
    args.members = laps(t);
    args.column_slices = slices(t);
    std::optional<Temporary> partials[2];
    for (int i = 0; i < 2; ++i) {
      const Strided& target = targets_[i];
      args.views[gpu::kTarget + i] = target.written_by(launch);
      if (!plan.is_partial() || !(written_[i] || corrects_offset(t))) continue;
      partials[i].emplace(
          call_.device,
          written_[i] ? partial_bytes(call_.dtype, owners_ * plan.splits, target.rows, target.cols)
                      : partial_bytes(call_.dtype, size(t).groups, t.rows, 4));
      args.partials[i] = launch.writes(partials[i]->data());
    }
    plan.run(launch, args, [] {});
    for (int i = 0; i < 2; ++i) {
      if (written_[i] && partials[i])
        add_splits(call_.device, partials[i]->data(), plan.splits, targets_[i].by_slice());
    }
  }

 private:
  bool of_mask() const { return role_ == gpu::kMaskGradient; }
  bool of_sinks() const { return role_ == gpu::kQueryGradient && targets_[1]; }
  bool has_one_tile() const { return of_mask() && targets_[0].view.row_stride != 0; }
  bool corrects_offset(const Tiling& t) const {
    return role_ == gpu::kQueryGradient && t.uses_matrices();
  }
  // How often a workgroup goes through the tiles: once for each head that shares its target.
  Index laps(const Tiling& t) const {
    return corrects_offset(t) ? 2 : call_.problem.heads / owners_;
  }

  SumPlan make_plan() const {
    return {call_.device.limits(), options_, [&](int options) { return *choose(options).shader; },
            [&](const Tiling& t) { return size(t); }};
  }

  Pipelines::Choice choose(int options) const {
    const Problem& problem = call_.problem;
    return attention_shader(
        call_.device, {call_.dtype, role_, of_mask() ? options_ : options, problem.key_width(),
                       problem.value_width(), owners_, call_.problem.longest(by_key(role_)),
                       call_.problem.longest(!by_key(role_)), true, call_.lookups()});
  }

  // A mask's workgroups are sliced by queries, if it varies by them, and the others by columns.
  Index slices(const Tiling& t) const {
    if (of_mask()) return has_one_tile() ? ceil_div(call_.problem.queries(), t.side) : 1;
    return column_slices(t,
                         std::max(written_[0] * targets_[0].cols, written_[1] * targets_[1].cols));
  }

  SumPlan::Size size(const Tiling& t) const {
    SumPlan::Size size = size_of_pass(call_, t, laps(t));
    size.groups *= owners_ * slices(t);
    if (has_one_tile()) size.steps = laps(t);
    // Torch sums a few rows in many lanes at once, which errs less than one long sum does.
    if (role_ == gpu::kQueryGradient && call_.problem.longest(false) <= kFewRows &&
        size_of(call_.dtype) > 2)
      size.most_steps = std::max<Index>(128 / t.side, size.steps / 16);
    // Splits would add to one place, or know only part of a row's sum.
    if (of_mask() || of_sinks() || corrects_offset(t)) size.least_steps = INT32_MAX;
    return size;
  }

  const AttentionCall& call_;
  int role_;
  Strided targets_[2];
  bool written_[2];
  Index owners_;
  int options_;
};

// A number for each head and query.
Strided per_query(const Problem& problem, char* data) {
  const Index heads = problem.heads, queries = problem.queries();
  return Strided({{data, compute_type(problem.dtype()), queries, 1, 1, 1},
                  std::array{heads},
                  std::array{queries},
                  std::array{heads}});
}

}  // namespace

void attention_forward(Device& device, const Problem& problem) {
  const AttentionCall call(device, problem);
  const Index width = problem.value_width();
  const SumPlan plan(
      device.limits(), call.options() | call.result_options(),
      [&](int options) {
        return *attention_shader(
                    device, {call.dtype, gpu::kForward, options, problem.key_width(), width,
                             problem.heads, problem.longest(false), problem.longest(true),
                             problem.keeps_result() || problem.weights || size_of(call.dtype) > 2,
                             call.lookups()})
                    .shader;
      },
      [&](const Tiling& t) {
        SumPlan::Size size = size_of_pass(call, t, 1);
        size.groups *= problem.heads * column_slices(t, width);
        return size;
      });
  const Index slots = plan.is_partial() ? plan.splits + plan.has_rounds() : 0;
  const Temporary partials(
      device, partial_bytes(call.dtype, problem.heads * slots, problem.queries(), width + 4));
  const Blocks blocks(call, plan.tiling());

  Launch launch(device);
  gpu::AttentionArgs args = call.describe(launch);
  blocks.describe(launch, args);
  args.views[gpu::kResult] = Strided(problem.out).written_by(launch);
  args.views[gpu::kState] = Strided(problem.state).written_by(launch);
  args.views[gpu::kLse] = Strided(problem.lse).written_by(launch);
  args.partials[0] = launch.writes(partials.data());
  args.options = plan.options | gpu::kRagged;
  args.column_slices = column_slices(plan.tiling(), width);
  args.slots = slots;
  set_lanes(args, 1, plan.splits);
  plan.run(launch, args, [&] {
    if (plan.is_partial()) call.run_rows(launch, gpu::kMergeSplits, args);
  });
}

void attention_backward(Device& device, const Problem& problem, const Gradients& gradients,
                        char* sink_rows, char* shift_rows) {
  const AttentionCall call(device, problem);
  const Aligned result_grad(device, Strided(gradients.out), false);
  const Temporary statistics(device,
                             partial_bytes(call.dtype, problem.heads, problem.queries(), 4));
  const Strided sinks = per_query(problem, sink_rows), lse_grad(gradients.lse);
  Launch launch(device);
  gpu::AttentionArgs args = call.describe(launch);
  args.views[gpu::kResult] = Strided(problem.out).read_by(launch);
  args.views[gpu::kState] = Strided(problem.state).read_by(launch);
  args.views[gpu::kResultGrad] = result_grad.read_by(launch);
  args.views[gpu::kLseGrad] = lse_grad.read_by(launch);
  args.views[gpu::kTarget] = sinks.written_by(launch);
  args.views[gpu::kTarget + 1] = per_query(problem, shift_rows).written_by(launch);
  args.statistics = launch.writes(statistics.data());
  set_lanes(args, 4, 1);
  // With more queries than these, lavapipe would end the search early.
  const bool searches = problem.queries() > 2 * gpu::kRunRows && problem.queries() <= 1 << 23;
  const Temporary busy(device, searches * problem.heads * 2 * sizeof(int));
  args.busy = launch.writes(busy.data());
  call.run_rows(launch, gpu::kPrepareBackward, args);
  if (searches) call.run_rows(launch, gpu::kFindBusy, args);

  const auto run = [&](int role, const Strided& first, const Strided& second) {
    BackwardPass(call, role, first, second)
        .run({result_grad, lse_grad, statistics.data(), busy.data()});
  };
  const Strided key(gradients.key), value(gradients.value);
  run(gpu::kQueryGradient, Strided(gradients.query), sinks);
  if (problem.keys() == 0) return;
  constexpr int kBoth = gpu::kKeyGradient | gpu::kValueGradient;
  if (key && value && BackwardPass(call, kBoth, key, value).fits()) {
    run(kBoth, key, value);
  } else {
    if (key) run(gpu::kKeyGradient, key, {});
    if (value) run(gpu::kValueGradient, {}, value);
  }
  for (const Operand& bias : gradients.biases) {
    if (bias && bias.layout().col_stride != 0) run(gpu::kMaskGradient, Strided(bias), {});
  }
}

void attention_weights(Device& device, Problem problem) {
  // The backward's shader stages two operands of each side, though the second is not used here.
  problem.value = problem.key;
  const AttentionCall call(device, problem);
  const Aligned stand_in(device, Strided(problem.query), false);
  const Temporary statistics(device,
                             partial_bytes(call.dtype, problem.heads, problem.queries(), 4));
  Launch launch(device);
  gpu::AttentionArgs args = call.describe(launch);
  args.views[gpu::kState] = Strided(problem.state).read_by(launch);
  args.statistics = launch.writes(statistics.data());
  args.value_width = 0;
  set_lanes(args, 4, 1);
  call.run_rows(launch, gpu::kPrepareBackward, args);
  BackwardPass(call, gpu::kMaskGradient, Strided(problem.weights), {}, gpu::kWeights)
      .run({stand_in, {}, statistics.data(), nullptr});
}

}  // namespace flash::vulkan
