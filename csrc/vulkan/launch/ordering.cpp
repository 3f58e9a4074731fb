// Launches the shaders that depend on an order: running sums, sorting, and what builds on sorting.
#include "vulkan/launch/launch.h"

namespace flash::vulkan {
namespace {

// Runs a shader that has a thread for each item, which loads about so many numbers.
template <class Args>
void run_threads(Launch& launch, const Shader& shader, const Args& args, Index items, Index loads) {
  launch.run(shader, args, ceil_div(items, gpu::kThreads), gpu::kThreads * loads * kWorkPerElement);
}

// One round of a merge sort. `positions` are those of `rows`, and null at first.
void merge(Device& device, const Lines& rows, const char* positions, Index run, bool descending,
           Index keep, char* to_values, char* to_positions) {
  const Index ways = std::max<Index>(32 / run, 4), merged = run * ways;
  const Index groups = ceil_div(rows.length, merged), kept = std::min(merged, keep);
  Lines next = rows;
  next.length = (groups - 1) * kept + std::min(kept, rows.length - (groups - 1) * merged);
  const Index count = groups > 1 ? rows.outer * next.length : 0;
  const Temporary next_values(device, count * bytes_of_type(rows.type));
  const Temporary next_positions(device, count * 8);
  next.data = next_values.data();

  Launch launch(device);
  const gpu::SortArgs args{launch.reads(rows.data),
                           launch.reads(positions),
                           0,
                           launch.writes(count ? next_values.data() : to_values),
                           launch.writes(count ? next_positions.data() : to_positions),
                           gpu::uint(rows.outer),
                           gpu::uint(rows.length),
                           gpu::uint(next.length),
                           gpu::uint(run),
                           gpu::uint(ways),
                           gpu::uint(kept),
                           descending,
                           0};
  run_threads(launch, {"sort", flavour_of(rows.compute), {gpu::kMerge, rows.type}}, args,
              rows.outer * rows.length, ways * std::bit_width<std::uint64_t>(run));
  if (count)
    merge(device, next, next_positions.data(), kept, descending, keep, to_values, to_positions);
}

}  // namespace

void scan(Device& device, int how, const Lines& input, char* output, int output_type) {
  const int wide = type_of(input.compute);
  const Index chunks = ceil_div(input.length, gpu::kScanChunk);
  const Index items = input.outer * chunks * input.inner;
  const Temporary totals(device, chunks > 1 ? items * bytes_of_type(wide) : 0);
  const auto run = [&](char* to) {
    Launch launch(device);
    const gpu::ScanArgs args{launch.reads(input.data),
                             launch.writes(to),
                             launch.writes(totals.data()),
                             gpu::uint(input.outer),
                             gpu::uint(input.length),
                             gpu::uint(input.inner),
                             0};
    run_threads(launch, {"scan", flavour_of(input.compute), {how, input.type, output_type, wide}},
                args, items, gpu::kScanChunk);
  };
  if (chunks > 1) {
    run(nullptr);
    scan(device, how, {input.compute, wide, totals.data(), input.outer, chunks, input.inner},
         totals.data(), wide);
  }
  run(output);
}

void sort(Device& device, const Lines& rows, bool descending, Index keep, char* values,
          char* positions) {
  if (rows.outer * keep > 0) merge(device, rows, nullptr, 1, descending, keep, values, positions);
}

void search(Device& device, const Lines& sorted, const Lines& inputs, bool after_equals,
            char* positions) {
  Launch launch(device);
  gpu::SortArgs args{};
  args.input = launch.reads(inputs.data);
  args.sorted = launch.reads(sorted.data);
  args.positions = launch.writes(positions);
  args.rows = sorted.outer;
  args.length = sorted.length;
  args.width = inputs.length;
  args.after_equals = after_equals;
  run_threads(launch, {"sort", flavour_of(sorted.compute), {gpu::kSearch, sorted.type}}, args,
              inputs.outer * inputs.length, 32);
}

// The carries are sorted by key too, and are taken in the same way.
void accumulate(Device& device, int how, const char* keys, const char* order, const Lines& values,
                char* target, int target_type) {
  const int wide = type_of(values.compute);
  const Index carried =
      values.length > gpu::kRunChunk ? ceil_div(values.length, gpu::kRunChunk) : 0;
  const Temporary carry_keys(device, carried * 8);
  const Temporary carries(device, carried * values.inner * bytes_of_type(wide));
  Launch launch(device);
  const gpu::AccumulateArgs args{launch.reads(keys),
                                 launch.reads(order),
                                 launch.reads(values.data),
                                 launch.writes(target),
                                 launch.writes(carry_keys.data()),
                                 launch.writes(carries.data()),
                                 gpu::uint(values.length),
                                 gpu::uint(values.inner)};
  run_threads(launch,
              {"accumulate", flavour_of(values.compute), {how, values.type, target_type, wide}},
              args, values.length * values.inner, 8);
  if (carried == 0) return;
  accumulate(device, how, carry_keys.data(), nullptr,
             {values.compute, wide, carries.data(), 1, carried, values.inner}, target, target_type);
}

}  // namespace flash::vulkan
