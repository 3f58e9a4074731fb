// The gradients of attention, from recomputed tiles: dS = P * (dO V^T - delta).
//
// Every element of a gradient has one workgroup that sums it, so results repeat without atomics.
// That takes a dispatch for dQ = dS K, one for dK = dS^T Q and dV = P^T dO, and one per mask. Where
// registers are short, dK and dV get one each. A mask's dispatch can also sum the weights
// themselves, for callers who ask for them.
#include "attention/tile.slang"
#ifdef MATRIX_ELEMENT
#include "attention/key_offset.slang"
#endif

bool computes(int gradients) { return (ROLE & gradients) != 0; }
bool sumsWeights() { return ROLE == kMaskGradient && has(kWeights); }
bool needsValues() { return ROLE != kValueGradient && !sumsWeights(); }

uint memberHead(int member) {
  return byKey() ? headOf(kTarget + (ROLE == kValueGradient ? 1 : 0), owner, member) : owner;
}

void loadBoth(inout Own first, inout Own second, uint head) {
  if (FLOW == kChunked) return;
  loadOwn(first, 0, head);
  if (needsValues()) loadOwn(second, 1, head);
}

// A thread's part of each row's sum of dS. A mask's can have a term from every query of every head,
// so it carries along what rounding has dropped.
struct Totals {
  real sums[MY_ROWS], excess[MY_ROWS];
  real capped[MY_ROWS];  // the sum after the soft cap's slope

  [mutating] void clear() { EACH(r, MY_ROWS) sums[r] = excess[r] = capped[r] = 0; }

  [mutating] void add(int r, real value) {
    const real term = ROLE == kMaskGradient ? strictDifference(value, excess[r]) : value;
    const real sum = strictDifference(sums[r], -term);
    excess[r] = strictDifference(strictDifference(sum, sums[r]), term);
    sums[r] = sum;
  }
};

// Turns capped scores into the weights P that multiplied V, and `grads` from dP into the gradient
// of the scores. That is before the cap, or for a mask after it.
void softmaxGradient(inout Scores weights, inout Scores grads, inout Totals totals,
                     real4 ownStatistics[MY_ROWS], Tile tile, Head head, inout Stream stream,
                     int part) {
  const Scores capped = weights;
  tile.addBias(weights, head);
  EACH(c, MY_SEEN) EACH(r, MY_ROWS) {
    const real4 row = byKey() ? stream.statisticsAt(part + mySeen(c)) : ownStatistics[r];
    const real score = SCORE(weights, r, c);
    const real weight = exponential(strictDifference(score, row.x)) * row.y;
    const bool hidden = score == -INFINITY, kept = !has(kDropout) || head.keeps(stream, part, r, c);
    real grad = weight * ((kept ? SCORE(grads, r, c) : 0) * row.z - row.w);
    if (sumsWeights()) grad = kept ? weight * number(args.dropout.gain) : 0;
    grad = hidden ? hiddenWeight() : grad;
    totals.add(r, grad);
    if (has(kSoftcap) && ROLE != kMaskGradient) {
      grad = hidden ? grad : grad * capSlope(SCORE(capped, r, c));
      totals.capped[r] += grad;
    }
    SCORE(grads, r, c) = grad;
    SCORE(weights, r, c) = hidden ? hiddenWeight() : kept ? weight : 0;
  }
}

// One of the targets, or the partial sums that will become it.
struct Gradient : IWriter {
  Matrix target;
  real factor;

  __init(int operand, uint head, real scale) {
    const int rows = byKey() ? args.keys : args.queries, cols = columnsOf(operand);
    if (has(kPartial))
      target = partialSums(args.partials[operand], owner * args.round.splits + split, rows, cols);
    else target = matrixOf(kTarget + operand, head, rows, cols, TYPE, has(kWideResults));
    target.rows = ownEnd();
    factor = scale;
  }

  void write(int row, int col, real4 values) {
    if (has(kPartial)) addPartial(target, block.first + row, firstColumn() + col, values * factor);
    else target.setQuad(block.first + row, firstColumn() + col, values * factor);
  }
};

// A mask that varies by query has a workgroup for each tile. Otherwise one sums over them.
bool hasOneTile() { return ROLE == kMaskGradient && args.views[kTarget].row_stride != 0; }

// Adds to a mask's gradient, which starts at zero.
void addMaskGradient(Scores sums, Totals totals, uint head) {
  const Matrix target = matrixOf(kTarget, head, 0, 0, kReal);
  EACH(r, MY_ROWS) {
    const int key = block.first + myRow(r);
    const real total = rowSum(totals.sums[r]);
    if (!hasOneTile() && leadsRow() && key < args.keys)
      target.set(0, key, target.get(0, key) + total);
    EACH(c, MY_SEEN) {
      const int query = slice * SIDE + mySeen(c);
      if (hasOneTile() && query < args.queries && key < args.keys)
        target.set(query, key, target.get(query, key) + SCORE(sums, r, c));
    }
  }
}

// See csrc/cpu/bias_gradient.h.
void correctSinkGradient(Totals totals, real4 statistics[MY_ROWS]) {
  const Matrix target = perQuery(kTarget + 1, owner), sinks = perQuery(kSinkView, owner);
  EACH(r, MY_ROWS) {
    const int row = block.first + myRow(r);
    const real total = rowSum(totals.sums[r]);
    if (row < block.query_end && leadsRow()) {
      const real weight = sinkWeight(sinks, row, statistics[r].x, statistics[r].y);
      target.set(row, 0, target.get(row, 0) - weight * total);
    }
  }
}

struct Backward : IAttempt {
  Own own, ownSecond;
  real4 ownStatistics[MY_ROWS];
  Sums grad, valueGrad;
  Scores maskGrad;
  Totals totals;
#ifdef MATRIX_ELEMENT
  KeyOffset keyOffset;
#endif

  // By key, the steps go through the tiles of each head that shares the target. For dQ on matrix
  // units, they go through the keys twice.
  [mutating] void run(inout Stream stream) {
    int firstTile = 0, tiles = stream.tileCount();
    if (hasOneTile()) {
      firstTile = slice - uint(stream.origin) / SIDE;
      tiles = firstTile >= 0 && firstTile < tiles ? 1 : 0;
    }
    if (ROLE != kMaskGradient) loadBoth(own, ownSecond, memberHead(0));
    EACH(r, MY_ROWS)
      ownStatistics[r] = byKey() ? real4(0) : statisticsOf(owner, block.first + myRow(r));
    grad.clear();
    valueGrad.clear();
    maskGrad.clear();
    totals.clear();
    const int2 steps = stepsOf(split, args.members * tiles);
    if (!byKey()) addTiles(stream, owner, min(steps, tiles));
    for (int step = steps.x; byKey() && step < steps.y;) {
      const int member = uint(step) / max(tiles, 1), done = member * tiles;
      const int end = min(steps.y, done + tiles);
      addTiles(stream, memberHead(member), int2(step, end) - done + firstTile);
      step = end;
    }
#ifdef MATRIX_ELEMENT
    if (ROLE != kQueryGradient) return;
    sync();
    startAfresh();
    stream.start(stream.isGuarded);
    EACH(r, MY_ROWS) {
      const real uncapped = rowSum(totals.sums[r]);
      keyOffset.start(r, ownStatistics[r], rowSum(grad.weightSums[r]),
                      has(kSoftcap) ? rowSum(totals.capped[r]) : uncapped, uncapped);
    }
    keyOffset.correct(grad, own, stream, max(steps - tiles, 0), ownStatistics);
#endif
  }

  [mutating] void addTiles(inout Stream stream, uint ofHead, int2 range) {
    stream.open(ofHead, range);
    Head head;
    head.start(stream);
    if (ROLE == kMaskGradient) loadBoth(own, ownSecond, ofHead);  // each head has its keys
    while (stream.hasNext()) {
      stream.advance();
      EACH_PART(part) {
        const Tile tile = Tile(stream, part);
        if (tile.isNeeded()) {
          Scores weights = stream.innerProducts(own, 0, part), grads = weights;
          if (needsValues()) grads = stream.innerProducts(ownSecond, 1, part);
          tile.scaleAndCap(weights);
          softmaxGradient(weights, grads, totals, ownStatistics, tile, head, stream, part);
          if (computes(kValueGradient)) stream.accumulate(valueGrad, weights, 1, part);
          if (computes(kQueryGradient | kKeyGradient)) stream.accumulate(grad, grads, 0, part);
          if (ROLE == kMaskGradient) EACH_SCORE(r, c) SCORE(maskGrad, r, c) += SCORE(grads, r, c);
        }
      }
    }
  }

  real total() { return grad.total(KEY_WIDTH) + valueGrad.total(VALUE_WIDTH); }

  [mutating] void write() {
    const uint head = memberHead(0);
    if (ROLE == kMaskGradient) addMaskGradient(maskGrad, totals, head);
    if (ROLE == kQueryGradient && has(kSinkGradient) && slice == 0)
      correctSinkGradient(totals, ownStatistics);
    if (computes(kQueryGradient | kKeyGradient))
      grad.drain(Gradient(0, head, number(args.scale)), KEY_WIDTH);
    if (computes(kValueGradient))
      valueGrad.drain(Gradient(1, head, number(args.dropout.gain)), VALUE_WIDTH);
#ifdef MATRIX_ELEMENT
    if (ROLE == kQueryGradient && has(kPartial)) keyOffset.carryOver();
#endif
  }
};

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startAttention(dispatch.first_group + id.x);
  Backward backward;
  runAttempts(backward);
  backward.write();
}
