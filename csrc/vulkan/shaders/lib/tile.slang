// The tile product of attention and matmul: sums += left (ROWS x SIDE) * right (SIDE x SIDE).
//
// Both factors pass through shared memory, in rows that are padded against bank conflicts. Only the
// included header differs between plain arithmetic and cooperative matrices.
#pragma once

#include "matrix.slang"

[vk::constant_id(0)] const int THREADS = 128;
[vk::constant_id(1)] const int ROWS = 64;
[vk::constant_id(2)] const int SIDE = 32;
[vk::constant_id(3)] const int CHUNKS = 1;  // accumulators side by side
[vk::constant_id(4)] const int SLOTS = 1;   // left tiles; those after the first can stay resident
[vk::constant_id(5)] const int TYPE = kFloat32;
// In the plain path, the threads across a tile; with matrices, the subgroup size.
[vk::constant_id(6)] const int ACROSS = 8;
// 7 to 9 are the matrices' M, N and K, and each shader's own constants start at 10.

static const int SIDE_QUADS = SIDE / 4;
static const int OWN_QUADS = ROWS * SIDE_QUADS / THREADS;  // a thread's share of a left tile
static const int SPILL_STRIDE = SIDE_QUADS + 1;

groupshared real4 spilled[ROWS * SPILL_STRIDE];  // an accumulator, where any thread can read it
groupshared real rowFactors[ROWS];

// Numbered by subgroup, so that neighbours can exchange values.
static int thread;

void startThread() {
  const uint subgroup = spirv_asm {
    OpCapability GroupNonUniform;
    result:$$uint = OpLoad builtin(SubgroupId:uint)
  };
  thread = subgroup * WaveGetLaneCount() + WaveGetLaneIndex();
}

#ifdef MATRIX_ELEMENT
#include "tile_matrix.slang"
#else
#include "tile_plain.slang"
#endif

// A tile on its way from global to shared memory. Fetching early hides the latency.
struct Fetched {
  Quad quads[OWN_QUADS];
};

// A tile `byColumn` is read along its columns, because those are consecutive in memory.
Fetched fetch(Matrix from, int row, int col, int rows, bool byColumn) {
  const Matrix source = byColumn ? from.transposed() : from;
  const int2 corner = byColumn ? int2(col, row) : int2(row, col);
  const int across = (byColumn ? rows : SIDE) / 4;
  Fetched tile;
  [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
    const int index = thread + k * THREADS;
    const bool inside = (k + 1) * THREADS <= rows * SIDE_QUADS || index < rows * SIDE_QUADS;
    tile.quads[k] = Quad(0);
    if (inside)
      tile.quads[k] = loadQuad(source, corner.x + index / across, corner.y + index % across * 4);
  }
  return tile;
}

void commit(Fetched tile, int start, int rows, bool byColumn) {
  const int across = (byColumn ? rows : SIDE) / 4;
  [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
    const int index = thread + k * THREADS;
    if ((k + 1) * THREADS <= rows * SIDE_QUADS || index < rows * SIDE_QUADS) {
      putQuad(start, index / across, index % across, across, byColumn, tile.quads[k]);
    }
  }
}

Fetched fetchLeft(Matrix from, int row, int col, bool byColumn) {
  return fetch(from, row, col, ROWS, byColumn);
}
Fetched fetchRight(Matrix from, int row, int col, bool byColumn) {
  return fetch(from, row, col, SIDE, byColumn);
}
void commitLeft(Fetched tile, int slot, bool byColumn) {
  commit(tile, slot * LEFT_QUADS, ROWS, byColumn);
}
void commitRight(Fetched tile, bool byColumn) { commit(tile, SLOTS * LEFT_QUADS, SIDE, byColumn); }

// Where the k-th quad that a thread writes out lies in the tile. Neighbours write neighbours.
int2 outputQuad(int k) {
  const int index = thread + k * THREADS;
  return int2(index / SIDE_QUADS, index % SIDE_QUADS * 4);
}
real4 spilledQuad(int2 at) { return spilled[at.x * SPILL_STRIDE + at.y / 4]; }

// Spills one of several accumulators. The loop keeps their indices constant, so in registers.
void spillChunk(Accumulator sums[CHUNKS], int chunk) {
  sync();
  [unroll] for (int c = 0; c < CHUNKS; ++c) {
    if (c == chunk) sums[c].spill();
  }
  sync();
}
