// The gradients of attention, from recomputed tiles: dS = P * (dO V^T - delta).
//
// Every element of a gradient has one workgroup that sums it, so results repeat without atomics.
// That takes a dispatch for dQ = dS K, one for dK = dS^T Q and dV = P^T dO, and one per mask.
#include "interface.h"

[vk::constant_id(10)] const int ROLE = kQueryGradient;
#define BY_KEY (ROLE != kQueryGradient)

#include "lib/attention.slang"
#include "lib/attention_results.slang"

groupshared real4 streamedStatistics[SIDE];

// x is the maximum, y the inverse sum, z delta, and w the logsumexp's gradient.
real4 statisticsOf(uint head, int query) {
  return ((real4*)args.statistics)[int64_t(head) * args.queries + min(query, args.queries - 1)];
}

void writeGradient(Accumulator sums[CHUNKS], int which, uint head, int first, int rows, int col,
                   int cols, real factor) {
  const Matrix partial = matrixOf(args.sums[which], head, rows, cols, kReal);
  const Matrix result = matrixOf(args.targets[which], head, rows, cols, TYPE);
  [loop] for (int c = 0; c < CHUNKS; ++c) {
    spillChunk(sums, c);
    [loop] for (int k = 0; k < OWN_QUADS; ++k) {
      const int2 at = outputQuad(k), to = at + int2(first, col + c * SIDE);
      real4 values = spilledQuad(at) * factor;
      if (args.round.first_step > 0) values += partial.quad(to.x, to.y);
      if (args.round.is_last != 0) result.setQuad(to.x, to.y, values);
      else partial.setQuad(to.x, to.y, values);
    }
  }
}

// Adds to a mask's gradient, which starts at zero. The tile's rows are keys.
void addMaskGradient(Values sums, uint head, Block block, int firstQuery) {
  const Matrix target =
      matrixOf(args.targets[0], head, args.queries, args.keys, kReal).transposed();
  const int key = block.first + myRow();
  real4 total = 0;
  [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
    const int query = firstQuery + 4 * myQuad(k);
    if (target.col_stride != 0) target.setQuad(key, query, target.quad(key, query) + sums.quads[k]);
    total += sums.quads[k];
  }
  const real sum = rowSum(sumOf(total));
  if (target.col_stride == 0 && leadsRow() && key < args.keys)
    target.set(key, 0, target.get(key, 0) + sum);
}

// See csrc/cpu/bias_gradient.h.
void correctSinkGradient(real scoreGradSum, uint head, Block block, real4 statistics) {
  const int row = block.first + myRow();
  if (row >= block.query_end || !leadsRow()) return;
  const Matrix target = matrixOf(args.targets[1], head, args.queries, 1, kReal);
  const real weight = sinkWeight(args, head, row, statistics.x, statistics.y);
  target.set(row, 0, target.get(row, 0) - weight * scoreGradSum);
}

// Turns capped scores into the weights P, and `scoreGrads` from dP into the gradient of the scores
// before the cap. Their gradient after it is added to `maskGrad`, and its sum returned.
real softmaxGradient(Tile tile, real4 ownStatistics, inout Values weights, inout Values scoreGrads,
                     inout Values maskGrad) {
  const real gain = number(args.dropout.gain), softcap = number(args.softcap);
  real4 total = 0;
  [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
    const real4 capped = weights.quads[k], scores = tile.biased(capped, k);
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      const real4 row = BY_KEY ? streamedStatistics[4 * myQuad(k) + i] : ownStatistics;
      const real excess = scores[i] - row.x;  // which rounding must not make positive
      const real weight =
          scores[i] == -INFINITY ? real(0) : exponential(excess > 0 ? real(0) : excess) * row.y;
      weights.quads[k][i] = weight;
      // Where one key has all the weight, the difference is only rounding.
      const real difference = scoreGrads.quads[k][i] * gain - row.z;
      const real grad = weight == 1 && abs(difference) < INFINITY ? row.w : weight * difference;
      scoreGrads.quads[k][i] = scores[i] == -INFINITY ? real(0) : grad;
    }
    total += scoreGrads.quads[k];
    if (ROLE == kMaskGradient) maskGrad.quads[k] += scoreGrads.quads[k];
    if (softcap != 0) scoreGrads.quads[k] *= 1 - (capped / softcap) * (capped / softcap);
  }
  return sumOf(total);
}

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startAttention();
  // A mask's workgroups are sliced by queries, and the others by columns.
  const uint group = dispatch.first_group + id.x, slice = group % args.column_slices;
  const uint owner = group / args.column_slices / args.block_count;
  Tile tile;
  const Block block = tile.block = blockAt(group / args.column_slices % args.block_count);
  const uint firstHead = headOf(args.targets[0], owner, 0);
  const int col = slice * CHUNKS * SIDE, valueSlot = 1 + max(1, ceilDiv(args.key_width, SIDE));
  int2 reach = reachOf(block);
  if (ROLE == kMaskGradient && args.targets[0].row_stride != 0) {
    const int first = slice * SIDE;
    reach = int2(first, first < reach.y && first + SIDE > reach.x ? first + 1 : first);
  }
  const int tilesPerHead = ceilDiv(max(reach.y - reach.x, 0), SIDE);

  Accumulator grad[CHUNKS], valueGrad[CHUNKS];
  [unroll] for (int c = 0; c < CHUNKS; ++c) {
    grad[c].clear();
    valueGrad[c].clear();
  }
  real rowTotal = 0;
  Values maskGrad;
  [unroll] for (int k = 0; k < OWN_QUADS; ++k)
    maskGrad.quads[k] = 0;
  const real4 ownStatistics = BY_KEY ? real4(0) : statisticsOf(firstHead, block.first + myRow());

  const int endStep = min(args.members * tilesPerHead, args.round.first_step + args.round.steps);
  for (int step = args.round.first_step; step < endStep; ++step) {
    const uint head = tile.head =
        BY_KEY ? headOf(args.targets[0], owner, step / tilesPerHead) : firstHead;
    tile.start = reach.x + step % tilesPerHead * SIDE;
    const Matrix query = matrixOf(args.query, head, block.query_end, args.key_width, TYPE);
    const Matrix key = matrixOf(args.key, head, block.key_end, args.key_width, TYPE);
    const Matrix value = matrixOf(args.value, head, block.key_end, args.value_width, TYPE);
    const Matrix outGrad =
        matrixOf(args.result_grad, head, block.query_end, args.value_width, TYPE);
    if (step == args.round.first_step) {
      makeResident(BY_KEY ? key : query, block.first, 1);
      makeResident(BY_KEY ? value : outGrad, block.first, valueSlot);
    }
    sync();  // the last step may still be reading what follows
    if (!tile.classify(step)) continue;
    for (int j = thread; BY_KEY && j < SIDE; j += THREADS)
      streamedStatistics[j] = statisticsOf(head, tile.start + j);

    Values weights =
        innerProducts(BY_KEY ? key : query, block.first, 1, BY_KEY ? query : key, tile.start);
    Values scoreGrads = innerProducts(BY_KEY ? value : outGrad, block.first, valueSlot,
                                      BY_KEY ? outGrad : value, tile.start);
    tile.cap(weights);
    tile.drop(scoreGrads);
    rowTotal += softmaxGradient(tile, ownStatistics, weights, scoreGrads, maskGrad);
    if (ROLE != kMaskGradient)
      accumulate(grad, false, scoreGrads, BY_KEY ? query : key, tile.start, col);
    if (ROLE == kKeyGradients) {
      tile.drop(weights);
      accumulate(valueGrad, false, weights, outGrad, tile.start, col);
    }
  }

  if (ROLE == kMaskGradient) return addMaskGradient(maskGrad, firstHead, block, reach.x);
  if (!BY_KEY && slice == 0 && args.targets[1].address != 0)
    correctSinkGradient(rowSum(rowTotal), firstHead, block, ownStatistics);
  const int rows = BY_KEY ? block.key_end : block.query_end;
  writeGradient(grad, 0, firstHead, block.first, rows, col, args.key_width, number(args.scale));
  if (BY_KEY)
    writeGradient(valueGrad, 1, firstHead, block.first, rows, col, args.value_width,
                  number(args.dropout.gain));
}
