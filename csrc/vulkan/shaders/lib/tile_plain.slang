// The tile product in ordinary arithmetic, blocked in each thread's registers.
#pragma once

typedef real4 Quad;

static const int STRIDE = SIDE_QUADS + 1;
static const int LEFT_QUADS = ROWS * STRIDE;
groupshared Quad tiles[SLOTS * LEFT_QUADS + SIDE * STRIDE];

Quad loadQuad(Matrix from, int row, int col) { return from.quad(row, col); }
Quad toQuad(real4 values) { return values; }
real4 asMultiplied(real4 values) { return values; }

// Tiles are always kept by row, so one that was read by column is transposed here.
void putQuad(int start, int line, int quad, int across, bool byColumn, Quad values) {
  if (!byColumn) {
    tiles[start + line * STRIDE + quad] = values;
    return;
  }
  [ForceUnroll] for (int k = 0; k < 4; ++k)
    tiles[start + (4 * quad + k) * STRIDE + line / 4][line % 4] = values[k];
}

static const int DOWN = THREADS / ACROSS;
static const int MY_ROWS = ROWS / DOWN, MY_QUADS = SIDE_QUADS / ACROSS;

struct Accumulator {
  real4 sums[MY_ROWS * MY_QUADS];

  static int rowOf(int index) { return thread / ACROSS + index / MY_QUADS * DOWN; }
  static int quadOf(int index) { return thread % ACROSS + index % MY_QUADS * ACROSS; }

  [mutating] void clear() {
    [unroll] for (int i = 0; i < MY_ROWS * MY_QUADS; ++i)
      sums[i] = 0;
  }

  [mutating] void multiplyAdd(int slot, bool leftByColumn, bool rightByColumn) {
    for (int depth = 0; depth < SIDE_QUADS; ++depth) {
      real4 left[MY_ROWS];
      [unroll] for (int r = 0; r < MY_ROWS; ++r)
        left[r] = tiles[slot * LEFT_QUADS + rowOf(r * MY_QUADS) * STRIDE + depth];
      [ForceUnroll] for (int k = 0; k < 4; ++k) {
        [unroll] for (int q = 0; q < MY_QUADS; ++q) {
          const real4 right = tiles[SLOTS * LEFT_QUADS + (4 * depth + k) * STRIDE + quadOf(q)];
          [unroll] for (int r = 0; r < MY_ROWS; ++r) {
            sums[r * MY_QUADS + q] = fma(real4(left[r][k]), right, sums[r * MY_QUADS + q]);
          }
        }
      }
    }
  }

  [mutating] void scaleRows() {
    [unroll] for (int i = 0; i < MY_ROWS * MY_QUADS; ++i)
      sums[i] *= rowFactors[rowOf(i)];
  }

  void spill() {
    [unroll] for (int i = 0; i < MY_ROWS * MY_QUADS; ++i)
      spilled[rowOf(i) * SPILL_STRIDE + quadOf(i)] = sums[i];
  }
};
