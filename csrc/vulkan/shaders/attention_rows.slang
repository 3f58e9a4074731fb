// The steps of attention that go row by row: merging split keys, and preparing the backward.
#include "tiled_interface.h"

ConstantBuffer<AttentionArgs> args;

#include "attention/results.slang"
#include "lib/lanes.slang"

static uint thread;

real overSplits(int how, real value) {
  return combineLanes(how, value, thread, args.split_lanes, args.column_lanes);
}

// Into the result, or until the last round into the slot after the splits'.
void mergeSplits(uint head, int row, bool isRow) {
  const int firstSlot = thread / args.column_lanes % args.split_lanes;
  const int slots = args.round.splits + (args.round.first_step > 0 ? 1 : 0);
  const bool isLast = args.round.is_last != 0, writes = isRow && firstSlot == 0;
#define EACH_SLOT for (int slot = firstSlot; slot < slots; slot += args.split_lanes)
#define STATISTICS partialResult(head, slot).quad(row, statisticsColumn())
  real maximum = kLowest, sum = 0;
  EACH_SLOT maximum = larger(maximum, STATISTICS.x);
  maximum = overSplits(kMax, maximum);
  EACH_SLOT sum += STATISTICS.y * exponential(strictDifference(STATISTICS.x, maximum));
  sum = overSplits(kSum, sum);

  const bool leads = writes && thread % args.column_lanes == 0;
  const real factor = isLast ? RowFinisher(head).finish(row, maximum, sum, leads) : real(1);
  const Matrix carried = partialResult(head, args.round.splits);
  const Result result = Result(head, args.queries, int2(0));
  for (int first = 0; first < args.value_width; first += 4 * args.column_lanes) {
    const int col = first + 4 * (thread % args.column_lanes);
    real4 values = 0;
    EACH_SLOT {
      const real weight = exponential(strictDifference(STATISTICS.x, maximum));
      values += weight * partialResult(head, slot).quad(row, col);
    }
    [ForceUnroll] for (int k = 0; k < 4; ++k)
      values[k] = overSplits(kSum, values[k]);
    if (writes && isLast) result.write(row, col, values * factor);
    else if (writes && col < args.value_width) carried.setQuad(row, col, values);
  }
  if (leads && !isLast) carried.setQuad(row, statisticsColumn(), real4(maximum, sum, 0, 0));
}

// delta = dO . O less the logsumexp's gradient. The targets, if present, get each row's gradient
// of its sink, and of a number added to all its scores. See csrc/cpu/bias_gradient.h.
void prepareBackward(uint head, int row, bool isRow) {
  const Matrix grad = matrixOf(kResultGrad, head, args.queries, args.value_width, TYPE, true);
  const Result result = Result(head, args.queries, int2(0));
  real delta = 0, size = 0;
  const int firstColumn = 4 * (thread % args.column_lanes);
  for (int col = firstColumn; col < args.value_width; col += 4 * args.column_lanes) {
    const real4 some = grad.quad(row, col);
    delta += dot(result.read(row, col), some);
    size += any(some != 0) ? 1 : 0;
  }
  size = combineLanes(kSum, size, thread, args.column_lanes, 1);
  delta = combineLanes(kSum, delta, thread, args.column_lanes, 1);
  if (!isRow || thread % args.column_lanes != 0) return;

  const Matrix state = perQuery(kState, head);
  const real maximum = state.get(row, 0), sum = state.get(row, 1);
  const real inverse = sum == 0 ? real(0) : divide(1, sum);
  real lseGrad = 0;
  if (isGiven(kLseGrad) && inverse != 0) lseGrad = perQuery(kLseGrad, head).get(row, 0);
  delta -= lseGrad;
  const real weight =
      isGiven(kSinkView) ? sinkWeight(perQuery(kSinkView, head), row, maximum, inverse) : 0;
  const real sinkGrad = isGiven(kSinkView) ? -weight * delta : 0;
  // Where one key has all the weight, dP - delta is only rounding.
  const bool saturated = sum == 1 && weight != 1 && abs(delta) < INFINITY;
  // A query whose gradient is zero is idle, like one with no key. A NaN in its result shows in delta.
  const bool isIdle = args.value_width > 0 && size == 0 && delta == 0 && lseGrad == 0;
  storeAligned<16>(statisticsAddress(head, row),
                   isIdle      ? real4(maximum, 0, 0, 0)
                   : saturated ? real4(maximum, 1, 0, -lseGrad)
                             : real4(maximum, inverse, number(args.dropout.gain), delta));
  // The queries' pass adds the rest of the correction for delta's rounding.
  const real corrected = sinkGrad - weight * (sinkGrad - lseGrad);
  if (isGiven(kTarget)) perQuery(kTarget, head).set(row, 0, corrected);
  if (isGiven(kTarget + 1)) perQuery(kTarget + 1, head).set(row, 0, lseGrad - sinkGrad);
}

// Counts in runs, whose numbers a float holds exactly.
void findBusy(uint head) {
  real first = args.queries, end = 0;
  for (int row = thread; row < args.queries; row += kThreads) {
    if (statisticsOf(head, row).y == 0) continue;
    first = min(first, row / kRunRows);
    end = row / kRunRows + 1;
  }
  first = combineLanes(kMin, first, thread, kThreads, 1);
  end = combineLanes(kMax, end, thread, kThreads, 1);
  if (thread == 0) storeAligned<8>((int2*)args.busy + head, int2(int(min(first, end)), int(end)) * kRunRows);
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint index : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  thread = index;
  if (ROLE == kFindBusy) return findBusy(dispatch.first_group + id.x);
  // A workgroup has whole heads, or some rows of one. Spare threads repeat the last row, unheard.
  const uint lanes = args.column_lanes * args.split_lanes, rows = kThreads / lanes;
  const uint group = dispatch.first_group + id.x, blocks = ceilDiv(args.queries, rows);
  const uint heads = max(1u, rows / args.queries), line = group % blocks * rows + thread / lanes;
  const uint head = group / blocks * heads + line / args.queries;
  const bool isRow = line / args.queries < heads && head < args.heads;
  const int row = line % args.queries;
  if (ROLE == kPrepareBackward) prepareBackward(min(head, args.heads - 1), row, isRow);
  else mergeSplits(min(head, args.heads - 1), row, isRow);
}
