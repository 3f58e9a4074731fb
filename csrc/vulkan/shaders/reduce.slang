// Sums, products, norms and extremes along one dimension, a chunk at a time, of one tensor or many.
#include "lib/lanes.slang"
#ifndef INT64
#include "lib/math.slang"
#endif

[vk::constant_id(0)] const int HOW = kSum;
[vk::constant_id(1)] const int INPUT_TYPE = kFloat32;
[vk::constant_id(2)] const int OUTPUT_TYPE = kFloat32;
[vk::constant_id(3)] const int WITH_POSITIONS = 0;

ConstantBuffer<ReduceArgs> args;

static const uint kNowhere = 0xFFFFFFFF;
groupshared uint firstPositions[kThreads];

bool isSame(real a, real b) { return a == b || (isNan(a) && isNan(b)); }

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint group = dispatch.first_group + id.x;
  FIND_SEGMENT(found, group)
  const ReduceSegment segment = args.segments[found];
  // Neighbouring threads read neighbouring elements, whichever dimension is innermost.
  const uint outputs = kThreads / args.lanes, spacing = args.inner == 1 ? 1 : outputs;
  const uint lane = thread / spacing % args.lanes;
  const uint output = (group - segment.first_group) * outputs +
                      (args.inner == 1 ? thread / args.lanes : thread % outputs);
  const uint chunks = max(1u, (segment.length + args.chunk - 1) / args.chunk);
  const uint outer = output / args.inner / chunks;
  const uint first = output / args.inner % chunks * args.chunk;
  const uint end = outer < args.outer ? min(first + args.chunk, segment.length) : 0;
  const int64_t start = int64_t(outer) * segment.length * args.inner + output % args.inner;

  real value = neutral(HOW);
  uint position = kNowhere;
  for (uint i = first + lane; i < end; i += args.lanes) {
    const int64_t at = start + int64_t(i) * args.inner;
    const real x = load(segment.input, at, INPUT_TYPE), before = value;
    const bool unsigned = HOW == kSumOfMagnitudes || HOW == kMaxMagnitude;
    value = combine(HOW, value, HOW == kSumOfSquares ? x * x : unsigned&& x < 0 ? -x : x);
    if (WITH_POSITIONS != 0 && (position == kNowhere || !isSame(value, before)))
      position = args.input_positions == 0 ? i : uint(((int64_t*)args.input_positions)[at]);
  }
  const real own = value;
  const uint leader = thread - lane * spacing;
  if (WITH_POSITIONS != 0) firstPositions[thread] = kNowhere;
  value = combineLanes(HOW, value, thread, args.lanes, spacing);
  if (WITH_POSITIONS != 0) {
    if (isSame(own, value)) InterlockedMin(firstPositions[leader], position);
    sync();
    if (lane == 0 && outer < args.outer)
      ((int64_t*)args.positions)[output] = firstPositions[leader];
  }
#ifndef INT64
  value = divide(args.take_root != 0 ? sqrt(value) : value, number(args.divisor));
#endif
  if (lane == 0 && outer < args.outer) store(segment.output, int64_t(output), OUTPUT_TYPE, value);
}
