// The part of attention that knows the hardware.
//
// A team of threads keeps TEAM_ROWS of its own rows in registers, with their sums, while the other
// side's rows stream past. Scores never leave registers: a thread has MY_ROWS by MY_SEEN of them,
// at `myRow` in the block and `mySeen` in the part of a tile. Each version gives:
//
//   Own.load, Own.multiply   scores += own * transpose(streamed)
//   Sums.add                 sums += weights * streamed, if guarded without the hidden terms
//   Sums.scale, Sums.drain   a factor per row, and the way out to memory
#pragma once

#include "../lib/math.slang"
#include "../tiles/pieces.slang"

bool isFrugal() { return OPTIONS != kAnyOptions && has(kFrugal); }

// The weight of a hidden score is -0, which sets it apart from one that has only underflowed.
#ifdef FLOAT64
real hiddenWeight() { return bit_cast<double>(1ull << 63); }
bool isHidden(real weight) { return bit_cast<uint64_t>(weight) == 1ull << 63; }
#else
real hiddenWeight() { return asfloat(1u << 31); }
bool isHidden(real weight) { return asuint(weight) == 1u << 31; }
#endif

#ifdef MATRIX_ELEMENT
#include "team_matrix.slang"
#else
#include "team_plain.slang"
#endif

// PART streamed rows: from line `first` of an area, or with kDirect straight from `lines`.
struct Source {
  Area area;
  int first;
  Lines lines;
};

struct Scores {
  real values[MY_ROWS * MY_SEEN];

  real get(int2 at) { return values[at.x * MY_SEEN + at.y]; }
  [mutating] void set(int2 at, real value) { values[at.x * MY_SEEN + at.y] = value; }
  [mutating] void clear() { EACH(i, MY_ROWS * MY_SEEN) values[i] = 0; }
};

#define EACH_SCORE(r, c) EACH(r, MY_ROWS) EACH(c, MY_SEEN)
#define SCORE(scores, r, c) scores.values[(r) * MY_SEEN + (c)]

// How many rows a subgroup has, from `teamRow` on.
int subgroupRows() { return ROWS / (THREADS / SUBGROUP); }

groupshared uint votes[THREADS / SUBGROUP];

// A barrier must come between two calls.
bool anyInWorkgroup(bool mine) {
  bool result = WaveActiveAnyTrue(mine);
  if (THREADS == SUBGROUP) return result;
  if (lane == 0) votes[thread / SUBGROUP] = result;
  sync();
  EACH(i, THREADS / SUBGROUP) result = or(result, votes[i] != 0);
  return result;
}

bool leadsRow() { return (lane & rowSharers().y - rowSharers().x) == 0; }
real rowSum(real value) { return sumOverLanes(value, rowSharers().x, rowSharers().y); }
real rowMaximum(real value) {
  [ForceUnroll] for (int distance = 1; distance < 128; distance *= 2) {
    if (distance >= rowSharers().x && distance < rowSharers().y)
      value = max(value, acrossLanes(value, distance));
  }
  return value;
}
