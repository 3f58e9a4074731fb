// Gathers rows by index, and adds rows back in a fixed order.
#include "lib/common.slang"

[vk::constant_id(0)] const int OPERATION = kGather;
[vk::constant_id(1)] const int TYPE = kFloat32;
[vk::constant_id(2)] const int INDEX_TYPE = kInt64;

ConstantBuffer<IndexArgs> args;

// -1 for an index that is ignored, or out of range, which the host reports when it next waits.
int64_t indexAt(uint row) {
  const int64_t index =
      INDEX_TYPE == kInt64 ? ((int64_t*)args.index)[row] : int64_t(((int*)args.index)[row]);
  if (args.has_ignored != 0 && index == args.ignored) return -1;
  if (index >= 0 && index < args.bound) return index;
  int64_t* fault = (int64_t*)args.fault;
  fault[0] = 1;
  fault[1] = index;
  fault[2] = args.bound;
  return -1;
}

void gather(uint group, uint thread) {
  const uint64_t element = uint64_t(group) * kThreads + thread, row = element / args.cols;
  if (row >= args.rows) return;
  const int64_t index = indexAt(uint(row));
  const int64_t source =
      int64_t(row) * args.row_step + index * args.index_step + int64_t(element % args.cols);
  store(args.output, int64_t(element), TYPE, index < 0 ? real(0) : load(args.input, source, TYPE));
}

#ifndef INT64
groupshared uint matches[kScatterChunk / 32];  // one bit per row

// The workgroup of an index's first occurrence sums them all, so no two write the same row.
void scatterAdd(uint group, uint thread) {
  const uint row = group % args.rows, col = group / args.rows * kThreads + thread;
  const int64_t index = indexAt(row);
  const uint words = (args.rows + 31) / 32;
  if (thread < words) {
    uint bits = 0;
    for (uint i = 32 * thread; i < min(32 * thread + 32, args.rows); ++i)
      bits |= uint(indexAt(i) == index) << i % 32;
    matches[thread] = bits;
  }
  sync();
  if (index < 0 || col >= args.cols) return;
  real sum = 0;
  for (uint word = 0; word < words; ++word) {
    for (uint bits = matches[word]; bits != 0; bits &= bits - 1) {
      const uint other = 32 * word + firstbitlow(bits);
      if (other < row) return;
      sum += load(args.input, int64_t(other) * args.cols + col, TYPE);
    }
  }
  const int64_t at = index * args.cols + col;
  store(args.output, at, kReal, load(args.output, at, kReal) + sum);
}
#endif

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  if (OPERATION == kGather) gather(dispatch.first_group + id.x, thread);
#ifndef INT64
  else scatterAdd(dispatch.first_group + id.x, thread);
#endif
}
