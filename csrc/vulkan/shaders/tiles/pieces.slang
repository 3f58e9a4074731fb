// How the factors of a product are loaded: in aligned pieces of 16 bytes or more, with no checks
// but those for a matrix's end. The host makes an aligned copy of a factor that needs one.
#pragma once

#include "../lib/options.slang"

// Numbered by subgroup, so that neighbours can exchange values.
static uint thread, subgroup, lane;

void startThread(uint zero = 0) {
  subgroup = spirv_asm {
    OpCapability GroupNonUniform;
    result:$$uint = OpLoad builtin(SubgroupId:uint)
  };
  // The remainders only tell the compiler what the ranges are.
  subgroup = (subgroup + zero) % (THREADS / SUBGROUP);
  lane = (WaveGetLaneIndex() + zero) % SUBGROUP;
  thread = subgroup * SUBGROUP + lane;
}

// The value in the lane whose number differs in the bits of `distance`.
T acrossLanes<T>(T value, uint distance) {
  return spirv_asm {
    OpCapability GroupNonUniformShuffle;
    result:$$T = OpGroupNonUniformShuffleXor Subgroup $value $distance
  };
}

// The sum over the lanes whose numbers differ only in the bits from `least` to below `most`.
real sumOverLanes(real value, int least, int most) {
  [ForceUnroll] for (int distance = 1; distance < 128; distance *= 2) {
    if (distance >= least && distance < most) value += acrossLanes(value, distance);
  }
  return value;
}

// Where the `index`-th item of one of `takers` lies, when they take `run` items each in turn.
int dealt(int index, uint taker, int takers, int run) {
  return taker * run + index % run + index / run * run * takers;
}

static const int PIECE = FLASH_PIECE(TYPE);
static const int kNoLimit = 0x7FFFFFFF;

#ifdef FLOAT64
typedef real4 Piece;
real4 quadOf(Piece piece, int which) { return piece; }
#else
typedef uint4 Piece;
real4 quadOf(Piece piece, int which) {
  return PIECE == 4 ? asfloat(piece) : decodeQuad(which == 0 ? piece.xy : piece.zw, TYPE);
}
#endif

Piece loadPiece(uint64_t address) { return loadAligned<16>((Piece*)address); }

// A matrix's lines from some corner on. They are near enough for offsets of 32 bits.
struct Lines {
  uint64_t corner;
  uint stride;  // in bytes
  int2 limit;   // how many lines and columns there are, or kNoLimit where it does not matter
  // The lines of a paged cache are keys from `firstKey` on, and its corner is in its first row.
  bool isPaged;
  uint64_t pages;
  Divisor pageSize;
  uint firstKey;

  __init(Matrix from, int line, int col) {
    corner = from.address + (uint(line) * from.row_stride + uint(col)) * sizeOf(TYPE);
    stride = uint(from.row_stride) * sizeOf(TYPE);
    limit = int2(from.rows - line, (from.cols + PIECE - 1 & -PIECE) - col);
    isPaged = false;
    pages = 0;
    pageSize = Divisor(0, 0);
    firstKey = 0;
  }

  bool holds(int line, int col) {
    return and(or(limit.x == kNoLimit, line < limit.x), or(limit.y == kNoLimit, col < limit.y));
  }
  uint offsetOf(int line, int col) { return line * stride + col * sizeOf(TYPE); }

  uint64_t addressOf(int line, int col) {
    if (!isPaged) return corner + offsetOf(line, col);
    const uint key = firstKey + line, page = quotient(key, pageSize);
    const uint row = ((uint*)pages)[page] + key - page * pageSize.value;
    return corner + uint64_t(row) * stride + offsetOf(0, col);
  }
};
