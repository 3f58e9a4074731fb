// Launches the shaders that are not tiled.
#include "vulkan/launch/launch.h"

namespace flash::vulkan {
namespace {

// Moving an element through memory takes about as long as this many multiply-adds.
constexpr double kWorkPerElement = 64;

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

gpu::IndexArgs describe(Launch& launch, const Indexing& job) {
  return {launch.reads(job.input),
          launch.writes(job.output),
          launch.reads(job.index),
          launch.fault_address(),
          job.row_step,
          job.index_step,
          job.bound,
          job.ignored.value_or(0),
          gpu::uint(job.rows),
          gpu::uint(job.cols),
          job.ignored.has_value(),
          0};
}

}  // namespace

void elementwise(Device& device, const Elementwise& job) {
  Shader shader{"elementwise", flavour_of(job.compute), {int(job.op), job.rank}};
  std::ranges::copy(job.types, shader.constants.begin() + 2);
  gpu::ElementwiseArgs args;
  for (int dim = 0; dim < job.rank; ++dim) {
    args.size[dim] = job.sizes[dim];
    for (int i = 0; i < gpu::kOperands; ++i)
      args.stride[i * gpu::kRank + dim] = job.strides[i][dim];
  }
  std::copy_n(job.random.keys(), 4, args.random_keys);
  args.random_threshold = job.random.threshold();
  constexpr Index kPerGroup = gpu::kThreads * gpu::kPerThread;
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
  const Index bytes_per_chunk = job.outer * job.inner * (job.compute == Compute::kFloat32 ? 4 : 8);
  Index bytes = 0;
  for (const auto& segment : job.segments) bytes += is_last ? 0 : chunks(segment) * bytes_per_chunk;
  const Temporary partials(device, bytes);
  if (!is_last) {
    now.output_type = rest.input_type =
        job.compute == Compute::kInt64 ? gpu::kInt64 : type_of(job.compute);
    if (job.how == gpu::kSumOfSquares) rest.how = gpu::kSum;
    char* next = partials.data();
    for (std::size_t i = 0; i < job.segments.size();
         next += rest.segments[i++].length * bytes_per_chunk) {
      rest.segments[i].input = now.segments[i].output = next;
      rest.segments[i].length = chunks(job.segments[i]);
    }
  }

  gpu::ReduceArgs args{number(job.compute, is_last ? job.divisor : 1),
                       gpu::uint(job.outer),
                       gpu::uint(job.inner),
                       gpu::uint(chunk),
                       gpu::uint(lanes),
                       is_last && job.take_root,
                       0,
                       {}};
  const Shader shader{
      "reduce", flavour_of(job.compute), {job.how, job.input_type, now.output_type}};
  const double work = gpu::kThreads * std::min(kPerLane, longest) * kWorkPerElement;
  run_segments(device, shader, args, now.segments, work,
               [&](Launch& launch, const auto& from, auto& to) {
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

void gather(Device& device, const Indexing& job) {
  Launch launch(device);
  launch.run({"index", flavour_of(job.compute), {gpu::kGather, job.type, job.index_type}},
             describe(launch, job), ceil_div(job.rows * job.cols, gpu::kThreads),
             gpu::kThreads * kWorkPerElement);
}

// A workgroup compares its index with all others of its chunk, so chunks keep the time linear.
void scatter_add(Device& device, const Indexing& job) {
  const Shader shader{
      "index", flavour_of(job.compute), {gpu::kScatterAdd, job.type, job.index_type}};
  for (Index first = 0; first < job.rows; first += gpu::kScatterChunk) {
    Indexing chunk = job;
    chunk.rows = std::min<Index>(gpu::kScatterChunk, job.rows - first);
    chunk.input += first * job.cols * size_of(DType(job.type));
    chunk.index += first * (job.index_type == gpu::kInt64 ? 8 : 4);
    Launch launch(device);
    launch.run(shader, describe(launch, chunk), chunk.rows * ceil_div(job.cols, gpu::kThreads),
               chunk.rows * kWorkPerElement);
  }
}

}  // namespace flash::vulkan
