// What becomes of a product: the bias, activation, dropout and residual, and their backward. See
// csrc/core/linear.h.
#pragma once

#include "../tiled_interface.h"

ConstantBuffer<MatmulArgs> args;

#include "dropout.slang"
#include "math.slang"
#include "options.slang"

// Writes the block of a batch's result that starts at `corner`.
struct Epilogue : IWriter {
  int2 corner;
  bool isPartial;
  Matrix partial, added, product, output, skipped, saved;
  DropoutBits bits;

  static Matrix operand(int view, bool isUsed, uint batch) {
    if (!isUsed) return Matrix(0, 0, 0, TYPE, 0, 0, has(kWideResults));
    return matrixOf(view, batch, args.rows, args.cols, TYPE, has(kWideResults));
  }

  __init(uint batch, uint split, int2 at, bool leavesPartial) {
    corner = at;
    isPartial = leavesPartial;
    partial = partialSums(args.partials, batch * args.round.splits + split, args.rows, args.cols);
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
