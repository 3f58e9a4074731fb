// Cooperative matrices, or fragments: 16-bit factors, summed in float32 by a subgroup.
//
// The including shader defines FRAGMENTS, the most sums that a subgroup keeps in one block.
#pragma once

#include "stage.slang"

using namespace linalg;

// Slang takes no specialisation constant as a type's argument. The build replaces each literal
// 70000 + i in a matrix type with constant i.
typedef CoopMat<MATRIX_ELEMENT, MemoryScope.Subgroup, 70018, 70020, CoopMatMatrixUse.MatrixA> Left;
typedef CoopMat<MATRIX_ELEMENT, MemoryScope.Subgroup, 70020, 70019, CoopMatMatrixUse.MatrixB> Right;
typedef CoopMat<float, MemoryScope.Subgroup, 70018, 70019, CoopMatMatrixUse.MatrixAccumulator> Sum;

static const let kByRow = CoopMatMatrixLayout.RowMajor;
static const let kByColumn = CoopMatMatrixLayout.ColumnMajor;

Sum multiplyAdd(Left left, Right right, Sum sum) {
  return coopMatMulAdd<float, false>(left, right, sum);
}

// These two load the factor at `depth` along the sum and at `index` across it. `alongSum` says
// whether the tile's lines ran along the sum in global memory.
int factorSlot(Area area, bool alongSum, int index, int depth) {
  const bool byIndex = alongSum || area.turned;
  return area.start + (byIndex ? index : depth) * area.stride() + uint(byIndex ? depth : index) / 8;
}
Left loadLeft(Area area, bool alongSum, int index, int depth) {
  const int slot = factorSlot(area, alongSum, index, depth);
  if (alongSum || area.turned) return Left.Load<kByRow>(tiles, slot, area.stride());
  return Left.Load<kByColumn>(tiles, slot, area.stride());
}
Right loadRight(Area area, bool alongSum, int index, int depth) {
  const int slot = factorSlot(area, alongSum, index, depth);
  if (alongSum || area.turned) return Right.Load<kByColumn>(tiles, slot, area.stride());
  return Right.Load<kByRow>(tiles, slot, area.stride());
}

// Hands a block of sums, `down` by `across` fragments, to `writer`. It passes through the tiles'
// memory two fragments at a time, so that neighbouring threads write neighbouring quads.
void drainFragments<Writer : IWriter>(inout Sum sums[FRAGMENTS], int down, int across,
                                      bool transposed, int2 corner, Writer writer) {
  const uint height = transposed ? N : M, width = transposed ? M : N, quads = width / 2;
  const uint stride = drainSlots(1, width), start = subgroup * drainSlots(height, width);
  const uint pairs = (across + 1) / 2;
  sync();
  [loop] for (uint strip = 0; strip < down * pairs; ++strip) {
    EACH(i, FRAGMENTS) {
      const uint col = i % across, at = start + col % 2 * width / 4;
      if (i < down * across && strip == i / across * pairs + col / 2) {
        if (transposed) sums[i].Store<kByColumn>(tiles, at, stride);
        else sums[i].Store<kByRow>(tiles, at, stride);
      }
    }
    GroupMemoryBarrierWithWaveSync();
    EACH(k, height * quads / SUBGROUP) {
      const uint row = (k * SUBGROUP + lane) / quads, quad = (k * SUBGROUP + lane) % quads;
      const uint col = strip % pairs * 2 * width + 4 * quad;
      if (across % 2 == 0 || col < across * width) {
        writer.write(corner.x + strip / pairs * height + row, corner.y + col,
                     asfloat(tiles[start + row * stride + quad]));
      }
    }
    GroupMemoryBarrierWithWaveSync();
  }
}
