// What becomes of a product: the bias, activation, dropout and residual, and their backward. See
// csrc/core/linear.h.
#pragma once

#include "../tiled_interface.h"

ConstantBuffer<MatmulArgs> args;

#include "dropout.slang"
#include "math.slang"
#include "options.slang"

// A batch's rows of the result and terms of the sum, each as [x, y).
static int2 ownRows, ownTerms;

void findOwnRanges(uint batch) {
  ownRows = int2(0, args.rows);
  ownTerms = int2(0, args.depth);
  if (!has(kGroupsRows | kGroupsTerms)) return;
  int* ends = (int*)args.ends;
  const int all = has(kGroupsRows) ? args.rows : args.depth;
  const int first = clamp(ends[max(batch, 1) - 1], 0, batch == 0 ? 0 : all);
  const int2 range = int2(first, clamp(ends[batch], first, all));
  if (has(kGroupsRows)) ownRows = range;
  else ownTerms = range;
}

// Writes the block of a batch's result that starts at `corner`.
struct Epilogue : IWriter {
  int2 corner;
  bool isPartial;
  Matrix partial, added, product, output, skipped, saved;
  DropoutBits bits;

  static Matrix operand(int view, bool isUsed, uint batch) {
    if (!isUsed) return Matrix(0, 0, 0, TYPE, 0, 0, has(kWideResults));
    return matrixOf(view, batch, ownRows.y, args.cols, TYPE, has(kWideResults));
  }

  __init(uint batch, uint split, int2 at, bool leavesPartial) {
    corner = at;
    isPartial = leavesPartial;
    const uint result = has(kGroupsRows) ? 0 : batch;
    partial = partialSums(args.partials, result * args.round.splits + split, args.rows, args.cols);
    partial.rows = ownRows.y;
    added = operand(kAdded, has(kAddend), batch);
    product = operand(kProduct, has(kKeepsProduct), batch);
    output = operand(kOutput, !leavesPartial, batch);
    skipped = operand(kSkipped, has(kResidual), batch);
    saved = operand(kSaved, has(kBackward), batch);
    bits = DropoutBits(uint4(0), 0);
    if (has(kDropout)) bits = dropoutBits(args.dropout, 0);
  }

  void write(int rowInBlock, int colInBlock, real4 values) {
    const int row = corner.x + rowInBlock, col = corner.y + colInBlock;
    if (isPartial) return addPartial(partial, row, col, values);
    values *= number(args.alpha);
    if (has(kAddend)) values += number(args.beta) * added.quad(row, col);
    if (has(kKeepsProduct)) product.setQuad(row, col, values);
    if (has(kRelu | kGelu)) {
      const real4 x = has(kBackward) ? saved.quad(row, col) : values;
      [ForceUnroll] for (int k = 0; k < 4; ++k) {
        if (has(kRelu)) values[k] = x[k] <= 0 ? real(0) : values[k];
        else values[k] *= has(kBackward) ? geluSlope(x[k]) : normalCdf(x[k]);
      }
    }
    values *= number(args.dropout.gain);
    if (has(kDropout)) {
      const uint rowKey = bits.rowKey(row);
      [ForceUnroll] for (int k = 0; k < 4; ++k)
        values[k] = bits.keeps(rowKey ^ bits.columnKey(col + k)) ? values[k] : real(0);
    }
    if (has(kResidual)) values += skipped.quad(row, col);
    output.setQuad(row, col, values);
  }
};
