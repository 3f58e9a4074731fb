// Activation, dropout and residual on one quad, and their backward. See csrc/core/linear.h.
#pragma once

#include "dropout.slang"
#include "math.slang"
#include "matrix.slang"

void finishQuad(EpilogueArgs job, DropoutBits bits, uint batch, int type, int row, int col,
                real4 values) {
  if (job.activation != kNoActivation) {
    const real4 x = job.backward != 0
                        ? matrixOf(job.saved, batch, job.rows, job.cols, type).quad(row, col)
                        : values;
    for (int k = 0; k < 4; ++k) {
      if (job.activation == kRelu) values[k] = x[k] <= 0 ? real(0) : values[k];
      else values[k] *= job.backward != 0 ? geluSlope(x[k]) : normalCdf(x[k]);
    }
  }
  values *= number(job.dropout.gain);
  if (job.dropout.enabled != 0) {
    const uint rowKey = bits.rowKey(row);
    [ForceUnroll] for (int k = 0; k < 4; ++k) {
      if (!bits.keeps(rowKey ^ bits.columnKey(col + k))) values[k] = 0;
    }
  }
  if (job.residual.address != 0)
    values += matrixOf(job.residual, batch, job.rows, job.cols, type).quad(row, col);
  matrixOf(job.output, batch, job.rows, job.cols, type).setQuad(row, col, values);
}
