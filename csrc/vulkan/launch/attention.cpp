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
  return {Blocks::count(call, t), members * call.tiles(t),
          per_score * std::max(t.rows, 32) * t.side, t.flow == gpu::kDirect ? 2 : 256 / t.side,
          t.flow == gpu::kChunked ? 4 * ceil_div(widths, t.widest) : 2 * t.side / t.part};
}

// For results whose rows only a few workgroups share out, or with `splits` as many that sum them.
void set_lanes(gpu::AttentionArgs& args, Index quads_per_lane, Index splits) {
  args.column_lanes = power_of_two(ceil_div(args.value_width, 4 * quads_per_lane), 1, 32);
  args.split_lanes = power_of_two(ceil_div(splits, 4), 1, gpu::kThreads / args.column_lanes);
}

// One role of attention_backward.slang.
class BackwardPass {
 public:
  BackwardPass(const AttentionCall& call, const Strided& result_grad, const char* statistics)
      : call_(call), result_grad_(result_grad), statistics_(statistics) {}

  // The first target is that of dQ, dK or a mask, and the second that of dV, or the sinks' rows
  // that the queries' pass completes. Returns false, with nothing done, if the role does not fit.
  bool run(int role, const Strided& first, const Strided& second) const {
    const Problem& problem = call_.problem;
    const bool of_mask = role == gpu::kMaskGradient,
               of_sinks = role == gpu::kQueryGradient && second;
    const bool written[] = {role != gpu::kValueGradient && !of_mask,
                            bool(role & gpu::kValueGradient)};
    const Strided* targets[] = {&first, &second};
    const Index owners =
        by_key(role) ? (role == gpu::kValueGradient ? second : first).slices() : problem.heads;
    const Index members = problem.heads / owners;
    int options = call_.options() | of_sinks * gpu::kSinkGradient | gpu::kWideResults;
    for (int i = 0; i < 2; ++i) {
      if (written[i] && !targets[i]->is_aligned(4)) options &= ~gpu::kWideResults;
    }
    const auto shader_for = [&](int bits) {
      return attention_shader(
          call_.device,
          {call_.dtype, role, of_mask ? options : bits, problem.key_width(), problem.value_width(),
           owners, call_.longest(by_key(role)), call_.longest(!by_key(role))});
    };
    if (!shader_for(options)) return false;

    // A mask's workgroups are sliced by queries, if it varies by them, and the others by columns.
    const bool has_one_tile = of_mask && first.view.row_stride != 0;
    const auto slices = [&](const Tiling& t) -> Index {
      if (of_mask) return has_one_tile ? ceil_div(problem.queries(), t.side) : 1;
      return column_slices(t, std::max(written[0] * first.cols, written[1] * second.cols));
    };
    bool fits = true;
    const SumPlan plan(
        call_.device.limits(), options,
        [&](int bits) {
          const auto shader = shader_for(bits);
          fits = shader.has_value();
          return fits ? *shader : *shader_for(options);
        },
        [&](const Tiling& t) {
          SumPlan::Size size = size_of_pass(call_, t, members);
          size.groups *= owners * slices(t);
          if (has_one_tile) size.steps = members;
          if (of_mask || of_sinks) size.least_steps = INT32_MAX;  // splits would add to one place
          return size;
        });
    if (!fits) return false;

    const Blocks blocks(call_, plan.tiling());
    Launch launch(call_.device);
    gpu::AttentionArgs args = call_.describe(launch);
    blocks.describe(launch, args);
    args.views[gpu::kResultGrad] = result_grad_.read_by(launch);
    args.statistics = launch.reads(statistics_);
    args.options = plan.options | gpu::kRagged;
    args.members = members;
    args.column_slices = slices(plan.tiling());
    std::optional<Temporary> partials[2];
    for (int i = 0; i < 2; ++i) {
      const Strided& target = *targets[i];
      args.views[gpu::kTarget + i] = target.written_by(launch);
      if (!written[i] || !plan.is_partial()) continue;
      partials[i].emplace(
          call_.device, partial_bytes(call_.dtype, owners * plan.splits, target.rows, target.cols));
      args.partials[i] = launch.writes(partials[i]->data());
    }
    plan.run(launch, args, [] {});
    for (int i = 0; i < 2; ++i) {
      if (partials[i])
        add_splits(call_.device, partials[i]->data(), plan.splits, targets[i]->by_slice());
    }
    return true;
  }

 private:
  const AttentionCall& call_;
  const Strided& result_grad_;
  const char* statistics_;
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
            device, {call.dtype, gpu::kForward, options, problem.key_width(), width, problem.heads,
                     call.longest(false), call.longest(true),
                     problem.keeps_result() || size_of(call.dtype) > 2});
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
  const Strided sinks = per_query(problem, sink_rows);
  Launch launch(device);
  gpu::AttentionArgs args = call.describe(launch);
  args.views[gpu::kResult] = Strided(problem.out).read_by(launch);
  args.views[gpu::kState] = Strided(problem.state).read_by(launch);
  args.views[gpu::kResultGrad] = result_grad.read_by(launch);
  args.views[gpu::kLseGrad] = Strided(gradients.lse).read_by(launch);
  args.views[gpu::kTarget] = sinks.written_by(launch);
  args.views[gpu::kTarget + 1] = per_query(problem, shift_rows).written_by(launch);
  args.statistics = launch.writes(statistics.data());
  set_lanes(args, 4, 1);
  call.run_rows(launch, gpu::kPrepareBackward, args);

  const BackwardPass pass(call, result_grad, statistics.data());
  const Strided key(gradients.key), value(gradients.value);
  pass.run(gpu::kQueryGradient, Strided(gradients.query), sinks);
  if (problem.keys() == 0) return;
  if (!key || !value || !pass.run(gpu::kKeyGradient | gpu::kValueGradient, key, value)) {
    if (key) pass.run(gpu::kKeyGradient, key, {});
    if (value) pass.run(gpu::kValueGradient, {}, value);
  }
  for (const Operand& bias : gradients.biases) {
    if (bias && bias.layout().col_stride != 0) pass.run(gpu::kMaskGradient, Strided(bias), {});
  }
}

}  // namespace flash::vulkan
