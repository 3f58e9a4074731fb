// One head's matrix of a View, read and written four columns, a quad, at a time.
#pragma once

#include "common.slang"

static const int4 kLanes = int4(0, 1, 2, 3);

// Quads at an edge, or out of alignment, go element by element in loops, to keep the code small.
struct Matrix {
  uint64_t address;
  int64_t row_stride, col_stride;
  int type;
  int rows, cols;  // from here on, loads give zeros and stores do nothing

  Matrix transposed() { return Matrix(address, col_stride, row_stride, type, cols, rows); }

  int64_t offset(int row, int col) { return row * row_stride + col * col_stride; }
  uint64_t addressOf(int row, int col) { return address + offset(row, col) * sizeOf(type); }
  real get(int row, int col) { return load(address, offset(row, col), type); }
  void set(int row, int col, real value) { store(address, offset(row, col), type, value); }

  // Whether one aligned access covers the quad.
  bool isWide(int row, int col) {
    return col_stride == 1 && col + 4 <= cols &&
           (uint(addressOf(row, col)) & (4 * sizeOf(type) - 1)) == 0;
  }

  // The bits of a quad of 16-bit elements.
  uint2 rawQuad(int row, int col) {
    if (row >= rows) return 0;
    if (isWide(row, col)) return loadAligned<8>((uint2*)addressOf(row, col));
    uint4 bits = 0;
    [loop] for (int k = 0; k < min(4, cols - col); ++k) {
      bits = select(kLanes == k, uint4(*(uint16_t*)addressOf(row, col + k)), bits);
    }
    return bits.xz | bits.yw << 16;
  }

  // For floating-point types and booleans.
  real4 quad(int row, int col) {
    if (type == kFloat16 || type == kBFloat16) {
      const uint2 bits = rawQuad(row, col);
      return real4(float4(decodePair(bits.x, type), decodePair(bits.y, type)));
    }
    real4 values = 0;
    if (row >= rows) return values;
    if (type == kFloat32 && isWide(row, col))
      return real4(loadAligned<16>((float4*)addressOf(row, col)));
    [loop] for (int k = 0; k < min(4, cols - col); ++k) {
      const int64_t at = offset(row, col + k);
      real value;
      if (type == kReal) value = load(address, at, kReal);
      else if (kReal != kFloat32 && type == kFloat32) value = load(address, at, kFloat32);
      else value = load(address, at, kBool);
      values = select(kLanes == k, real4(value), values);
    }
    return values;
  }

  // For floating-point types.
  void setQuad(int row, int col, real4 values) {
    if (row >= rows) return;
    if (type == kFloat16 || type == kBFloat16) {
      uint4 bits;
      [ForceUnroll] for (int k = 0; k < 4; ++k)
        bits[k] = encode16(float(values[k]), type);
      if (isWide(row, col))
        return storeAligned<8>((uint2*)addressOf(row, col), bits.xz | bits.yw << 16);
      [loop] for (int k = 0; k < min(4, cols - col); ++k)
        *(uint16_t*)addressOf(row, col + k) = uint16_t(bits[k]);
      return;
    }
    if (kReal == kFloat32 && isWide(row, col))
      return storeAligned<16>((float4*)addressOf(row, col), float4(values));
    [loop] for (int k = 0; k < min(4, cols - col); ++k)
      store(address, offset(row, col + k), kReal, values[k]);
  }
};

Matrix matrixOf(View view, uint head, int rows, int cols, int type) {
  int64_t offset = 0;
  [ForceUnroll] for (int a = 0; a < kAxes; ++a) {
    if (a < view.axis_count)
      offset += head / view.axes[a].heads_per_step % view.axes[a].size * view.axes[a].stride;
  }
  return Matrix(view.address + offset * sizeOf(type), view.row_stride, view.col_stride, type, rows,
                cols);
}

// The `member`-th of the heads that share a slice of the view.
uint headOf(View view, uint slice, uint member) {
  uint head = 0, covered = 1;
  [ForceUnroll] for (int a = 0; a < kAxes; ++a) {
    if (a >= view.axis_count) continue;
    const Axis axis = view.axes[a];
    const uint shared = axis.heads_per_step / covered;
    head += member % shared * covered + slice % axis.size * axis.heads_per_step;
    member /= shared;
    slice /= axis.size;
    covered = axis.heads_per_step * axis.size;
  }
  return head + member * covered;
}
