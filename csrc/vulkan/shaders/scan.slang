// Running sums and products. See ScanArgs.
#include "lib/lanes.slang"

[vk::constant_id(0)] const int HOW = kSum;
[vk::constant_id(1)] const int INPUT_TYPE = kFloat32;
[vk::constant_id(2)] const int OUTPUT_TYPE = kFloat32;
[vk::constant_id(3)] const int TOTALS_TYPE = kFloat32;

ConstantBuffer<ScanArgs> args;

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint item = (dispatch.first_group + id.x) * kThreads + thread;
  const uint chunks = (args.length + kScanChunk - 1) / kScanChunk;
  const uint outer = item / args.inner / chunks, first = item / args.inner % chunks * kScanChunk;
  if (outer >= args.outer) return;

  real value = neutral(HOW);
  if (args.output != 0 && first > 0) value = load(args.totals, item - args.inner, TOTALS_TYPE);
  for (uint i = first; i < min(first + kScanChunk, args.length); ++i) {
    const uint at = (outer * args.length + i) * args.inner + item % args.inner;
    value = combine(HOW, value, load(args.input, at, INPUT_TYPE));
    if (args.output != 0) store(args.output, at, OUTPUT_TYPE, value);
  }
  if (args.output == 0) store(args.totals, item, TOTALS_TYPE, value);
}
