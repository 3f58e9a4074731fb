// For matrix units: takes out of dQ the error that is in proportion to what a query's keys have in
// common. See csrc/cpu/key_offset.h.
//
// Once a row's sum of dS is known, the keys stream past a second time, with weights that add up to
// the opposite of its error. That ends as soon as each row has met enough of its weight.
#pragma once

#include "tile.slang"

// These weights are far smaller than dS, and float16 would lose them.
static const real kMagnification = 256;

struct KeyOffset {
  // For each row: what rounding added to its sum of dS, by how much the unrounded sum is off, and
  // the share of those errors that is still to be taken out.
  real rounding[MY_ROWS], missed[MY_ROWS], unpaid[MY_ROWS];

  // Where a row's three numbers wait for the next round.
  static real4* carried(int r) {
    return (real4*)args.partials[1] + uint64_t(group * ROWS + myRow(r));
  }

  // Takes the sums that this round has added to row r: rounded, unrounded, and before the soft cap.
  [mutating] void start(int r, real4 statistics, real rounded, real unrounded, real uncapped) {
    const int row = min(block.first + myRow(r), block.query_end - 1);
    real4 before = real4(0, 0, statistics.y != 0 && row == block.first + myRow(r) ? 1 : 0, 0);
    if (isGiven(kLseGrad) && before.z != 0) before.y -= perQuery(kLseGrad, owner).get(row, 0);
    before.y -= sinkOf(r, statistics) * statistics.w;
    if (has(kPartial) && args.round.first_step > 0) before = loadAligned<16>(carried(r));
    rounding[r] = before.x + (rounded - unrounded);
    missed[r] = before.y + uncapped;
    unpaid[r] = before.z;
  }

  void carryOver() {
    EACH(r, MY_ROWS) {
      if (leadsRow()) storeAligned<16>(carried(r), real4(rounding[r], missed[r], unpaid[r], 0));
    }
  }

  static real sinkOf(int r, real4 statistics) {
    if (!isGiven(kSinkView)) return 0;
    const int row = min(block.first + myRow(r), block.query_end - 1);
    return sinkWeight(perQuery(kSinkView, owner), row, statistics.x, statistics.y);
  }

  bool isSettled() {
    bool owes = false;
    EACH(r, MY_ROWS) owes = or(owes, unpaid[r] > 0);
    return !anyInWorkgroup(owes);
  }

  // Goes through the tiles [x, y).
  [mutating] void correct(inout Sums grad, inout Own query, inout Stream keys, int2 tiles,
                          real4 statistics[MY_ROWS]) {
    real factors[MY_ROWS], ofKeys[MY_ROWS];
    EACH(r, MY_ROWS) {
      factors[r] = kMagnification;
      ofKeys[r] = missed[r] * (1 - sinkOf(r, statistics[r]));
    }
    grad.scale(factors, KEY_WIDTH);
    keys.open(owner, tiles);
    Head head;
    head.start(keys);
    while (keys.hasNext() && !isSettled()) {
      keys.advance();
      EACH_PART(part) {
        const Tile tile = Tile(keys, part);
        if (tile.isNeeded()) {
          Scores weights = keys.innerProducts(query, 0, part);
          tile.scaleAndCap(weights);
          const Scores capped = weights;
          tile.addBias(weights, head);
          EACH(r, MY_ROWS) weigh(weights, capped, r, statistics[r], ofKeys[r]);
          keys.accumulate(grad, weights, 0, part);
        }
      }
    }
    sync();
    EACH(r, MY_ROWS) factors[r] = 1 / kMagnification;
    grad.scale(factors, KEY_WIDTH);
  }

  // Turns a row's scores into the weights that take out its next share of the error.
  [mutating] void weigh(inout Scores scores, Scores capped, int r, real4 statistics, real ofKeys) {
    real weights[MY_SEEN], sum = 0;
    EACH(c, MY_SEEN) {
      weights[c] = exponential(strictDifference(SCORE(scores, r, c), statistics.x)) * statistics.y;
      sum += weights[c];
    }
    sum = rowSum(sum);
    const real share = min(unpaid[r], sum / args.key_sample);
    const real rate = share > 1e-30 ? share / sum : 0;
    unpaid[r] -= share;
    EACH(c, MY_SEEN) {
      const real error = rounding[r] + ofKeys * capSlope(SCORE(capped, r, c));
      const real weight = -kMagnification * rate * weights[c] * error;
      SCORE(scores, r, c) = SCORE(scores, r, c) == -INFINITY ? hiddenWeight() : weight;
    }
  }
};
