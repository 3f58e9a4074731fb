// The epilogue on its own: of an input, or of the partial sums that a split product has left. With
// no options it copies, which is how a factor that is out of alignment gets its aligned copy.
#include "lib/epilogue.slang"

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  // A workgroup has a block of TEAM quads by kThreads / TEAM rows, counted over all batches.
  const uint group = dispatch.first_group + id.x, across = ceilDiv(args.cols, 4 * TEAM);
  const uint line = group / across * (kThreads / TEAM) + thread / TEAM, batch = line / args.rows;
  const int row = line % args.rows, col = 4 * (group % across * TEAM + thread % TEAM);
  if (batch >= args.batch || col >= args.cols) return;

  findOwnRanges(batch);
  real4 values = 0;
  if (has(kPartial)) {
    for (int split = 0; split < args.round.splits; ++split) {
      values += partialSums(args.partials, batch * args.round.splits + split, args.rows, args.cols)
                    .quad(row, col);
    }
  } else {
    values = matrixOf(kLeft, batch, args.rows, args.depth, TYPE, has(kWideInput)).quad(row, col);
  }
  Epilogue(batch, 0, int2(0), false).write(row, col, values);
}
