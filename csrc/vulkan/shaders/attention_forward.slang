// O = softmax(scale * Q K^T + mask) V by the online softmax, for one block of queries.
#define BY_KEY false
#include "lib/attention.slang"
#include "lib/attention_results.slang"

groupshared real carriedFactors[ROWS];

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startAttention();
  uint group = dispatch.first_group + id.x;
  const uint slice = group % args.column_slices, split = group / args.column_slices % args.splits;
  group /= args.column_slices * args.splits;
  Tile tile;
  const uint head = tile.head = group / args.block_count;
  const Block block = tile.block = blockAt(group % args.block_count);
  const Matrix query = matrixOf(args.query, head, block.query_end, args.key_width, TYPE);
  const Matrix key = matrixOf(args.key, head, block.key_end, args.key_width, TYPE);
  const Matrix value = matrixOf(args.value, head, block.key_end, args.value_width, TYPE);
  const int row = block.first + myRow(), col = slice * CHUNKS * SIDE;
  const bool isRow = row < block.query_end, leads = thread % SHARERS == 0, resumes = args.round.first_step > 0;
  makeResident(query, block.first, 1);

  // A finite start spares a row with no key the case -inf - -inf. A sink is a first key.
  real maximum = kLowest, sum = 0;
  real* statistics = splitStatistics(args, head, split, slice, row);
  if (isRow && resumes) {
    maximum = statistics[0];
    sum = leads ? statistics[1] : real(0);
  } else if (isRow && split == 0 && args.sinks.address != 0) {
    const real sink = matrixOf(args.sinks, head, args.queries, 1, kReal).get(row, 0);
    maximum = larger(maximum, sink);
    sum = leads && sink != -INFINITY ? 1 + (sink - sink) : real(0);
  }
  const real firstMaximum = maximum;
  // Matrix units round the weights. Were they then not to sum to 1, an error in proportion to the
  // values' mean would enter the result, and through delta the gradients.
  real roundedSum = sum;
  Accumulator out[CHUNKS];
  [unroll] for (int c = 0; c < CHUNKS; ++c) out[c].clear();

  const int2 reach = reachOf(block);
  const int share = ceilDiv(ceilDiv(max(reach.y - reach.x, 0), SIDE), args.splits);
  for (int step = args.round.first_step; step < min(share, args.round.first_step + args.round.steps); ++step) {
    tile.start = reach.x + (split * share + step) * SIDE;
    if (tile.start >= reach.y) break;
    if (!tile.classify(step)) continue;
    Values scores = innerProducts(query, block.first, 1, key, tile.start);
    tile.cap(scores);

    real4 largest = maximum;
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      scores.quads[k] = tile.biased(scores.quads[k], k);
      largest = max(largest, scores.quads[k]);
    }
    const real newMaximum = rowMaximum(max(max(largest.x, largest.y), max(largest.z, largest.w)));
    const real decay = exponential(maximum - newMaximum);
    real4 total = 0, roundedTotal = 0;
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      scores.quads[k] = exponentials(scores.quads[k] - newMaximum);
      total += scores.quads[k];
      scores.quads[k] = asMultiplied(scores.quads[k]);
      roundedTotal += scores.quads[k];
    }
    maximum = newMaximum;
    sum = sum * decay + sumOf(total);
    roundedSum = roundedSum * decay + sumOf(roundedTotal);
    if (leads) rowFactors[myRow()] = decay;

    tile.drop(scores);
    accumulate(out, true, scores, value, tile.start, col);
    if (args.value_width == 0) sync();
  }

  sum = rowSum(sum);
  roundedSum = rowSum(roundedSum);
  const bool isPartial = args.statistics != 0;
  sync();
  if (isRow && leads) {
    carriedFactors[myRow()] = exponential(firstMaximum - maximum);
    rowFactors[myRow()] = roundedSum == 0 ? real(1) : sum / roundedSum;
    if (isPartial) {
      statistics[0] = maximum;
      statistics[1] = sum;
    } else {
      rowFactors[myRow()] *= finishRow(args, head, row, maximum, sum, slice == 0);
    }
  }
  [loop] for (int c = 0; c < CHUNKS; ++c) {
    spillChunk(out, c);
    [loop] for (int k = 0; k < OWN_QUADS; ++k) {
      const int2 at = outputQuad(k), to = at + int2(block.first, col + c * SIDE);
      const Matrix sums = splitSums(args, head, split, block.query_end);
      real4 values = spilledQuad(at);
      if (resumes) values += carriedFactors[at.x] * sums.quad(to.x, to.y);
      values *= rowFactors[at.x];
      if (isPartial) sums.setQuad(to.x, to.y, values);
      else writeResult(args, head, TYPE, block.query_end, to.x, to.y, values);
    }
  }
}
