// Writes the forward's results, from whichever shader finishes a row.
#pragma once

#include "math.slang"
#include "matrix.slang"

// Returns the factor that turns the row's sums into its result. A row with no key gets zeros.
real finishRow(AttentionArgs args, uint head, int row, real maximum, real sum, bool writes) {
  if (writes) {
    const Matrix state = matrixOf(args.state, head, args.queries, 2, kReal);
    state.set(row, 0, maximum);
    state.set(row, 1, sum);
    if (args.lse.address != 0)
      matrixOf(args.lse, head, args.queries, 1, kReal).set(row, 0, maximum + logarithm(sum));
  }
  return sum == 0 ? real(0) : number(args.dropout.gain) / sum;
}

// The result before rounding, which follows the statistics in the state.
Matrix unroundedResult(AttentionArgs args, uint head, int rows) {
  Matrix result = matrixOf(args.state, head, rows, args.value_width, kReal);
  result.address = result.addressOf(0, 2);
  return result;
}

void writeResult(AttentionArgs args, uint head, int type, int rows, int row, int col,
                 real4 values) {
  matrixOf(args.result, head, rows, args.value_width, type).setQuad(row, col, values);
  if (args.keeps_result != 0) unroundedResult(args, head, rows).setQuad(row, col, values);
}

// A split's partial sums and statistics. Each column slice has statistics of its own, since the
// workgroups of a round would otherwise read what another has already replaced.
Matrix splitSums(AttentionArgs args, uint head, uint split, int rows) {
  return matrixOf(args.sums[0], head * args.splits + split, rows, args.value_width, kReal);
}
real* splitStatistics(AttentionArgs args, uint head, uint split, uint slice, int row) {
  const uint64_t index =
      (uint64_t(head * args.splits + split) * args.column_slices + slice) * args.queries + row;
  return (real*)(args.statistics + 2 * sizeOf(kReal) * index);
}

real sinkWeight(AttentionArgs args, uint head, int row, real maximum, real inverseSum) {
  const real sink = matrixOf(args.sinks, head, args.queries, 1, kReal).get(row, 0);
  return exponential(sink - maximum) * inverseSum;
}
