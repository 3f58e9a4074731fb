#include "vulkan/launch/tiled.h"

namespace flash::vulkan {
namespace {

constexpr Index kWidest = 4096;  // one step of a wider head would outlast a round

gpu::Block block_of(const Sequence& s, Index first) {
  return {int(first),        int(s.queries.begin), int(s.queries.end),
          int(s.keys.begin), int(s.keys.end),      int(s.band.origin)};
}

// What all dispatches of a call have in common.
class AttentionCall {
 public:
  AttentionCall(Device& device, const Problem& problem)
      : device(device),
        problem(problem),
        dtype(problem.dtype()),
        wide(compute_type(dtype)),
        seeds_(device, several_seeds(problem)) {
    if (std::max(problem.queries(), problem.keys()) >= kLongest ||
        std::max(problem.key_width(), problem.value_width()) > kWidest) {
      fail("attention on Vulkan takes lengths below 2^28 and widths up to 4096");
    }
  }

  gpu::AttentionArgs describe(Launch& launch) const {
    gpu::AttentionArgs args{};
    args.query = reads(launch, problem.query);
    args.key = reads(launch, problem.key);
    args.value = reads(launch, problem.value);
    for (int m = 0; m < kMasks; ++m) args.masks[m] = reads(launch, problem.masks[m]);
    args.sinks = reads(launch, problem.sinks);
    args.slopes = reads(launch, problem.slopes);
    args.dropout =
        vulkan::describe(problem.dropout, compute_for(dtype), launch.reads(seeds_.data()));
    args.scale = number(compute_for(dtype), problem.scale);
    args.softcap = number(compute_for(dtype), problem.softcap);
    const Band& band = problem.sequences[0].band;
    args.whole = block_of(problem.sequences[0], 0);
    args.left = std::min(band.left, 3 * kLongest);
    args.right = std::min(band.right, 3 * kLongest);
    args.query_step = band.step;
    args.heads = problem.heads;
    args.queries = problem.queries();
    args.keys = problem.keys();
    args.key_width = problem.key_width();
    args.value_width = problem.value_width();
    args.keeps_result = problem.keeps_result();
    args.members = args.splits = 1;
    return args;
  }

  Index longest(bool keys) const {
    Index length = 0;
    for (const Sequence& s : problem.sequences)
      length = std::max(length, (keys ? s.keys : s.queries).size());
    return length;
  }

  // The most steps in which a block of `by_key` owners meets the rows of the other side.
  Index steps(const Tiling& tiling, bool by_key) const {
    const Band& band = problem.sequences[0].band;
    const Index reach =
        band.step == 0 && by_key ? problem.queries() : band.left + band.right + tiling.rows;
    return ceil_div(std::min(longest(!by_key), reach), tiling.side);
  }

  void run_rows(Launch& launch, int operation, const gpu::AttentionArgs& args) const {
    constexpr Index kRowsPerGroup = gpu::kThreads / gpu::kRowLanes;
    launch.run({"attention_rows", flavour_of(compute_for(dtype)), {operation, int(dtype)}}, args,
               ceil_div(problem.heads * problem.queries(), kRowsPerGroup),
               64.0 * kRowsPerGroup * args.splits * (args.value_width + 1));
  }

  Device& device;
  const Problem& problem;
  const DType dtype, wide;

 private:
  static std::vector<std::int64_t> several_seeds(const Problem& problem) {
    std::vector<std::int64_t> seeds;
    const Dropout& dropout = problem.dropout;
    for (Index head = 0; dropout.seed.slices() > 1 && head < problem.heads;
         head += dropout.heads_per_seed) {
      seeds.push_back(*dropout.seed.at(head).row<std::int64_t>(0));
    }
    return seeds;
  }

  Temporary seeds_;
};

// The blocks of queries, or of keys, that workgroups own. Only packed sequences need a table.
class Blocks {
 public:
  Blocks(const AttentionCall& call, const Tiling& tiling, bool by_key)
      : list_(list(call.problem, tiling.rows, by_key)),
        table_(call.device, list_),
        count_(call.problem.sequences.size() > 1 ? std::ssize(list_)
                                                 : ceil_div(call.longest(by_key), tiling.rows)) {}

  Index count() const { return count_; }
  void describe(Launch& launch, gpu::AttentionArgs& args) const {
    args.blocks = launch.reads(table_.data());
    args.block_count = count_;
  }

 private:
  static std::vector<gpu::Block> list(const Problem& problem, Index size, bool by_key) {
    std::vector<gpu::Block> blocks;
    if (problem.sequences.size() == 1) return blocks;
    for (const Sequence& sequence : problem.sequences) {
      const Range own = by_key ? sequence.keys : sequence.queries;
      for (Index first = own.begin; first < own.end; first += size)
        blocks.push_back(block_of(sequence, first));
    }
    // The longest start first.
    std::ranges::stable_sort(blocks, std::greater{}, [by_key](const gpu::Block& b) {
      return by_key ? b.query_end - b.query_begin : b.key_end - b.key_begin;
    });
    return blocks;
  }

  std::vector<gpu::Block> list_;
  Temporary table_;
  Index count_;
};

// Dense partial sums with the same slices as `target`.
gpu::View sums_like(const gpu::View& target, VkDeviceAddress address, Index rows, Index cols) {
  gpu::View view = target;
  view.address = address;
  view.row_stride = cols;
  view.col_stride = 1;
  Index stride = rows * cols;
  for (int a = 0; a < view.axis_count; stride *= view.axes[a++].size) view.axes[a].stride = stride;
  return view;
}

// One role of attention_backward.slang. It has one target, or the keys' and the values'. That of
// the queries also completes `sink_rows`, if given.
void run_backward(const AttentionCall& call, const Gradients& gradients, const char* statistics,
                  int role, std::vector<const Operand*> targets, const Operand& sink_rows = {}) {
  const Problem& problem = call.problem;
  const bool by_key = role != gpu::kQueryGradient, of_mask = role == gpu::kMaskGradient;
  const Index key_width = problem.key_width(), value_width = problem.value_width();
  const Index cols = role == gpu::kQueryGradient ? key_width : std::max(key_width, value_width);
  Tiling tiling = choose_tiling(call.device.limits(), {call.dtype,
                                                       call.longest(by_key),
                                                       of_mask ? std::min<Index>(cols, 32) : cols,
                                                       int(targets.size()),
                                                       {{key_width, value_width}}});
  if (of_mask) tiling.slots = 1;  // the heads that share a mask have keys of their own
  const Blocks blocks(call, tiling, by_key);
  const bool per_query_tile = of_mask && targets[0]->layout().row_stride != 0;

  Launch launch(call.device);
  gpu::AttentionArgs args = call.describe(launch);
  blocks.describe(launch, args);
  args.result_grad = reads(launch, gradients.out);
  args.statistics = launch.reads(statistics);
  args.members = problem.heads / targets[0]->slices();
  args.column_slices = !of_mask         ? tiling.column_slices(cols)
                       : per_query_tile ? ceil_div(problem.queries(), tiling.side)
                                        : 1;
  const Index products =
      ceil_div(key_width + value_width, tiling.side) + 2 + targets.size() * tiling.chunks;
  const Rounds rounds(call.device.limits(), tiling,
                      args.members * (per_query_tile ? 1 : call.steps(tiling, by_key)), products);

  args.targets[1] = writes(launch, sink_rows);
  std::optional<Temporary> sums[2];
  for (std::size_t t = 0; t < targets.size(); ++t) {
    args.sums[t] = args.targets[t] = writes(launch, *targets[t]);
    const Matrix& size = targets[t]->layout();
    if (!rounds.several() || size.dtype == call.wide) continue;
    sums[t].emplace(call.device, targets[t]->slices() * size.rows * size.cols * size_of(call.wide));
    args.sums[t] = sums_like(args.targets[t], launch.writes(sums[t]->data()), size.rows, size.cols);
  }
  rounds.run(launch, tiled_shader("attention_backward", tiling, call.dtype, role), args,
             targets[0]->slices() * blocks.count() * args.column_slices);
}

}  // namespace

void attention_forward(Device& device, const Problem& problem) {
  const AttentionCall call(device, problem);
  const Limits& limits = device.limits();
  const Index queries = problem.queries(), width = problem.value_width();
  const Tiling tiling = choose_tiling(
      limits, {call.dtype, call.longest(false), width, 1, {{problem.key_width(), -1}}});
  const Blocks blocks(call, tiling, false);
  const Index slices = tiling.column_slices(width),
              groups = problem.heads * blocks.count() * slices;
  // With under two workgroups per multiprocessor, the keys are split between more.
  constexpr Index kLeastSteps = 8, kMostSplits = 64;
  const Index steps = call.steps(tiling, false);
  const Index splits = std::clamp<Index>(
      std::min(2 * limits.multiprocessors / groups, steps / kLeastSteps), 1, kMostSplits);
  const Rounds rounds(limits, tiling, ceil_div(steps, splits),
                      ceil_div(problem.key_width(), tiling.side) + 1 + tiling.chunks);
  const Index partials = splits > 1 || rounds.several() ? problem.heads * splits : 0;
  const Temporary sums(device, partials * queries * width * size_of(call.wide));
  const Temporary statistics(device, partials * slices * queries * 2 * size_of(call.wide));

  Launch launch(device);
  gpu::AttentionArgs args = call.describe(launch);
  blocks.describe(launch, args);
  args.result = writes(launch, problem.out);
  args.state = writes(launch, problem.state);
  args.lse = writes(launch, problem.lse);
  args.sums[0] = writes(launch, dense(sums.data(), call.wide, partials, queries, width));
  args.statistics = launch.writes(statistics.data());
  args.column_slices = slices;
  args.splits = splits;
  rounds.run(launch, tiled_shader("attention_forward", tiling, call.dtype), args, groups * splits);
  if (partials > 0) call.run_rows(launch, gpu::kMergeSplits, args);
}

void attention_backward(Device& device, const Problem& problem, const Gradients& gradients,
                        char* sink_rows, char* shift_rows) {
  const AttentionCall call(device, problem);
  const Temporary statistics(device, problem.heads * problem.queries() * 4 * size_of(call.wide));
  Launch launch(device);
  gpu::AttentionArgs args = call.describe(launch);
  args.result = reads(launch, problem.out);
  args.state = reads(launch, problem.state);
  args.result_grad = reads(launch, gradients.out);
  args.lse_grad = reads(launch, gradients.lse);
  args.statistics = launch.writes(statistics.data());
  const Operand sinks = dense(sink_rows, call.wide, problem.heads, problem.queries(), 1);
  args.targets[0] = writes(launch, sinks);
  args.targets[1] =
      writes(launch, dense(shift_rows, call.wide, problem.heads, problem.queries(), 1));
  call.run_rows(launch, gpu::kPrepareBackward, args);

  run_backward(call, gradients, statistics.data(), gpu::kQueryGradient, {&gradients.query}, sinks);
  run_backward(call, gradients, statistics.data(), gpu::kKeyGradients,
               {&gradients.key, &gradients.value});
  for (const Operand& bias : gradients.biases) {
    if (bias && bias.layout().col_stride != 0)
      run_backward(call, gradients, statistics.data(), gpu::kMaskGradient, {&bias});
  }
}

}  // namespace flash::vulkan
