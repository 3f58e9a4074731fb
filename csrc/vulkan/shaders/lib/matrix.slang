// One head's matrix of a View, read and written four columns, a quad, at a time.
//
// The shader that includes this has arguments `args`, with an array of `views`.
#pragma once

#include "../tiled_interface.h"
#include "common.slang"

static const int4 kLanes = int4(0, 1, 2, 3);

real4 decodeQuad(uint2 bits, int type) {
  return real4(float4(decodePair(bits.x, type), decodePair(bits.y, type)));
}

// What an element of a mask adds to its score.
real loadBias(uint64_t at, int type) {
  if (type == kBool || type == kBlock)
    return (*(uint8_t*)at != 0) == (type == kBool) ? real(0) : -INFINITY;
  if (type == kFloat16 || type == kBFloat16) return real(decodePair(*(uint16_t*)at, type).x);
  return type == kReal ? *(real*)at : real(*(float*)at);
}

// A matrix is `wide` if the host has found its quads to be whole, consecutive and aligned. Other
// quads go element by element in loops, to keep the code small.
struct Matrix {
  uint64_t address;
  int64_t row_stride, col_stride;
  int type;
  int rows, cols;  // from here on, quads load as zeros and are not stored
  bool wide;

  Matrix transposed() { return Matrix(address, col_stride, row_stride, type, cols, rows, false); }

  int64_t offset(int row, int col) {
    return uint(row) * row_stride + (wide ? int64_t(uint(col)) : uint(col) * col_stride);
  }
  uint64_t addressOf(int row, int col) { return address + offset(row, col) * sizeOf(type); }
  real get(int row, int col) { return load(address, offset(row, col), type); }
  void set(int row, int col, real value) { store(address, offset(row, col), type, value); }

  real4 quad(int row, int col) {
    real4 values = 0;
    if (row >= rows || col >= cols) return values;
    if (wide && sizeOf(type) == 2)
      return decodeQuad(loadAligned<8>((uint2*)addressOf(row, col)), type);
    if (wide) return loadAligned<16>((real4*)addressOf(row, col));
    [loop] for (int k = 0; k < min(4, cols - col); ++k)
      values = select(kLanes == k, real4(get(row, col + k)), values);
    return values;
  }

  void setQuad(int row, int col, real4 values) {
    if (row >= rows || col >= cols) return;
    if (wide && sizeOf(type) == 2) {
      const uint2 bits = {encodePair(float2(values.xy), type), encodePair(float2(values.zw), type)};
      storeAligned<8>((uint2*)addressOf(row, col), bits);
    } else if (wide) {
      storeAligned<16>((real4*)addressOf(row, col), values);
    } else {
      [loop] for (int k = 0; k < min(4, cols - col); ++k) {
        set(row, col + k, values.x);
        values = values.yzwx;
      }
    }
  }
};

uint quotient(uint n, Divisor by) {
  return uint(uint64_t(n) * by.multiplier >> 32 + int(firstbithigh(by.value - 1)));
}
uint remainder(uint n, Divisor by) { return n - quotient(n, by) * by.value; }

bool isGiven(int view) { return args.views[view].address != 0; }

Matrix matrixOf(int view, uint head, int rows, int cols, int type, bool wide = false) {
  int64_t offset = 0;
  [loop] for (int a = 0; a < args.views[view].axis_count; ++a) {
    const Axis axis = args.views[view].axes[a];
    offset += remainder(quotient(head, axis.heads_per_step), axis.size) * axis.stride;
  }
  return Matrix(args.views[view].address + offset * sizeOf(type), args.views[view].row_stride,
                args.views[view].col_stride, type, rows, cols, wide);
}

// The entry of a sparse mask's map for a score, and what that block of the pool adds to the score.
uint entryAt(Matrix map, uint row, uint col) {
  return *(uint*)map.addressOf(row / kPoolSide, col / kPoolSide);
}
real pooledBias(Pool pool, uint entry, uint query, uint key) {
  const uint64_t block = pool.address + uint64_t(min(entry, pool.last)) * kPoolSide * kPoolSide;
  return loadBias(block + (query % kPoolSide * kPoolSide + key % kPoolSide), kBool);
}

// The `member`-th of the heads that share a slice of the view.
uint headOf(int view, uint slice, uint member) {
  uint head = 0, covered = 1;
  [loop] for (int a = 0; a < args.views[view].axis_count; ++a) {
    const Axis axis = args.views[view].axes[a];
    const uint shared = axis.heads_per_step.value / covered;
    head += member % shared * covered + remainder(slice, axis.size) * axis.heads_per_step.value;
    member /= shared;
    slice = quotient(slice, axis.size);
    covered = axis.heads_per_step.value * axis.size.value;
  }
  return head + member * covered;
}

// The `index`-th of a run of dense matrices of partial sums, whose rows are padded to whole quads.
Matrix partialSums(uint64_t address, uint index, int rows, int cols) {
  const int stride = cols + 3 & ~3;
  return Matrix(address + uint64_t(index) * rows * stride * sizeOf(kReal), stride, 1, kReal, rows,
                stride, true);
}

// Takes a block of sums, a quad at a time.
interface IWriter {
  void write(int row, int col, real4 values);
};
