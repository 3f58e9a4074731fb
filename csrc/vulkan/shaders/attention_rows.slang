// The steps of attention that go row by row: merging split keys, and preparing the backward.
#include "lib/attention_results.slang"
#include "lib/lanes.slang"

[vk::constant_id(0)] const int OPERATION = kMergeSplits;
[vk::constant_id(1)] const int TYPE = kFloat32;

ConstantBuffer<AttentionArgs> args;

void mergeSplits(uint head, int row, int lane) {
  real maximum = kLowest, sum = 0;
  for (int split = 0; split < args.splits; ++split)
    maximum = larger(maximum, splitStatistics(args, head, split, 0, row)[0]);
  for (int split = 0; split < args.splits; ++split) {
    real* statistics = splitStatistics(args, head, split, 0, row);
    sum += statistics[1] * exponential(statistics[0] - maximum);
  }
  const real factor = finishRow(args, head, row, maximum, sum, lane == 0);
  for (int col = 4 * lane; col < args.value_width; col += 4 * kRowLanes) {
    real4 values = 0;
    for (int split = 0; split < args.splits; ++split) {
      const real weight = exponential(splitStatistics(args, head, split, 0, row)[0] - maximum);
      values += weight * splitSums(args, head, split, args.queries).quad(row, col);
    }
    writeResult(args, head, TYPE, args.queries, row, col, values * factor);
  }
}

// delta = dO . O less the logsumexp's gradient. The targets, if present, get each row's gradient
// of its sink, and of a number added to all its scores. See csrc/cpu/bias_gradient.h.
void prepareBackward(uint head, int row, uint thread, bool isRow) {
  const Matrix grad = matrixOf(args.result_grad, head, args.queries, args.value_width, TYPE);
  real delta = 0;
  for (int col = 4 * (thread % kRowLanes); isRow && col < args.value_width; col += 4 * kRowLanes) {
    const real4 result =
        args.keeps_result != 0
            ? unroundedResult(args, head, args.queries).quad(row, col)
            : matrixOf(args.result, head, args.queries, args.value_width, TYPE).quad(row, col);
    delta += dot(result, grad.quad(row, col));
  }
  delta = combineLanes(kSum, delta, thread, kRowLanes, 1);
  if (!isRow || thread % kRowLanes != 0) return;

  const Matrix state = matrixOf(args.state, head, args.queries, 2, kReal);
  const real maximum = state.get(row, 0), sum = state.get(row, 1),
             inverse = sum == 0 ? real(0) : 1 / sum;
  real lseGrad = 0;
  if (args.lse_grad.address != 0 && inverse != 0)
    lseGrad = matrixOf(args.lse_grad, head, args.queries, 1, kReal).get(row, 0);
  delta -= lseGrad;
  const real weight = args.sinks.address != 0 ? sinkWeight(args, head, row, maximum, inverse) : 0;
  const real sinkGrad = args.sinks.address != 0 ? -weight * delta : 0;
  ((real4*)args.statistics)[int64_t(head) * args.queries + row] =
      real4(maximum, inverse, delta, lseGrad);
  // The queries' pass adds the rest of the correction for delta's rounding.
  const real corrected = sinkGrad - weight * (sinkGrad - lseGrad);
  if (args.targets[0].address != 0)
    matrixOf(args.targets[0], head, args.queries, 1, kReal).set(row, 0, corrected);
  if (args.targets[1].address != 0)
    matrixOf(args.targets[1], head, args.queries, 1, kReal).set(row, 0, lseGrad - sinkGrad);
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint64_t index =
      uint64_t(dispatch.first_group + id.x) * (kThreads / kRowLanes) + thread / kRowLanes;
  const uint head = uint(index / args.queries);
  const int row = int(index % args.queries);
  if (OPERATION == kPrepareBackward) prepareBackward(head, row, thread, head < args.heads);
  else if (head < args.heads) mergeSplits(head, row, thread % kRowLanes);
}
