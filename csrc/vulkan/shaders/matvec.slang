// Products of up to ROWS rows with a matrix, whose speed is that of reading the matrix. Nothing is
// staged: each thread loads pieces of it, and multiplies them by every row.
//
// A team of neighbouring lanes shares TEAM_COLS columns, and deals out the sum a piece at a time.
#include "lib/epilogue.slang"
#include "tiles/pieces.slang"

static const int QUADS = TEAM_COLS / 4, TEAMS = SUBGROUP / TEAM;

bool alongSum() { return (ROLE & kRightByColumn) != 0; }

struct Sums {
  real4 quads[ROWS * QUADS];

  // Adds the terms from `depth` on, a piece of them. Only the last of a sum can lie past its end.
  [mutating] void add(Matrix left, Matrix right, int col, int depth, bool mayEnd) {
    if (mayEnd && depth >= args.depth) return;
    Piece block[PIECE];
    EACH(i, alongSum() ? TEAM_COLS : PIECE) {
      const int line = alongSum() ? min(col + i, args.cols - 1) : depth + i;
      block[i] = Piece(0);
      if (alongSum() || !mayEnd || line < args.depth)
        block[i] = loadPiece(right.addressOf(line, alongSum() ? depth : col));
    }
    EACH(r, ROWS) {
      const Piece row = loadPiece(left.addressOf(min(r, left.rows - 1), depth));
      EACH(d, PIECE / 4) EACH(q, QUADS) {
        const real4 terms = quadOf(row, d);
        real4 sum = quads[r * QUADS + q];
        [ForceUnroll] for (int i = 0; i < 4; ++i) {
          if (!alongSum()) {
            sum = fma(real4(terms[i]), quadOf(block[4 * d + i], q), sum);
          } else {
            const real4 weights = quadOf(block[i], d);
            [ForceUnroll] for (int k = 0; k < 4; ++k)
              sum[i] = fma(terms[k], weights[k], sum[i]);
          }
        }
        quads[r * QUADS + q] = sum;
      }
    }
  }
};

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startThread();
  const uint down = ceilDiv(args.rows, ROWS), across = ceilDiv(args.cols, COLS);
  const uint group = dispatch.first_group + id.x, share = group / (down * across);
  const uint batch = share / args.round.splits, split = share % args.round.splits;
  // Neighbouring lanes read neighbouring pieces, whichever way the matrix lies.
  const uint member = lane / TEAMS, team = subgroup * TEAMS + lane % TEAMS;
  findOwnRanges(batch);
  const int row = ownRows.x + group / across % down * ROWS;
  const int col = group % across * COLS + team * TEAM_COLS;
  if (has(kGroupsRows) && row >= ownRows.y) return;

  Matrix left = matrixOf(kLeft, batch, ownRows.y - row, args.depth, TYPE, true);
  left.address = left.addressOf(row, 0);
  Matrix right = matrixOf(kRight, batch, args.depth, args.cols, TYPE);
  if (alongSum()) right = right.transposed();
  right.wide = true;
  const int loaded = min(col, args.cols - 1 & -TEAM_COLS);

  Sums sums;
  EACH(i, ROWS * QUADS) sums.quads[i] = 0;
  const int2 steps = stepsOf(split, ceilDiv(args.depth, SIDE));
  const int end = min(steps.y * SIDE, args.depth);
  int depth = steps.x * SIDE;
  for (; depth + SIDE <= end; depth += SIDE) {
    EACH(p, SIDE / PART) sums.add(left, right, loaded, depth + p * PART + member * PIECE, false);
  }
  [loop] for (; depth < end; depth += PART)
    sums.add(left, right, loaded, depth + member * PIECE, true);

  EACH(i, ROWS * QUADS) {
    [ForceUnroll] for (int k = 0; k < 4; ++k)
      sums.quads[i][k] = sumOverLanes(sums.quads[i][k], TEAMS, SUBGROUP);
  }
  const Epilogue epilogue = Epilogue(batch, split, int2(row, col), has(kPartial));
  [loop] for (uint mine = member; mine < ROWS * QUADS; mine += TEAM) {
    real4 values = 0;
    EACH(i, ROWS * QUADS) values = mine == i ? sums.quads[i] : values;
    epilogue.write(mine / QUADS, mine % QUADS * 4, values);
  }
}
