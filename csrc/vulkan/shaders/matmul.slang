// Batched matrix products, with a linear layer's epilogue. A workgroup owns CHUNKS tiles in a row.
#include "lib/epilogue.slang"
#include "lib/tile.slang"

[vk::constant_id(10)] const int LEFT_BY_COLUMN = 0;
[vk::constant_id(11)] const int RIGHT_BY_COLUMN = 0;

ConstantBuffer<MatmulArgs> args;

void writeQuad(DropoutBits bits, uint batch, int row, int col, real4 values) {
  const int rows = args.epilogue.rows, cols = args.epilogue.cols;
  if (args.sums.address != 0) {
    const Matrix sums = matrixOf(args.sums, batch, rows, cols, kReal);
    if (args.round.first_step > 0) values += sums.quad(row, col);
    if (args.round.is_last == 0) return sums.setQuad(row, col, values);
  }
  values *= number(args.alpha);
  if (args.addend.address != 0)
    values += number(args.beta) * matrixOf(args.addend, batch, rows, cols, TYPE).quad(row, col);
  if (args.epilogue.input.address != 0)
    matrixOf(args.epilogue.input, batch, rows, cols, TYPE).setQuad(row, col, values);
  finishQuad(args.epilogue, bits, batch, TYPE, row, col, values);
}

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startThread();
  const int rows = args.epilogue.rows, cols = args.epilogue.cols;
  const uint across = ceilDiv(cols, CHUNKS * SIDE), down = ceilDiv(rows, ROWS);
  const uint group = dispatch.first_group + id.x, batch = group / across / down;
  const int row = group / across % down * ROWS, col = group % across * CHUNKS * SIDE;
  const Matrix left = matrixOf(args.left, batch, rows, args.depth, TYPE);
  const Matrix right = matrixOf(args.right, batch, args.depth, cols, TYPE);
  const bool leftByColumn = LEFT_BY_COLUMN != 0, rightByColumn = RIGHT_BY_COLUMN != 0;

  Accumulator sums[CHUNKS];
  [unroll] for (int c = 0; c < CHUNKS; ++c)
    sums[c].clear();
  const int first = args.round.first_step * SIDE,
            end = min(first + args.round.steps * SIDE, args.depth);
  Fetched nextLeft = fetchLeft(left, row, first, leftByColumn),
          nextRight = fetchRight(right, first, col, rightByColumn);
  for (int depth = first; depth < end; depth += SIDE) {
    [unroll] for (int c = 0; c < CHUNKS; ++c) {
      sync();
      if (c == 0) commitLeft(nextLeft, 0, leftByColumn);
      commitRight(nextRight, rightByColumn);
      sync();
      const bool wraps = c + 1 == CHUNKS;
      if (wraps) nextLeft = fetchLeft(left, row, depth + SIDE, leftByColumn);
      nextRight = fetchRight(right, wraps ? depth + SIDE : depth,
                             wraps ? col : col + (c + 1) * SIDE, rightByColumn);
      sums[c].multiplyAdd(0, leftByColumn, rightByColumn);
    }
  }

  const DropoutBits bits = dropoutBits(args.epilogue.dropout, 0);
  [loop] for (int c = 0; c < CHUNKS; ++c) {
    spillChunk(sums, c);
    [loop] for (int k = 0; k < OWN_QUADS; ++k) {
      const int2 at = outputQuad(k);
      writeQuad(bits, batch, row + at.x, col + c * SIDE + at.y, spilledQuad(at));
    }
  }
}
