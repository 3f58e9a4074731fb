// A team's two products on matrix units. The team is a subgroup. See team.slang.
#pragma once

#include "layout.slang"

static const int DOWN = TEAM_ROWS / FRAGMENT_ROWS, FRAGMENTS = DOWN * WIDEST / K;
static const int MY_ROWS = DOWN * ROWS_PER_LANE, MY_SEEN = PART / K * SEEN_PER_LANE;

int teamRow() { return subgroup * TEAM_ROWS; }
int myRow(int r) { return teamRow() + ownAt(r, lane); }
int mySeen(int c) { return seenAt(c, lane); }

// The bits of a lane's number in which those that share a row differ, as [x, y).
int2 rowSharers() { return TRANSPOSED != 0 ? int2(N_LANES, SUBGROUP) : int2(1, N_LANES); }

// Of the lanes that share this one's rows, that which has the scores of a streamed row.
uint laneThatSees(uint line) {
  if (TRANSPOSED != 0) return line / M_RUN % M_LANES * N_LANES + lane % N_LANES;
  return lane - lane % N_LANES + line / N_RUN % N_LANES;
}

// Where an element of the fragment at (down, across) goes in a thread's scores.
int2 placeOf(int down, int across, int element) {
  return int2(down * ROWS_PER_LANE, across * SEEN_PER_LANE) + indicesOf(element);
}

struct Own {
  Factor factors[FRAGMENTS];
  uint compact[FRAGMENTS * ELEMENTS / 2];  // if frugal: RDNA 3's factors hold each element twice

  Factor factorAt(int index) {
    if (!isFrugal()) return factors[index];
    uint words[ELEMENTS / 2];
    EACH(w, ELEMENTS / 2) words[w] = compact[index * (ELEMENTS / 2) + w];
    Factor factor;
    factor.take(words);
    return factor;
  }

  [mutating] void load(Lines from, int width) {
    EACH(down, DOWN) EACH(d, width / K) {
      uint words[ELEMENTS / 2];
      EACH(element, ELEMENTS) {
        const int2 at = placeOf(down, d, element);
        // The parts that a lane and an element contribute to a column have no bit in common.
        const int ofLane = seenAt(0, lane), ofElement = seenAt(at.y, 0);
        const uint64_t row = from.corner + from.offsetOf(min(myRow(at.x), from.limit.x - 1), 0);
        uint word = 0;
        if (from.holds(0, ofLane + ofElement))
          word = *(uint*)(row + 2 * (ofLane & ~1) + 2 * (ofElement & ~1));
        const uint bits = ((ofLane | ofElement) & 1) != 0 ? word >> 16 : word & 0xFFFF;
        words[element / 2] = element % 2 == 0 ? bits : words[element / 2] | bits << 16;
      }
      const int index = d * DOWN + down;
      EACH(w, ELEMENTS / 2) compact[index * (ELEMENTS / 2) + w] = words[w];
      // A compiler would put off the swap's last step, and repeat it at every use.
      if (!isFrugal()) factors[index].take(words, HANDOVER == kInPlace ? kInPlace : kThroughShared);
    }
  }

  [mutating] void multiply(inout Scores scores, Source source, int width) {
    Sum sums[DOWN * PART / K];
    EACH(i, DOWN * PART / K) {
      sums[i] = Sum(0.0f);
      EACH(element, FLOW == kChunked ? ELEMENTS : 0)
        sums[i][element] = scores.get(placeOf(i % DOWN, i / DOWN, element));
    }
    EACH(d, width / K) {
      Factor own[DOWN];
      EACH(down, DOWN) own[down] = factorAt(d * DOWN + down);
      EACH(across, PART / K) {
        Factor streamed;
        streamed.loadStreamed(source.area, true, source.first + across * K, d * K);
        EACH(down, DOWN) {
          const int i = across * DOWN + down;
          sums[i] = own[down].timesPlus(streamed, sums[i]);
        }
      }
    }
    EACH(i, DOWN * PART / K) EACH(element, ELEMENTS)
      scores.set(placeOf(i % DOWN, i / DOWN, element), sums[i][element]);
  }
};

struct Sums {
  Sum sums[FRAGMENTS];
  real weightSums[MY_ROWS];

  [mutating] void clear() {
    EACH(i, FRAGMENTS) sums[i] = Sum(0.0f);
    EACH(r, MY_ROWS) weightSums[r] = 0;
  }

  [mutating] void scale(real factors[MY_ROWS], int width) {
    EACH(down, DOWN) EACH(d, width / K) EACH(element, ELEMENTS) {
      const int i = down * (width / K) + d;
      sums[i][element] = sums[i][element] * factors[placeOf(down, 0, element).x];
    }
    EACH(r, MY_ROWS) weightSums[r] *= factors[r];
  }

  [mutating] void add(Scores weights, Source source, int width, bool isGuarded) {
    if (isGuarded) addNonFinite(weights, source, width);
    EACH(across, PART / K) {
      Factor factors[DOWN];
      EACH(down, DOWN) {
        uint words[ELEMENTS / 2];
        EACH(w, ELEMENTS / 2) {
          const int2 first = placeOf(down, across, 2 * w), next = placeOf(down, across, 2 * w + 1);
          words[w] = encodePair(float2(weights.get(first), weights.get(next)), TYPE);
          const float2 rounded = decodePair(words[w], TYPE);
          weightSums[first.x] += rounded.x;
          weightSums[next.x] += rounded.y;
        }
        factors[down].take(words);
      }
      EACH(d, width / K) {
        Factor streamed;
        streamed.loadStreamed(source.area, false, d * K, source.first + across * K);
        EACH(down, DOWN) {
          const int i = down * (width / K) + d;
          sums[i] = factors[down].timesPlus(streamed, sums[i]);
        }
      }
    }
  }

  // Takes the elements that are not finite out of the tile, and adds them where they are seen.
  // The loops stay rolled, so that this rare step takes few registers.
  [mutating] void addNonFinite(Scores weights, Source source, int width) {
    [loop] for (int col = 0; col < width; col += K) {
      real terms[DOWN * ELEMENTS];
      EACH(i, DOWN * ELEMENTS) terms[i] = 0;
      [loop] for (int line = 0; line < PART; ++line) {
        real column[MY_ROWS];
        EACH(r, MY_ROWS) {
          real mine = 0;
          EACH(c, MY_SEEN) mine = mySeen(c) == line ? weights.get(int2(r, c)) : mine;
          column[r] = WaveReadLaneAt(mine, laneThatSees(line));
        }
        EACH(i, DOWN * ELEMENTS) {
          const int2 at = placeOf(i / ELEMENTS, 0, i % ELEMENTS);
          const real streamed = source.area.element(source.first + line, col + mySeen(at.y));
          const bool isLeftOut = or(abs(streamed) < INFINITY, isHidden(column[at.x]));
          terms[i] += isLeftOut ? 0 : column[at.x] * streamed;
        }
      }
      EACH(down, DOWN) EACH(d, width / K) EACH(element, ELEMENTS) {
        const int i = down * (width / K) + d;
        sums[i][element] = sums[i][element] + (d * K == col ? terms[down * ELEMENTS + element] : 0);
      }
    }
    sync();
    source.area.zeroNonFinite(source.first, PART);
    sync();
  }

  // Finite only if all of this thread's sums are.
  real total(int width) {
    real sum = 0;
    EACH(i, DOWN * width / K) EACH(element, ELEMENTS) sum += sums[i][element];
    return sum;
  }

  // Matrix units round the weights. Were they then not to sum to 1, an error in proportion to the
  // values' mean would enter the result, and through delta the gradients.
  real roundingOfRow(int r, real exactSum) {
    const real rounded = rowSum(weightSums[r]);
    return rounded == 0 ? real(1) : exactSum / rounded;
  }

  [mutating] void drain<Writer : IWriter>(Writer writer, int width) {
    drainFragments(sums, DOWN, width / K, TRANSPOSED != 0, int2(teamRow(), 0), writer);
  }
};
