// Combines the rows that have one key, in a fixed order and without atomics. See AccumulateArgs.
#include "lib/lanes.slang"

[vk::constant_id(0)] const int HOW = kSum;
[vk::constant_id(1)] const int VALUE_TYPE = kFloat32;
[vk::constant_id(2)] const int TARGET_TYPE = kFloat32;
[vk::constant_id(3)] const int CARRY_TYPE = kFloat32;

ConstantBuffer<AccumulateArgs> args;

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint item = (dispatch.first_group + id.x) * kThreads + thread;
  const uint row = item / args.cols, col = item % args.cols, chunk = row / kRunChunk;
  if (row >= args.count) return;
  int64_t* keys = (int64_t*)args.keys;
  const int64_t key = keys[row];
  bool startsRun = true;
  if (row > 0) startsRun = keys[row - 1] != key;
  const bool startsChunk = row % kRunChunk == 0;
  if (startsChunk && col == 0 && args.carries != 0)
    ((int64_t*)args.carry_keys)[chunk] = startsRun ? -1 : key;
  if (key < 0 || !(startsRun || startsChunk)) return;

  const int64_t at = key * args.cols + col;
  real value = startsRun ? load(args.target, at, TARGET_TYPE) : neutral(HOW);
  for (uint i = row; i < min((chunk + 1) * kRunChunk, args.count); ++i) {
    if (keys[i] != key) break;
    const int64_t from = args.order == 0 ? int64_t(i) : ((int64_t*)args.order)[i];
    value = combine(HOW, value, load(args.values, from * args.cols + col, VALUE_TYPE));
  }
  if (startsRun) store(args.target, at, TARGET_TYPE, value);
  else store(args.carries, chunk * args.cols + col, CARRY_TYPE, value);
}
