// Says of each tile of a mask whether it hides all its scores, changes none, or has to be read.
#include "tiled_interface.h"

ConstantBuffer<CoverArgs> args;

#include "lib/matrix.slang"

[vk::constant_id(0)] const int TYPE = kBool;
[vk::constant_id(1)] const int IS_SPARSE = 0;

groupshared uint found;  // bit 0: a score that it changes; bit 1: a score that it does not hide

// The same two bits for a tile of a sparse mask if its map alone tells them, and otherwise 0.
uint bitsByMap(Matrix map, int2 corner, int2 end) {
  uint bits = 0;
  for (int row = corner.x; row < end.x; row += kPoolSide) {
    for (int col = corner.y; col < end.y; col += kPoolSide) {
      const uint entry = entryAt(map, row, col);
      bits |= entry == kHiddenEntry ? 1 : entry == kKeptEntry ? 2 : 4;
    }
  }
  return bits < 4 ? bits : 0;
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint down = ceilDiv(args.rows, args.tile_rows), across = ceilDiv(args.cols, args.tile_cols);
  const uint group = dispatch.first_group + id.x;
  const int2 corner = int2(group / across % down * args.tile_rows, group % across * args.tile_cols);
  const Matrix mask = matrixOf(0, group / across / down, args.rows, args.cols,
                               IS_SPARSE != 0 ? kInt64 : TYPE);
  if (thread == 0) found = 0;
  sync();

  // A tile's sides are powers of two, so the threads cover whole rows of it, or parts of one.
  const int width = min(args.tile_cols, kThreads);
  const int2 end = min(corner + int2(args.tile_rows, args.tile_cols), int2(args.rows, args.cols));
  uint bits = IS_SPARSE != 0 ? bitsByMap(mask, corner, end) : 0;
  const int firstRow = bits != 0 ? end.x : corner.x + thread / width;
  for (int row = firstRow; row < end.x && bits != 3; row += kThreads / width) {
    for (int col = corner.y + thread % width; col < end.y; col += width) {
      const real bias = IS_SPARSE != 0 ? pooledBias(args.pool, entryAt(mask, row, col), row, col)
                                       : loadBias(mask.addressOf(row, col), TYPE);
      bits |= (bias == 0 ? 0 : 1) | (bias == -INFINITY ? 0 : 2);
    }
  }
  if (bits != 0) InterlockedOr(found, bits);
  sync();
  if (thread == 0) ((int*)args.cover)[group] = found == 1 ? kHidden : found == 2 ? kClear : kMixed;
}
