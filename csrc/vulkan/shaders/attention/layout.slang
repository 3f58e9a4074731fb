// Which thread holds which element of a fragment. Vulkan leaves that to the driver, so the host
// names a layout, and layout_check.slang tries it before attention relies on it.
//
// A fragment of scores has a team's own rows on one side and streamed rows on the other. They are
// its M and N, or if TRANSPOSED its N and M, whichever makes it cheap to use as the next factor.
#pragma once

#include "../tiles/fragments.slang"

static const int M_LANES = SUBGROUP / N_LANES, ELEMENTS = M * N / SUBGROUP;
static const int FRAGMENT_ROWS = M + TRANSPOSED * (N - M);  // and K streamed ones
static const int ROWS_PER_LANE = FRAGMENT_ROWS / (M_LANES + TRANSPOSED * (N_LANES - M_LANES));
static const int SEEN_PER_LANE = ELEMENTS / ROWS_PER_LANE;

// Where a lane's `index`-th own row and streamed row lie, counted on through the next fragments.
int alongM(int index, uint by) { return dealt(index, by / N_LANES, M_LANES, M_RUN); }
int alongN(int index, uint by) { return dealt(index, by % N_LANES, N_LANES, N_RUN); }
int ownAt(int index, uint by) {
  return select(TRANSPOSED != 0, alongN(index, by), alongM(index, by));
}
int seenAt(int index, uint by) {
  return select(TRANSPOSED != 0, alongM(index, by), alongN(index, by));
}

// Those two indices for an element of a fragment.
int2 indicesOf(int element) {
  const int down = M / M_LANES, m = element / N_RUN % down;
  const int n = element % N_RUN + element / (N_RUN * down) * N_RUN;
  return select(TRANSPOSED != 0, int2(n, m), int2(m, n));
}

groupshared MATRIX_ELEMENT handedOver[(HANDOVER + 1) / 2 * (THREADS * ELEMENTS - 1) + 1];

// A fragment of own rows, as a factor. Only one of the two is used.
struct Factor {
  Left left;
  Right right;

  [mutating] void set(int element, MATRIX_ELEMENT value) {
    // The length guards a layout that is about to fail its check.
    if (and(TRANSPOSED != 0, element < Right.GetLength())) right[element] = value;
    if (and(TRANSPOSED == 0, element < Left.GetLength())) left[element] = value;
  }

  [mutating] void clear() {
    left = Left(MATRIX_ELEMENT(0.0f));
    right = Right(MATRIX_ELEMENT(0.0f));
  }

  // From a thread's elements, two to a word, in the order of a fragment of sums.
  [mutating] void take(uint words[ELEMENTS / 2], int handover = HANDOVER) {
    const uint start = subgroup * M * N;
    clear();
    if (handover == kThroughShared) GroupMemoryBarrierWithWaveSync();
    EACH(w, ELEMENTS / 2) {
      // On RDNA 3 a lane sums every other row of a column, but needs them all in a factor.
      const uint other = handover == kSwapHalves ? acrossLanes(words[w], 16) : 0;
      const Pair mine = bit_cast<Pair>(words[w]);
      const Pair even = bit_cast<Pair>(lane < 16 ? words[w] : other);
      const Pair odd = bit_cast<Pair>(lane < 16 ? other : words[w]);
      [ForceUnroll] for (int i = 0; i < 2; ++i) {
        const int2 at = indicesOf(2 * w + i);
        if (handover == kInPlace) {
          set(2 * w + i, mine[i]);
        } else if (handover == kSwapHalves) {
          set(4 * w + 2 * i, even[i]);
          set(4 * w + 2 * i + 1, odd[i]);
        } else {
          handedOver[start + ownAt(at.x, lane) * K + seenAt(at.y, lane)] = mine[i];
        }
      }
    }
    if (handover != kThroughShared) return;
    GroupMemoryBarrierWithWaveSync();
    if (TRANSPOSED != 0) right = Right.Load<kByColumn>(handedOver, start, K);
    else left = Left.Load<kByRow>(handedOver, start, K);
  }

  // The other factor, from a tile.
  [mutating] void loadStreamed(Area area, bool alongSum, int index, int depth) {
    if (TRANSPOSED != 0) left = loadLeft(area, alongSum, index, depth);
    else right = loadRight(area, alongSum, index, depth);
  }

  Sum timesPlus(Factor streamed, Sum sum) {
    if (TRANSPOSED != 0) return multiplyAdd(streamed.left, right, sum);
    return multiplyAdd(left, streamed.right, sum);
  }
};
