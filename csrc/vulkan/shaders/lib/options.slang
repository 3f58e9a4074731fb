// The constants and the option bits of tiled_interface.h.
#pragma once

#include "matrix.slang"

#define DECLARE_CONSTANT(number, name, field) [vk::constant_id(number)] const int name = 1;
FLASH_TILE_CONSTANTS(DECLARE_CONSTANT)

int options() { return select(OPTIONS == kAnyOptions, args.options, OPTIONS); }
bool has(int option) { return (options() & option) != 0; }

// The steps that one split takes in this round, out of a sum of `total`, as [x, y).
int2 stepsOf(int split, int total) {
  const int each = (uint(total) + args.round.splits - 1) / args.round.splits;
  const int first = split * each + args.round.first_step;
  return int2(first, min(min(first + args.round.steps, (split + 1) * each), total));
}

// Adds to the sums that earlier rounds have left.
void addPartial(Matrix sums, int row, int col, real4 values) {
  if (args.round.first_step > 0) values += sums.quad(row, col);
  sums.setQuad(row, col, values);
}
