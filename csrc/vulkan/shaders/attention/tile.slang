// What turns inner products into scores: the scale, the cap, ALiBi, the masks and the band. Both
// passes must get the same scores to the last bit, so nothing here may be fused differently.
#pragma once

#include "stream.slang"

bool isSparse(int mask) { return mask == 0 && (LOOKUPS & kSparse) != 0; }

// What a thread needs to know of one head's own rows.
struct Head {
  Matrix masks[2], slopes;  // with the own rows as their rows
  uint dropoutKeys[MY_ROWS];

  static Matrix ownFirst(int view, bool isUsed, uint head, int type) {
    if (!isUsed) return Matrix(0, 0, 0, type, 0, 0, false);
    const Matrix matrix = matrixOf(view, head, block.query_end, block.key_end, type);
    return byKey() ? matrix.transposed() : matrix;
  }

  [mutating] void start(inout Stream stream) {
    [ForceUnroll] for (int m = 0; m < 2; ++m)
      masks[m] =
          ownFirst(kMask + m, maskType(m) >= 0, stream.head, isSparse(m) ? kInt64 : maskType(m));
    slopes = ownFirst(kSlopes, has(kAlibi), stream.head, kReal);
    EACH(r, MY_ROWS) dropoutKeys[r] = stream.dropoutKey(byKey(), block.first + myRow(r));
  }

  bool keeps(inout Stream stream, int part, int r, int c) {
    return stream.bits.keeps(dropoutKeys[r] ^ stream.keyAt(part + mySeen(c)));
  }
};

// The soft cap's derivative, from its result.
real capSlope(real capped) {
  const real ratio = capped * (1 / number(args.softcap));
  return has(kSoftcap) ? 1 - ratio * ratio : 1;
}

// One part of a tile, as a subgroup sees it.
struct Tile {
  int start;
  bool isMixed[2], isGuarded;

  __init(inout Stream stream, int part) {
    start = stream.startOf(stream.current) + part;
    isGuarded = stream.guardsTile();
    [ForceUnroll] for (int m = 0; m < 2; ++m)
      isMixed[m] = maskType(m) >= 0 && stream.currentCovers[m] == kMixed;
  }

  // No subgroup may pass over a barrier. On lavapipe that goes even for a subgroup's own.
  bool isNeeded() {
    const int first = block.first + teamRow();
    const int2 reach = reachOf(first, subgroupRows());
    if (FLOW == kChunked || HANDOVER == kThroughShared) return true;
    return or(isGuarded, first < ownEnd() && start < reach.y && start + PART > reach.x);
  }

  bool crossesEdge() {
    return start + PART > streamedEnd() ||
           crossesBand(int2(block.first + teamRow(), start), int2(subgroupRows(), PART));
  }

  void scaleAndCap(inout Scores scores) {
    EACH_SCORE(r, c) SCORE(scores, r, c) = strictProduct(SCORE(scores, r, c), number(args.scale));
    if (!has(kSoftcap)) return;
    const real cap = number(args.softcap), inverse = divide(1, cap);
    EACH_SCORE(r, c) {
      const real ratio = strictProduct(SCORE(scores, r, c), inverse);
      SCORE(scores, r, c) = strictProduct(cap, hyperbolicTangent(ratio));
    }
  }

  // Past the matrix's ends, whose scores are hidden or dropped, it repeats the last element.
  real element(Matrix from, int r, int c) {
    const uint64_t row = from.addressOf(min(block.first + myRow(r), from.rows - 1), 0);
    const uint stride = uint(from.col_stride) * sizeOf(from.type);
    const uint64_t at = row + uint64_t(uint(min(start + mySeen(c), from.cols - 1))) * stride;
    return loadBias(at, from.type);
  }

  // The same for a sparse mask. A tile's streamed rows lie in one of its blocks.
  real pooledElement(Matrix map, int r, int c) {
    const int own = min(block.first + myRow(r), map.rows - 1), streamed = start + mySeen(c);
    const uint entry = entryAt(map, own, min(start, map.cols - 1));
    return pooledBias(args.pool, entry, byKey() ? streamed : own, byKey() ? own : streamed);
  }

  // A hidden score becomes -inf even if it was NaN, as it would in a tile that is skipped.
  void addBias(inout Scores scores, Head head) {
    if (has(kAlibi)) {
      EACH_SCORE(r, c) {
        const real distance = real(abs(ahead(block.first + myRow(r), start + mySeen(c))));
        const real slope = element(head.slopes, byKey() ? 0 : r, byKey() ? c : 0);
        SCORE(scores, r, c) -= strictProduct(slope, distance);
      }
    }
    [ForceUnroll] for (int m = 0; m < 2; ++m) {
      if (!isMixed[m]) continue;
      EACH_SCORE(r, c) {
        const Matrix mask = head.masks[m];
        const real bias = isSparse(m) ? pooledElement(mask, r, c) : element(mask, r, c);
        const real score = SCORE(scores, r, c);
        const bool hidden = bias == -INFINITY || (m > 0 && score == -INFINITY);
        SCORE(scores, r, c) = hidden ? -INFINITY : strictDifference(score, -bias);
      }
    }
    if (!crossesEdge()) return;
    EACH_SCORE(r, c) {
      const int streamed = start + mySeen(c);
      const uint inBand = ahead(block.first + myRow(r), streamed) + args.left;
      const bool isVisible = and(streamed < streamedEnd(), inBand <= args.left + args.right);
      SCORE(scores, r, c) = isVisible ? SCORE(scores, r, c) : -INFINITY;
    }
  }
};
