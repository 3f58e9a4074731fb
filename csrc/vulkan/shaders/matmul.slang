// Batched matrix products, with a linear layer's epilogue. A workgroup owns ROWS by COLS of the
// result, and takes SIDE of the sum at each step.
#include "lib/epilogue.slang"
#include "tiles/pieces.slang"

// Whether a factor's consecutive elements lie along the sum.
bool alongSum(int factor) {
  return factor == kLeft ? (ROLE & kLeftByColumn) == 0 : (ROLE & kRightByColumn) != 0;
}

#ifdef MATRIX_ELEMENT
#include "matmul/matrix.slang"
#else
#include "matmul/plain.slang"
#endif

Area areaAt(int start, int factor) {
  const int size = factor == kLeft ? ROWS : COLS;
  return alongSum(factor) ? Area(start, size, SIDE, false) : Area(start, SIDE, size, TURNS != 0);
}
Area areaOf(int factor, int buffer) {
  const int leftSlots = areaAt(0, kLeft).end(), slots = areaAt(leftSlots, kRight).end();
  return areaAt(buffer * slots + (factor == kLeft ? 0 : leftSlots), factor);
}

// Walks a factor from the sum's last tile to its first. Only that last tile can be short, so the
// later fetches check nothing. Rows and columns past the result's end are computed and dropped.
struct Walk {
  Lines lines;
  Stage stage;

  [mutating] void start(int factor, uint batch, int index, int depth, bool isOnly) {
    const int terms = ownTerms.y - ownTerms.x;
    Matrix from = matrixOf(factor, batch, factor == kLeft ? ownRows.y : terms,
                           factor == kLeft ? terms : args.cols, TYPE);
    if (alongSum(factor) == (factor == kRight)) from = from.transposed();
    from.address = from.addressOf(ownTerms.x, 0);  // grouped terms lie across the lines
    const bool along = alongSum(factor);
    lines = Lines(from, along ? index : depth, along ? depth : index);
    const int2 limit = lines.limit;
    if (!isOnly) lines.limit = select(bool2(along, !along), limit, int2(kNoLimit));
    stage.aim(areaOf(factor, 0), lines);
    lines.limit = select(bool2(!along, along), limit, int2(kNoLimit));
    stage.fetch(areaOf(factor, 0), lines);
    if (isOnly) stage.stride = 0;  // the repeated fetch must stay within a short tile
  }

  // With no tile left it fetches the same again, which is cheaper than a branch.
  [mutating] void fetchEarlier(int factor, uint tiles) {
    const uint stride = SIDE * (alongSum(factor) ? sizeOf(TYPE) : lines.stride);
    lines.corner -= has(kSkipsSteps) ? uint64_t(tiles) * stride : tiles > 0 ? stride : 0;
    lines.limit = kNoLimit;
    stage.fetch(areaOf(factor, 0), lines);
  }
};

void commit(inout Walk left, inout Walk right, int buffer) {
  left.stage.commit(areaOf(kLeft, buffer));
  right.stage.commit(areaOf(kRight, buffer));
  sync();
}

// Whether all of [first, first + count) below `end` lies in idle runs.
bool isIdle(uint first, int count, uint end) {
  bool result = true;
  EACH(i, (count + kRunRows - 1) / kRunRows) {
    const uint row = i == 0 ? first : min(first + i * kRunRows, end - 1);
    result = and(result, ((int*)args.idle_runs)[row / kRunRows] != 0);
  }
  return result;
}

// The next step below `step` that has to be taken, or one below `lowest`.
int stepBelow(int step, int lowest) {
  --step;
  while (has(kSkipsSteps) && step >= lowest && isIdle(step * SIDE, SIDE, args.depth)) --step;
  return step;
}

// Workgroups go down bands of eight blocks, so that those which run together share their factors.
int2 cornerOf(uint block, uint down, uint across) {
  const uint first = block / (8 * across) * 8, within = block - first * across;
  const uint height = min(8u, down - first);
  return int2((first + within % height) * ROWS, within / height * COLS);
}

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startThread();
  const uint down = ceilDiv(args.rows, ROWS), across = ceilDiv(args.cols, COLS);
  const uint group = dispatch.first_group + id.x, share = group / (down * across);
  const uint batch = share / args.round.splits, split = share % args.round.splits;
  findOwnRanges(batch);
  const int2 corner = cornerOf(group % (down * across), down, across) + int2(ownRows.x, 0);
  if (has(kGroupsRows) && corner.x >= ownRows.y) return;
  const int2 steps = stepsOf(split, ceilDiv(ownTerms.y - ownTerms.x, SIDE));

  Product product;
  product.clear();
  int step = stepBelow(steps.y, steps.x);
  if (step >= steps.x && !(has(kSkipsRows) && isIdle(corner.x, ROWS, args.rows))) {
    Walk left, right;
    int next = stepBelow(step, steps.x), buffer = 0;
    left.start(kLeft, batch, corner.x, step * SIDE, next < steps.x);
    right.start(kRight, batch, corner.y, step * SIDE, next < steps.x);
    commit(left, right, buffer);
    while (true) {
      const int tiles = next < steps.x ? 0 : has(kSkipsSteps) ? step - next : 1;
      step = next;
      next = stepBelow(step, steps.x);  // ahead of the fetches, for which its load would wait
      left.fetchEarlier(kLeft, tiles);
      right.fetchEarlier(kRight, tiles);
      product.add(areaOf(kLeft, buffer), areaOf(kRight, buffer));
      if (step < steps.x) break;
      buffer ^= BUFFERS - 1;
      if (BUFFERS == 1) sync();
      commit(left, right, buffer);
    }
  }
  product.drain(Epilogue(batch, split, corner, has(kPartial)));
}
