// A workgroup's block of a product in ordinary arithmetic. Each thread is a team, and sums some
// squares of 4 by 4.
#pragma once

#include "../tiles/stage.slang"

static const int DOWN = TEAM_ROWS / 4, ACROSS = TEAM_COLS / 4;

// A gap after every four lines puts neighbouring threads' squares on different banks.
int slotOf(Area area, uint line, uint quad) {
  return area.start + line * (area.width / 4) + line / 4 + quad;
}

// Four indices across the sum by four steps along it. A tile stays as it lay in global memory,
// since transposing in registers costs nothing.
struct Square {
  real4 lines[4];

  __init(Area area, bool alongSum, uint index, uint depth) {
    const int first = slotOf(area, 4 * (alongSum ? index : depth), alongSum ? depth : index);
    [ForceUnroll] for (int i = 0; i < 4; ++i)
      lines[i] = tiles[first + i * (area.width / 4)];
  }

  real4 at(bool alongSum, int step) {
    if (!alongSum) return lines[step];
    return real4(lines[0][step], lines[1][step], lines[2][step], lines[3][step]);
  }
};

struct Product {
  real4 sums[TEAM_ROWS * ACROSS];

  static int rowSquare(int r) { return dealt(r, thread / (COLS / TEAM_COLS), ROWS / TEAM_ROWS, 1); }
  static int colSquare(int c) { return dealt(c, thread % (COLS / TEAM_COLS), COLS / TEAM_COLS, 1); }

  [mutating] void clear() { EACH(i, TEAM_ROWS * ACROSS) sums[i] = 0; }

  [mutating] void add(Area leftTile, Area rightTile) {
    EACH_PART(first) EACH(d, PART / 4) {
      const uint depth = uint(first) / 4 + d;
      Square right[ACROSS];
      EACH(c, ACROSS) right[c] = Square(rightTile, alongSum(kRight), colSquare(c), depth);
      EACH(r, DOWN) {
        const Square left = Square(leftTile, alongSum(kLeft), rowSquare(r), depth);
        EACH(c, ACROSS) addSquare(r, c, left, right[c]);
      }
    }
  }

  [mutating] void addSquare(int r, int c, Square left, Square right) {
    [ForceUnroll] for (int step = 0; step < 4; ++step) {
      const real4 down = left.at(alongSum(kLeft), step), across = right.at(alongSum(kRight), step);
      [ForceUnroll] for (int i = 0; i < 4; ++i) {
        const int at = (4 * r + i) * ACROSS + c;
        sums[at] = fma(real4(down[i]), across, sums[at]);
      }
    }
  }

  // The loop keeps the writer's code from being repeated for every row.
  [mutating] void drain<Writer : IWriter>(Writer writer) {
    [loop] for (uint row = 0; row < TEAM_ROWS; ++row) {
      EACH(c, ACROSS) writer.write(4 * rowSquare(row / 4) + row % 4, 4 * colSquare(c), sums[c]);
      EACH(i, (TEAM_ROWS - 1) * ACROSS) sums[i] = sums[i + ACROSS];
    }
  }
};
