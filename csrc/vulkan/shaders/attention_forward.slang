// O = softmax(scale * Q K^T + mask) V by the online softmax, for one block of queries.
#define BY_KEY false
#include "lib/attention.slang"
#include "lib/attention_results.slang"

groupshared real carriedFactors[ROWS];

// What a workgroup computes: a slice of a block's result columns, over one split of its keys.
struct Share {
  uint head, split, slice;
  Block block;

  int row() { return block.first + myRow(); }
  bool hasRow() { return row() < block.query_end; }
  int firstColumn() { return slice * CHUNKS * SIDE; }
  real* statistics() { return splitStatistics(args, head, split, slice, row()); }
};

Share shareOf(uint group) {
  const uint slice = group % args.column_slices, split = group / args.column_slices % args.splits;
  const uint block = group / (args.column_slices * args.splits);
  return Share(block / args.block_count, split, slice, blockAt(block % args.block_count));
}

bool resumes() { return args.round.first_step > 0; }

// A row's maximum so far, and this thread's part of its sum of exponentials.
struct Softmax {
  real maximum, firstMaximum, sum;
  // Matrix units round the weights. Were they then not to sum to 1, an error in proportion to the
  // values' mean would enter the result, and through delta the gradients.
  real roundedSum;

  // A finite start spares a row with no key the case -inf - -inf. A sink is a first key.
  [mutating] void start(Share share) {
    maximum = kLowest;
    sum = 0;
    if (share.hasRow() && resumes()) {
      maximum = share.statistics()[0];
      sum = leadsRow() ? share.statistics()[1] : real(0);
    } else if (share.hasRow() && share.split == 0 && args.sinks.address != 0) {
      const real sink =
          matrixOf(args.sinks, share.head, args.queries, 1, kReal).get(share.row(), 0);
      maximum = larger(maximum, sink);
      sum = leadsRow() && sink != -INFINITY ? 1 + (sink - sink) : real(0);
    }
    firstMaximum = maximum;
    roundedSum = sum;
  }

  // Turns scores into exp(score - maximum). The earlier results' decay goes to `rowFactors`.
  [mutating] void add(inout Values scores) {
    real4 largest = maximum;
    [unroll] for (int k = 0; k < OWN_QUADS; ++k)
      largest = max(largest, scores.quads[k]);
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
    if (leadsRow()) rowFactors[myRow()] = decay;
  }

  // Stores the statistics, and leaves the factors on this round's sums and on earlier rounds'.
  void finish(Share share) {
    const real total = rowSum(sum), roundedTotal = rowSum(roundedSum);
    sync();
    if (!share.hasRow() || !leadsRow()) return;
    carriedFactors[myRow()] = exponential(firstMaximum - maximum);
    rowFactors[myRow()] = roundedTotal == 0 ? real(1) : total / roundedTotal;
    if (args.statistics != 0) {
      share.statistics()[0] = maximum;
      share.statistics()[1] = total;
    } else {
      rowFactors[myRow()] *=
          finishRow(args, share.head, share.row(), maximum, total, share.slice == 0);
    }
  }
};

// To the result, or to the sums that a later round or the merge of the splits will read.
void writeRows(Accumulator out[CHUNKS], Share share) {
  const Block block = share.block;
  [loop] for (int c = 0; c < CHUNKS; ++c) {
    spillChunk(out, c);
    [loop] for (int k = 0; k < OWN_QUADS; ++k) {
      const int2 at = outputQuad(k), to = at + int2(block.first, share.firstColumn() + c * SIDE);
      const Matrix sums = splitSums(args, share.head, share.split, block.query_end);
      real4 values = spilledQuad(at);
      if (resumes()) values += carriedFactors[at.x] * sums.quad(to.x, to.y);
      values *= rowFactors[at.x];
      if (args.statistics != 0) sums.setQuad(to.x, to.y, values);
      else writeResult(args, share.head, TYPE, block.query_end, to.x, to.y, values);
    }
  }
}

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startAttention();
  const Share share = shareOf(dispatch.first_group + id.x);
  Tile tile;
  const uint head = tile.head = share.head;
  const Block block = tile.block = share.block;
  const Matrix query = matrixOf(args.query, head, block.query_end, args.key_width, TYPE);
  const Matrix key = matrixOf(args.key, head, block.key_end, args.key_width, TYPE);
  const Matrix value = matrixOf(args.value, head, block.key_end, args.value_width, TYPE);
  makeResident(query, block.first, 1);
  Softmax softmax;
  softmax.start(share);
  Accumulator out[CHUNKS];
  [unroll] for (int c = 0; c < CHUNKS; ++c)
    out[c].clear();

  const int2 reach = reachOf(block);
  const int stepsPerSplit = ceilDiv(ceilDiv(max(reach.y - reach.x, 0), SIDE), args.splits);
  const int endStep = min(stepsPerSplit, args.round.first_step + args.round.steps);
  for (int step = args.round.first_step; step < endStep; ++step) {
    tile.start = reach.x + (share.split * stepsPerSplit + step) * SIDE;
    if (tile.start >= reach.y) break;
    if (!tile.classify(step)) continue;
    Values scores = innerProducts(query, block.first, 1, key, tile.start);
    tile.cap(scores);
    tile.addBias(scores);
    softmax.add(scores);
    tile.drop(scores);
    accumulate(out, true, scores, value, tile.start, share.firstColumn());
    if (args.value_width == 0) sync();
  }
  softmax.finish(share);
  writeRows(out, share);
}
