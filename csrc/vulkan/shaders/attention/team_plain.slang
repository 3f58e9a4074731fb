// A team's two products in ordinary arithmetic. See team.slang.
//
// The members of a team deal out the columns of its rows. Each multiplies its columns by TEAM
// streamed rows, and they then add up in a tree that leaves each member one whole score per row.
// With kDirect, all teams of a subgroup own the same rows and see different streamed ones.
#pragma once

#include "../tiles/stage.slang"

// The threads that share a row: a team, or with kDirect a subgroup.
static const int SPAN = TEAM + FLOW / kDirect * (SUBGROUP - TEAM);
static const int MY_ROWS = TEAM_ROWS, MY_SEEN = PART / SPAN, MY_QUADS = WIDEST / 4 / TEAM;

uint member() { return lane % TEAM; }
int teamRow() { return subgroup * (SUBGROUP / SPAN) * TEAM_ROWS; }
int myRow(int r) { return thread / SPAN * TEAM_ROWS + r; }
int mySeen(int c) { return c * SPAN + lane % SPAN; }
int2 rowSharers() { return int2(1, SPAN); }

// A member takes N_RUN quads in a row, which makes whole pieces of halves if that is 2.
int myQuadAt(int q) { return dealt(q, member(), TEAM, N_RUN); }
int myColumn(int q) { return 4 * myQuadAt(q); }

// A member's i-th streamed row of a run is row i ^ member. Then partners in the tree want each
// other's sums under the same index, and need not choose.
int slotOf(Area area, uint line, uint quad) {
  return area.start + (line ^ quad / N_RUN % TEAM) * (area.width / 4) + quad;
}

real4 myQuad(Lines from, int line, int q) {
  const int col = myColumn(q - q % N_RUN), last = max(from.limit.y - 4 * N_RUN, 0);
  const uint64_t address =
      from.addressOf(min(line, from.limit.x - 1), has(kRagged) ? min(col, last) : col);
  Piece piece;
#ifndef FLOAT64
  if (PIECE > 4 * N_RUN) piece = loadAligned<8>((uint2*)address).xyxy;
  else
#endif
    piece = loadPiece(address);
  return quadOf(from.holds(line, col) ? piece : Piece(0), q % N_RUN);
}

real4 streamedQuad(Source source, int c, int i, int q) {
  if (FLOW == kDirect) return myQuad(source.lines, mySeen(c) - member() + i, q);
  const int line = source.first + c * TEAM + i;
  return tiles[source.area.start + line * (source.area.width / 4) + myQuadAt(q)];
}

struct Own {
  real4 quads[MY_ROWS * MY_QUADS];

  [mutating] void load(Lines from, int width) {
    EACH(r, MY_ROWS) EACH(q, width / 4 / TEAM) quads[q * MY_ROWS + r] = myQuad(from, myRow(r), q);
  }

  // A member's part of each of its rows' scores with one streamed row.
  void partialScores(out real sums[MY_ROWS], Source source, int width, int c, int i) {
    EACH(q, width / 4 / TEAM) {
      const real4 streamed = streamedQuad(source, c, i, q);
      EACH(r, MY_ROWS) {
        const real4 own = quads[q * MY_ROWS + r];
        real sum =
            q == 0 ? strictProduct(own.x, streamed.x) : strictFma(own.x, streamed.x, sums[r]);
        [ForceUnroll] for (int k = 1; k < 4; ++k)
          sum = strictFma(own[k], streamed[k], sum);
        sums[r] = sum;
      }
    }
  }

  // The same sums as below, to the last bit, with fewer registers and more shuffles.
  [mutating] void multiplyInLoop(inout Scores scores, Source source, int width, int c) {
    [loop] for (int i = 0; i < TEAM; ++i) {
      real sums[MY_ROWS];
      partialScores(sums, source, width, c, i ^ member());
      EACH(r, MY_ROWS) {
        [ForceUnroll] for (int bit = 1; bit < 32; bit *= 2) {
          if (bit < TEAM) sums[r] = joined(sums[r], sums[r], bit);
        }
        const real before = scores.get(int2(r, c));
        if (FLOW == kChunked) sums[r] += before;
        scores.set(int2(r, c), i == member() ? sums[r] : before);
      }
    }
  }

  [mutating] void multiply(inout Scores scores, Source source, int width) {
    const bool isRolled = OPTIONS != kAnyOptions && has(kRolled);
    EACH(c, isRolled ? MY_SEEN : 0) multiplyInLoop(scores, source, width, c);
    EACH(c, isRolled ? 0 : MY_SEEN) {
      real waiting[MY_ROWS * 5];  // for each level of the tree, a sum that lacks its partner
      EACH(i, TEAM) {
        real sums[MY_ROWS];
        partialScores(sums, source, width, c, i);
        EACH(r, MY_ROWS) {
          [ForceUnroll] for (int level = 0; level < 5; ++level) {
            const int bit = 1 << level, below = i & 2 * bit - 1;
            if (below == bit - 1) waiting[5 * r + level] = sums[r];
            if (below == 2 * bit - 1) sums[r] = joined(waiting[5 * r + level], sums[r], bit);
          }
          const int2 at = int2(r, c);
          if (i == TEAM - 1) scores.set(at, FLOW == kChunked ? scores.get(at) + sums[r] : sums[r]);
        }
      }
    }
  }

  static real joined(real first, real second, int bit) {
    const bool swaps = FLOW == kDirect && (lane & bit) != 0;
    return strictDifference(swaps ? second : first, -acrossLanes(swaps ? first : second, bit));
  }
};

struct Sums {
  real4 quads[MY_ROWS * MY_QUADS];

  [mutating] void clear() { EACH(i, MY_ROWS * MY_QUADS) quads[i] = 0; }

  [mutating] void scale(real factors[MY_ROWS], int width) {
    EACH(r, MY_ROWS) EACH(q, width / 4 / TEAM) quads[r * MY_QUADS + q] *= factors[r];
  }

  [mutating] void add(Scores weights, Source source, int width, bool isGuarded) {
    // The backward has just read this tile, which a compiler would otherwise keep in registers.
    if (ROLE != kForward) spirv_asm { OpMemoryBarrier Subgroup AcquireRelease|WorkgroupMemory };
    if (isGuarded) {
      // A loop inside may keep the outer one rolled, and a lone thread's many weights in memory.
      EACH(c, TEAM == 1 ? MY_SEEN : 0) addRow(weights, source, width, c, 0, false, true);
      EACH(c, TEAM == 1 ? 0 : MY_SEEN) {
        [loop] for (int i = 0; i < TEAM; ++i) addRow(weights, source, width, c, i, true, true);
      }
      return;
    }
    EACH(c, MY_SEEN) {
      // Once this is unrolled, a compiler may hold the results of all its shuffles at once.
      [loop] for (int i = 0; isFrugal() && i < TEAM; ++i)
        addRow(weights, source, width, c, i, true, false);
      EACH(i, isFrugal() ? 0 : TEAM) addRow(weights, source, width, c, i, false, false);
    }
  }

  [mutating] void addRow(Scores weights, Source source, int width, int c, int i, bool inLoop, bool skipsHidden) {
    real column[MY_ROWS];
    EACH(r, MY_ROWS) {
      const real mine = weights.get(int2(r, c));
      if (FLOW == kDirect) column[r] = WaveReadLaneAt(mine, lane - member() + i);
      else column[r] = !inLoop && i == 0 ? mine : acrossLanes(mine, i);
    }
    EACH(q, width / 4 / TEAM) {
      const real4 streamed = streamedQuad(source, c, i, q);
      EACH(r, MY_ROWS) {
        const real4 seen = skipsHidden && isHidden(column[r]) ? real4(0) : streamed;
        quads[r * MY_QUADS + q] = fma(real4(column[r]), seen, quads[r * MY_QUADS + q]);
      }
    }
  }

  // Finite only if all of this thread's sums are.
  real total(int width) {
    real4 sum = 0;
    EACH(r, MY_ROWS) EACH(q, width / 4 / TEAM) sum += quads[r * MY_QUADS + q];
    return sum.x + sum.y + sum.z + sum.w;
  }

  real roundingOfRow(int r, real exactSum) { return 1; }

  // The loop keeps the writer's code from being repeated for every row.
  [mutating] void drain<Writer : IWriter>(Writer writer, int width) {
    [loop] for (int r = 0; r < MY_ROWS; ++r) {
      EACH(q, width / 4 / TEAM) {
        real4 values = quads[q];
        [ForceUnroll] for (int k = 0; k < 4; ++k)
          values[k] = sumOverLanes(values[k], TEAM, SPAN);
        if (lane % SPAN < TEAM) writer.write(myRow(r), myColumn(q), values);
      }
      EACH(i, (MY_ROWS - 1) * MY_QUADS) quads[i] = quads[i + MY_QUADS];
    }
  }
};
