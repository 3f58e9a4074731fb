// Any elementwise operator, over strided and broadcast operands, on one tensor or on many.
#include "lib/dropout.slang"
#include "operators.h"
#ifndef INT64
#include "lib/math.slang"
#endif

[vk::constant_id(0)] const int OPERATOR = 0;
[vk::constant_id(1)] const int RANK = 1;
[vk::constant_id(2)] const int RESULT_TYPE = kFloat32;
[vk::constant_id(3)] const int A_TYPE = kImmediate;
[vk::constant_id(4)] const int B_TYPE = kImmediate;
[vk::constant_id(5)] const int C_TYPE = kImmediate;
[vk::constant_id(6)] const int D_TYPE = kImmediate;

ConstantBuffer<ElementwiseArgs> args;

bool keeps(uint index) {
  const DropoutBits bits = {
      uint4(args.random_keys[0], args.random_keys[1], args.random_keys[2], args.random_keys[3]),
      args.random_threshold};
  return bits.keeps(bits.rowKey(index >> 16) ^ bits.columnKey(index & 0xFFFF));
}

real evaluate(uint index, real a, real b, real c, real d) {
#define FLASH_CASE(name, expression) \
  if (OPERATOR == int(Operator.name)) return real(expression);
  FLASH_ANY_TYPE_OPERATORS(FLASH_CASE)
#ifndef INT64
  FLASH_FLOATING_OPERATORS(FLASH_CASE)
#endif
  return 0;
}

uint offsetOf(int operand, uint index) {
  uint offset = 0;
  [ForceUnroll] for (int dim = 0; dim < kRank; ++dim) {
    if (dim >= RANK) continue;
    offset +=
        (dim + 1 < RANK ? index % args.size[dim] : index) * args.stride[operand * kRank + dim];
    if (dim + 1 < RANK) index /= args.size[dim];
  }
  return offset;
}

real read(ElementwiseSegment segment, int operand, int type, uint index) {
  if (type == kImmediate) return number(segment.operand[operand]);
  return load(segment.operand[operand], offsetOf(operand, index), type);
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint group = dispatch.first_group + id.x;
  FIND_SEGMENT(found, group)
  const ElementwiseSegment segment = args.segments[found];
  for (int k = 0; k < kPerThread; ++k) {
    const uint index = ((group - segment.first_group) * kPerThread + k) * kThreads + thread;
    if (index >= segment.count) break;
    const real result =
        evaluate(index, read(segment, 1, A_TYPE, index), read(segment, 2, B_TYPE, index),
                 read(segment, 3, C_TYPE, index), read(segment, 4, D_TYPE, index));
    store(segment.operand[0], offsetOf(0, index), RESULT_TYPE, result);
  }
}
