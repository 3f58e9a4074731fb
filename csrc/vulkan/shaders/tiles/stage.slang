// Moves a tile from global to shared memory in two steps, between which a workgroup can compute.
//
// Without matrix units, the including shader defines `slotOf`: where a quad of a line goes.
#pragma once

#include "pieces.slang"

#ifdef MATRIX_ELEMENT
typedef uint4 Slot;
#else
typedef real4 Slot;
#endif

groupshared Slot tiles[SHARED];

// A tile's place in shared memory. A `turned` one is stored transposed, for matrix units that load
// quickly only along the sum. A thread then carries two columns of eight lines in two pieces.
struct Area {
  int start, lines, width;
  bool turned;

#ifdef MATRIX_ELEMENT
  int stride() { return matrixSlots(1, select(turned, lines, width)); }
  int end() { return start + select(turned, width, lines) * stride(); }
  real element(uint line, uint col) {
    const uint along = turned ? line : col;
    const uint word = tiles[start + (turned ? col : line) * stride() + along / 8][along / 2 % 4];
    return decodePair(word >> along % 2 * 16, TYPE).x;
  }
  void zeroNonFinite(uint first, uint count) {
    const uint across = (turned ? count : width) / 8, corner = turned ? first / 8 : first * stride();
    [loop] for (uint index = thread; index < count * width / 8; index += THREADS) {
      const uint slot = start + corner + index / across * stride() + index % across;
      const uint exponent = TYPE == kFloat16 ? 0x7C00 : 0x7F80;
      const uint4 words = tiles[slot];
      tiles[slot] = select((words & exponent) == exponent, 0, words & 0xFFFF) |
                    select((words >> 16 & exponent) == exponent, 0, words & 0xFFFF0000);
    }
  }
#else
  int end() { return start + plainSlots(lines, width); }
#endif

  int count() { return lines * width / select(turned, 16, PIECE); }
  int turnOf(int k) { return select(turned, k / 2, k); }
  bool carries(int k) {
    const int first = turnOf(k) * THREADS, all = count();
    return or(first + THREADS <= all, and(first < all, first + thread < all));
  }
  // The line and column at which a thread's k-th piece starts.
  int2 placeOf(int k) {
    const uint index = turnOf(k) * THREADS + thread, step = select(turned, 2, PIECE);
    const uint line = index / (width / step), col = index % (width / step) * step;
    return int2(select(turned, line * 8 + k % 2 * 4, line), col);
  }
};

struct Stage {
  uint offsets[STAGED_PIECES];
  uint stride;  // between the lines of a turned piece
  Piece pieces[STAGED_PIECES];

  // Past the limits of `from`, the last line or piece is repeated. That costs a step nothing.
  [mutating] void aim(Area area, Lines from) {
    stride = from.stride;
    EACH(k, STAGED_PIECES) {
      const int2 at = min(area.placeOf(k), from.limit - int2(1, select(area.turned, 2, PIECE)));
      offsets[k] = from.offsetOf(at.x, at.y);
    }
  }

  // Past the limits of `from`, the tile is zero.
  [mutating] void fetch(Area area, Lines from) {
    EACH(k, STAGED_PIECES) {
      const int2 at = area.placeOf(k);
      const bool isCarried = area.carries(k);
      Piece piece = Piece(0);
      if (and(and(isCarried, !area.turned), from.holds(at.x, at.y)))
        piece = loadPiece(from.isPaged ? from.addressOf(at.x, at.y) : from.corner + offsets[k]);
#ifdef MATRIX_ELEMENT
      [ForceUnroll] for (int i = 0; i < 4; ++i) {
        if (and(and(isCarried, area.turned), from.holds(at.x + i, at.y)))
          piece[i] = *(uint*)(from.isPaged ? from.addressOf(at.x + i, at.y)
                                           : from.corner + i * stride + offsets[k]);
      }
#endif
      pieces[k] = piece;
    }
  }

  void commit(Area area) {
    EACH(k, STAGED_PIECES) {
      const int2 at = area.placeOf(k);
#ifdef MATRIX_ELEMENT
      if (and(area.carries(k), area.turned)) {
        const uint4 upper = pieces[k & ~1], lower = pieces[min(k | 1, STAGED_PIECES - 1)];
        const uint4 even = uint4(upper.xz, lower.xz), odd = uint4(upper.yw, lower.yw);
        tiles[area.start + (at.y + k % 2) * area.stride() + uint(at.x) / 8] =
            k % 2 == 0 ? even & 0xFFFF | odd << 16 : even >> 16 | odd & 0xFFFF0000;
      } else if (area.carries(k)) {
        tiles[area.start + at.x * area.stride() + uint(at.y) / 8] = pieces[k];
      }
#else
      EACH(q, PIECE / 4) {
        if (area.carries(k)) tiles[slotOf(area, at.x, uint(at.y) / 4 + q)] = quadOf(pieces[k], q);
      }
#endif
    }
  }
};

// A loop over a step's parts. It vanishes if there is only one.
#define EACH_PART(first) \
  [loop] for (int first = 0; first < SIDE; first = PART == SIDE ? SIDE : first + PART)
