// A workgroup's block of a product on matrix units. Each subgroup is a team.
#pragma once

static const int DOWN = TEAM_ROWS / M, ACROSS = TEAM_COLS / N, FRAGMENTS = DOWN * ACROSS;

#include "../tiles/fragments.slang"

struct Product {
  Sum sums[FRAGMENTS];

  static int2 corner() {
    const uint across = COLS / TEAM_COLS;
    return int2(subgroup / across * TEAM_ROWS, subgroup % across * TEAM_COLS);
  }

  [mutating] void clear() { EACH(i, FRAGMENTS) sums[i] = Sum(0.0f); }

  [mutating] void add(Area leftTile, Area rightTile) {
    EACH(d, SIDE / K) {
      Right right[ACROSS];
      EACH(c, ACROSS) right[c] = loadRight(rightTile, alongSum(kRight), corner().y + c * N, d * K);
      EACH(r, DOWN) {
        const Left left = loadLeft(leftTile, alongSum(kLeft), corner().x + r * M, d * K);
        EACH(c, ACROSS) sums[r * ACROSS + c] = multiplyAdd(left, right[c], sums[r * ACROSS + c]);
      }
    }
  }

  [mutating] void drain<Writer : IWriter>(Writer writer) {
    drainFragments(sums, DOWN, ACROSS, false, corner(), writer);
  }
};
