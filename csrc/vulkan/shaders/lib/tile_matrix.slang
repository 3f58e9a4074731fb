// The tile product on VK_KHR_cooperative_matrix: 16-bit factors, summed in float32. Each subgroup
// owns a band of the tile's rows.
#pragma once

using namespace linalg;

[vk::constant_id(7)] const int M = 16;
[vk::constant_id(8)] const int N = 16;
[vk::constant_id(9)] const int K = 16;

// Slang takes no specialisation constant as a type's argument. The build replaces each literal
// 70000 + i in a matrix type with constant i.
typedef CoopMat<MATRIX_ELEMENT, MemoryScope.Subgroup, 70007, 70009, CoopMatMatrixUse.MatrixA> Left;
typedef CoopMat<MATRIX_ELEMENT, MemoryScope.Subgroup, 70009, 70008, CoopMatMatrixUse.MatrixB> Right;
typedef CoopMat<float, MemoryScope.Subgroup, 70007, 70008, CoopMatMatrixUse.MatrixAccumulator> Sum;

typedef uint2 Quad;

static const int PADDING = 2;  // keeps lines aligned to 16 bytes
static const int LEFT_QUADS = ROWS * (SIDE_QUADS + PADDING);
groupshared Quad tiles[SLOTS * LEFT_QUADS + SIDE * (SIDE_QUADS + PADDING)];

Quad loadQuad(Matrix from, int row, int col) { return from.rawQuad(row, col); }

// Rounds to a factor's precision. Vulkan's conversions may truncate, and drivers optimise one that
// goes there and back away.
float4 asMultiplied(float4 values) {
  const uint last = TYPE == kBFloat16 ? 0x10000 : 0x2000;
  const uint4 bits = asuint(values);
  return asfloat(
      select((bits << 1) > 0xFF000000, uint4(0x7FC00000), (bits + last / 2) & ~(last - 1)));
}

Quad toQuad(float4 values) {
  const float4 rounded = asMultiplied(values);
  if (TYPE == kBFloat16) return asuint(rounded.xz) >> 16 | asuint(rounded.yw);
  return bit_cast<uint2>(half4(rounded));
}

// A tile stays as it was read, since a matrix loads from either layout.
void putQuad(int start, int line, int quad, int across, bool byColumn, Quad values) {
  tiles[start + line * (across + PADDING) + quad] = values;
}

static const int MY_ROWS = ROWS / (THREADS / ACROSS);
static const int SUMS_DOWN = MY_ROWS / M, SUMS_ACROSS = SIDE / N;

struct Accumulator {
  Sum sums[SUMS_DOWN * SUMS_ACROSS];

  static int rowOf(int down) { return thread / ACROSS * MY_ROWS + down * M; }

  [mutating] void clear() {
    [unroll] for (int i = 0; i < SUMS_DOWN * SUMS_ACROSS; ++i)
      sums[i] = Sum(0.0f);
  }

  [mutating] void multiplyAdd(int slot, bool leftByColumn, bool rightByColumn) {
    const int leftStart = slot * LEFT_QUADS, rightStart = SLOTS * LEFT_QUADS;
    const int stride = SIDE_QUADS + PADDING, tallStride = ROWS / 4 + PADDING;
    [unroll] for (int depth = 0; depth < SIDE; depth += K) {
      Left left[SUMS_DOWN];
      [unroll] for (int r = 0; r < SUMS_DOWN; ++r) {
        if (leftByColumn) {
          left[r] = Left.Load<CoopMatMatrixLayout.ColumnMajor>(
              tiles, leftStart + depth * tallStride + rowOf(r) / 4, tallStride);
        } else {
          left[r] = Left.Load<CoopMatMatrixLayout.RowMajor>(
              tiles, leftStart + rowOf(r) * stride + depth / 4, stride);
        }
      }
      [unroll] for (int c = 0; c < SUMS_ACROSS; ++c) {
        Right right;
        if (rightByColumn) {
          right = Right.Load<CoopMatMatrixLayout.ColumnMajor>(
              tiles, rightStart + c * N * stride + depth / 4, stride);
        } else {
          right = Right.Load<CoopMatMatrixLayout.RowMajor>(
              tiles, rightStart + depth * stride + c * N / 4, stride);
        }
        [unroll] for (int r = 0; r < SUMS_DOWN; ++r) {
          sums[r * SUMS_ACROSS + c] =
              coopMatMulAdd<float, false>(left[r], right, sums[r * SUMS_ACROSS + c]);
        }
      }
    }
  }

  // Which thread holds which element is unspecified, but a stride of 0 repeats a column.
  [mutating] void scaleRows() {
    [unroll] for (int r = 0; r < SUMS_DOWN; ++r) {
      const Sum factors = Sum.Load<CoopMatMatrixLayout.ColumnMajor>(rowFactors, rowOf(r), 0);
      [unroll] for (int c = 0; c < SUMS_ACROSS; ++c)
        sums[r * SUMS_ACROSS + c] = sums[r * SUMS_ACROSS + c] * factors;
    }
  }

  void spill() {
    [unroll] for (int i = 0; i < SUMS_DOWN * SUMS_ACROSS; ++i) {
      const int at = rowOf(i / SUMS_ACROSS) * SPILL_STRIDE + i % SUMS_ACROSS * N / 4;
      sums[i].Store<CoopMatMatrixLayout.RowMajor>(spilled, at, SPILL_STRIDE);
    }
  }
};
