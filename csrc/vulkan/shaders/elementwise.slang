// Any elementwise operator, over strided and broadcast operands.
//
// It is specialised for one operator, on one tensor or on many. With CHAIN it instead reads several
// small steps from its arguments, and each thread takes its element of one after the other.
#include "lib/dropout.slang"
#include "operators.h"

static uint current;  // the link or the segment

#ifdef CHAIN
ConstantBuffer<ChainArgs> args;

#define STEP args.links[current].step
#define SEGMENT args.links[current].segment
#define OPERATOR STEP.op
#define RANK STEP.rank
int typeOf(int operand) { return STEP.types[operand]; }
#else
ConstantBuffer<ElementwiseArgs> args;

#define STEP args.step
#define SEGMENT args.segments[current]
[vk::constant_id(0)] const int OPERATOR = 0;
[vk::constant_id(1)] const int RANK = 1;
[vk::constant_id(2)] const int RESULT_TYPE = kFloat32;
[vk::constant_id(3)] const int A_TYPE = kImmediate;
[vk::constant_id(4)] const int B_TYPE = kImmediate;
[vk::constant_id(5)] const int C_TYPE = kImmediate;
[vk::constant_id(6)] const int D_TYPE = kImmediate;
int typeOf(int operand) {
  if (operand < 2) return operand == 0 ? RESULT_TYPE : A_TYPE;
  return operand == 2 ? B_TYPE : operand == 3 ? C_TYPE : D_TYPE;
}
#endif

Fault* fault() { return (Fault*)STEP.fault; }

#ifdef INT64
#include "lib/integers.slang"
#else
#include "lib/functions.slang"
#endif

static uint offsets[kOperands];  // of the current element

void findOffsets(uint index) {
  [ForceUnroll] for (int operand = 0; operand < kOperands; ++operand) offsets[operand] = 0;
  EACH(dim, RANK) {
    uint coordinate = index;
    if (dim + 1 < RANK) {
      index /= STEP.size[dim];
      coordinate -= index * STEP.size[dim];
    }
    [ForceUnroll] for (int operand = 0; operand < kOperands; ++operand)
      offsets[operand] += coordinate * STEP.stride[operand * kRank + dim];
  }
}

bool keeps(uint index) {
  const DropoutBits bits = {
      uint4(STEP.random_keys[0], STEP.random_keys[1], STEP.random_keys[2], STEP.random_keys[3]),
      STEP.random_threshold};
  return bits.keeps(bits.rowKey(index >> 16) ^ bits.columnKey(index & 0xFFFF));
}

#ifdef INT64
// Where an index leads. It is -1 for one that is ignored or out of range, now or `earlier`.
int64_t located(uint offset, int64_t index, int64_t earlier) {
  if (earlier < 0 || (index == STEP.ignored && index != kNoIndex)) return -1;
  if (index >= STEP.least && index < STEP.bound)
    return offset + earlier + (index < 0 ? index + STEP.bound : index) * STEP.index_stride;
  fault().index = index;
  fault().bound = STEP.bound;
  fault().bad_index = 1;
  return -1;
}

real gathered(int64_t at) { return at < 0 ? real(0) : load(SEGMENT.operand[1], at, typeOf(1)); }
#endif

real evaluate(uint index, real a, real b, real c, real d) {
#define FLASH_CASE(name, expression) \
  case Operator.name: return real(expression);
  switch (Operator(OPERATOR)) {
#if defined(RARE)
    FLASH_RARE_OPERATORS(FLASH_CASE)
#elif defined(INT64)
    FLASH_ANY_TYPE_OPERATORS(FLASH_CASE)
    FLASH_INTEGER_OPERATORS(FLASH_CASE)
#else
    FLASH_ANY_TYPE_OPERATORS(FLASH_CASE)
    FLASH_FLOATING_OPERATORS(FLASH_CASE)
#endif
    default: return 0;
  }
}

real read(int operand) {
  if (typeOf(operand) == kImmediate) return number(SEGMENT.operand[operand]);
  return load(SEGMENT.operand[operand], offsets[operand], typeOf(operand));
}

void moveBits() {
  const int size = sizeOf(typeOf(0));
  const uint64_t from = SEGMENT.operand[1] + uint64_t(offsets[1]) * size;
  const uint64_t to = SEGMENT.operand[0] + uint64_t(offsets[0]) * size;
  if (size == 8) *(uint64_t*)to = *(uint64_t*)from;
  else if (size == 4) *(uint*)to = *(uint*)from;
  else if (size == 2) *(uint16_t*)to = *(uint16_t*)from;
  else *(uint8_t*)to = *(uint8_t*)from;
}

void compute(uint index) {
  findOffsets(index);
  if (OPERATOR == int(Operator.Move)) return moveBits();
  const real b = read(2), c = read(3), result = evaluate(index, read(1), b, c, read(4));
  int64_t at = offsets[0];
#ifdef INT64
  if (OPERATOR == int(Operator.Scatter)) at = located(offsets[0], b, c);
#endif
  if (at >= 0) store(SEGMENT.operand[0], at, typeOf(0), result);
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint group = dispatch.first_group + id.x;
#ifdef CHAIN
  [loop] for (current = 0; current < args.link_count; ++current) {
    if (group * kThreads + thread < SEGMENT.count) compute(group * kThreads + thread);
    // No driver may then move the next step's loads ahead of this one's store. The scope is the
    // workgroup, and the semantics are AcquireRelease and UniformMemory.
    spirv_asm { OpMemoryBarrier $(2u) $(0x48u) };
  }
#else
  FIND_SEGMENT(found, group)
  current = found;
  for (int k = 0; k < kPerThread; ++k) {
    const uint index = ((group - SEGMENT.first_group) * kPerThread + k) * kThreads + thread;
    if (index >= SEGMENT.count) break;
    compute(index);
  }
#endif
}
