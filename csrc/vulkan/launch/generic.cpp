// Launches the shaders for elementwise operators, reductions, rows and Adam.
#include <cmath>

#include "vulkan/launch/launch.h"

namespace flash::vulkan {
namespace {

constexpr Index kPerGroup = gpu::kThreads * gpu::kPerThread;

// The threads that share a run of `length` elements, when each should get about `each`.
Index lanes_for(Index length, Index each) {
  return power_of_two(ceil_div(length, each), 1, gpu::kThreads);
}

// Runs `args` on the segments, as many at a time as it holds. `fill` returns a segment's groups.
template <class Args, class Segment, class Fill>
void run_segments(Device& device, const Shader& shader, Args& args,
                  const std::vector<Segment>& segments, double work, Fill fill) {
  for (std::size_t first = 0; first < segments.size(); first += gpu::kSegments) {
    Launch launch(device);
    Index groups = 0;
    args.segment_count = std::min<std::size_t>(gpu::kSegments, segments.size() - first);
    for (std::uint32_t i = 0; i < args.segment_count; ++i) {
      args.segments[i].first_group = groups;
      groups += fill(launch, segments[first + i], args.segments[i]);
    }
    launch.run(shader, args, groups, work,
               offsetof(Args, segments) + args.segment_count * sizeof args.segments[0]);
  }
}

gpu::Step step_of(const Device& device, const Elementwise& job) {
  gpu::Step step{};
  step.fault = device.fault_address();
  step.least = job.lookup.least;
  step.bound = job.lookup.bound;
  step.ignored = job.lookup.ignored;
  step.index_stride = job.lookup.stride;
  step.op = int(job.op);
  step.rank = job.rank;
  std::ranges::copy(job.types, step.types);
  for (int dim = 0; dim < job.rank; ++dim) {
    step.size[dim] = job.sizes[dim];
    for (int i = 0; i < gpu::kOperands; ++i)
      step.stride[i * gpu::kRank + dim] = job.strides[i][dim];
  }
  std::copy_n(job.random.keys(), 4, step.random_keys);
  step.random_threshold = job.random.threshold();
  return step;
}

bool is_small(const Device& device, const Elementwise& job) {
  constexpr std::size_t kMostSegments = 4;
  const auto fits = [&](const auto& each) {
    return each.count <= device.limits().chained_elements;
  };
  return !is_rare(job.op) && job.segments.size() <= kMostSegments &&
         std::ranges::all_of(job.segments, fits);
}

void defer(Device& device, const Elementwise& job, const Elementwise::Segment& segment) {
  if (segment.count == 0) return;
  gpu::Link link{step_of(device, job), {{}, gpu::uint(segment.count), 0}};
  const auto sizes =
      job.rank == 1 ? std::span(&segment.count, 1) : std::span<const Index>(job.sizes, job.rank);
  const int indirect = job.op == gpu::Operator::Gather    ? 1
                       : job.op == gpu::Operator::Scatter ? 0
                                                          : -1;
  SmallVector<Footprint, gpu::kOperands> uses;
  for (int i = 0; i < gpu::kOperands; ++i) {
    std::uint64_t& operand = link.segment.operand[i] = segment.operands[i];
    if (job.types[i] == gpu::kImmediate) continue;
    operand = address_of(reinterpret_cast<void*>(operand));
    uses.push_back(
        {operand, bytes_of_type(job.types[i]), sizes, job.strides[i], i == 0, i == indirect});
  }
  device.defer(flavour_of(job.compute), link, uses);
}

}  // namespace

void elementwise(Device& device, const Elementwise& job) {
  if (is_small(device, job)) {
    for (const auto& segment : job.segments) defer(device, job, segment);
    return;
  }
  Shader shader{"elementwise", flavour_of(job.compute), {int(job.op), job.rank}};
  if (is_rare(job.op)) shader.variant = "_rare";
  std::ranges::copy(job.types, shader.constants.begin() + 2);
  gpu::ElementwiseArgs args;
  args.step = step_of(device, job);
  run_segments(device, shader, args, job.segments, kPerGroup * kWorkPerElement,
               [&](Launch& launch, const auto& from, auto& to) {
                 to.count = from.count;
                 for (int i = 0; i < gpu::kOperands && from.count > 0; ++i) {
                   void* data = reinterpret_cast<void*>(from.operands[i]);
                   to.operand[i] = job.types[i] == gpu::kImmediate ? from.operands[i]
                                   : i == 0                        ? launch.writes(data)
                                                                   : launch.reads(data);
                 }
                 return ceil_div(from.count, kPerGroup);
               });
}

// Long runs are cut into chunks, whose partial results are reduced in turn.
void reduce(Device& device, const Reduction& job) {
  constexpr Index kPerLane = 64, kCoalesced = 32;
  Index longest = 1;
  for (const auto& segment : job.segments) longest = std::max(longest, segment.length);
  const Index most_lanes =
      gpu::kThreads / std::min<Index>(kCoalesced, std::bit_ceil<std::uint64_t>(job.inner));
  const Index lanes = std::min(most_lanes, lanes_for(longest, 8)), chunk = lanes * kPerLane;
  const auto chunks = [&](const auto& segment) {
    return std::max<Index>(1, ceil_div(segment.length, chunk));
  };
  const bool is_last = longest <= chunk;

  Reduction now = job, rest = job;
  const Index bytes_per_chunk = job.outer * job.inner * bytes_of_type(type_of(job.compute));
  Index count = 0;
  for (const auto& segment : job.segments) count += is_last ? 0 : chunks(segment);
  const Temporary partials(device, count * bytes_per_chunk);
  const Temporary positions(device, job.positions ? 8 * count * job.outer * job.inner : 0);
  if (!is_last) {
    now.output_type = rest.input_type = type_of(job.compute);
    rest.input_positions = now.positions = positions.data();
    if (job.how == gpu::kSumOfSquares) rest.how = gpu::kSum;
    char* next = partials.data();
    for (std::size_t i = 0; i < job.segments.size();
         next += rest.segments[i++].length * bytes_per_chunk) {
      rest.segments[i].input = now.segments[i].output = next;
      rest.segments[i].length = chunks(job.segments[i]);
    }
  }

  gpu::ReduceArgs args{number(job.compute, is_last ? job.divisor : 1),
                       0,
                       0,
                       gpu::uint(job.outer),
                       gpu::uint(job.inner),
                       gpu::uint(chunk),
                       gpu::uint(lanes),
                       is_last && job.take_root,
                       0,
                       {}};
  const Shader shader{"reduce",
                      flavour_of(job.compute),
                      {job.how, job.input_type, now.output_type, job.positions != nullptr}};
  const double work = gpu::kThreads * std::min(kPerLane, longest) * kWorkPerElement;
  run_segments(device, shader, args, now.segments, work,
               [&](Launch& launch, const auto& from, auto& to) {
                 args.positions = launch.writes(now.positions);
                 args.input_positions = launch.reads(now.input_positions);
                 to = {launch.reads(from.length ? from.input : nullptr), launch.writes(from.output),
                       gpu::uint(from.length), to.first_group};
                 return ceil_div(job.outer * chunks(from) * job.inner, gpu::kThreads / lanes);
               });
  if (!is_last) reduce(device, rest);
}

void rows(Device& device, const RowOperation& job) {
  Launch launch(device);
  const Index lanes = lanes_for(job.cols, 8), rows_per_group = gpu::kThreads / lanes;
  const auto statistic = [&](char* data) {
    return job.operation == gpu::kLayerNorm ? launch.writes(data) : launch.reads(data);
  };
  const gpu::RowsArgs args{launch.reads(job.input),
                           launch.writes(job.output),
                           launch.reads(job.grad),
                           launch.reads(job.weight),
                           launch.reads(job.bias),
                           statistic(job.mean),
                           statistic(job.inverse_deviation),
                           number(job.compute, job.epsilon),
                           gpu::uint(job.rows),
                           gpu::uint(job.cols),
                           gpu::uint(lanes),
                           0};
  launch.run({"rows", flavour_of(job.compute), {job.operation, job.type, job.parameter_type}}, args,
             ceil_div(job.rows, rows_per_group), 3 * rows_per_group * job.cols * kWorkPerElement);
}

void adam(Device& device, const AdamStep& job) {
  const auto of = [&](double value) { return number(job.compute, value); };
  gpu::AdamArgs args{};
  args.rate = of(job.rate);
  args.epsilon = of(job.epsilon);
  args.decay = of(job.decay);
  for (int moment = 0; moment < 2; ++moment) {
    args.beta[moment] = of(job.beta[moment]);
    args.one_less_beta[moment] = of(1 - job.beta[moment]);
    args.log_beta[moment] = of(std::log(job.beta[moment]));
  }
  args.is_decoupled = job.is_decoupled;
  args.maximizes = job.maximizes;
  const Shader shader{"adam",
                      flavour_of(job.compute),
                      {job.type, bool(job.rate_tensor), bool(job.grad_scale), bool(job.found_inf)}};
  run_segments(device, shader, args, job.segments, 4 * kPerGroup * kWorkPerElement,
               [&](Launch& launch, const auto& from, auto& to) {
                 args.rate_tensor = launch.reads(job.rate_tensor);
                 args.grad_scale = launch.reads(job.grad_scale);
                 args.found_inf = launch.reads(job.found_inf);
                 to.count = from.count;
                 for (int i = 0; i < gpu::kAdamOperands; ++i)
                   to.operand[i] = launch.writes(from.operands[i]);
                 return ceil_div(from.count, kPerGroup);
               });
}

}  // namespace flash::vulkan
