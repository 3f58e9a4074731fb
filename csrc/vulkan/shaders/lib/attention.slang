// What the attention shaders share: tiles of scores, their masks and their dropout.
//
// A workgroup owns ROWS queries and streams keys past them, SIDE at a time, or with BY_KEY the
// other way round. Between products, each row of a tile is shared by a few neighbouring threads.
#pragma once

#include "dropout.slang"
#include "math.slang"
#include "tile.slang"

ConstantBuffer<AttentionArgs> args;

static const int SHARERS = THREADS / ROWS;

struct Values {
  real4 quads[OWN_QUADS];
};

int myRow() { return thread / SHARERS; }
bool leadsRow() { return thread % SHARERS == 0; }
int myQuad(int k) { return thread % SHARERS + k * SHARERS; }

real sumOf(real4 quad) { return (quad.x + quad.y) + (quad.z + quad.w); }

real rowSum(real value) {
  [unroll] for (int reach = 1; reach < SHARERS; reach *= 2)
    value += WaveReadLaneAt(value, WaveGetLaneIndex() ^ reach);
  return value;
}
real rowMaximum(real value) {
  [unroll] for (int reach = 1; reach < SHARERS; reach *= 2)
    value = max(value, WaveReadLaneAt(value, WaveGetLaneIndex() ^ reach));
  return value;
}

Block blockAt(uint index) {
  if (args.blocks != 0) return ((Block*)args.blocks)[index];
  Block block = args.whole;
  // Under the causal rule the last queries and the first keys take longest, so they start first.
  block.first = (BY_KEY ? index : args.block_count - 1 - index) * ROWS;
  return block;
}

// The streamed rows that the band lets a block meet, as [x, y).
int2 reachOf(Block block) {
  const int last = min(block.first + ROWS, BY_KEY ? block.key_end : block.query_end) - 1;
  if (!BY_KEY) {
    return int2(max(block.key_begin, block.origin + block.first * args.query_step - args.left),
                min(block.key_end, block.origin + last * args.query_step + args.right + 1));
  }
  if (args.query_step == 0) return int2(block.query_begin, block.query_end);
  return int2(max(block.query_begin, block.first - block.origin - args.right),
              min(block.query_end, last - block.origin + args.left + 1));
}

// Stages the owner's rows once, if there are slots for them.
void makeResident(Matrix own, int first, int slot) {
  for (int col = 0; SLOTS > 1 && col < max(own.cols, 1); col += SIDE)
    commitLeft(fetchLeft(own, first, col, false), slot + col / SIDE, false);
}

// own[first...] * transpose(streamed[start...])
Values innerProducts(Matrix own, int first, int slot, Matrix streamed, int start) {
  Accumulator sum;
  sum.clear();
  Fetched nextRight = fetchRight(streamed.transposed(), 0, start, true), nextLeft = nextRight;
  if (SLOTS == 1) nextLeft = fetchLeft(own, first, 0, false);
  [loop] for (int col = 0; col < max(own.cols, 1); col += SIDE) {
    sync();
    if (SLOTS == 1) commitLeft(nextLeft, 0, false);
    commitRight(nextRight, true);
    sync();
    if (col + SIDE < own.cols) {
      if (SLOTS == 1) nextLeft = fetchLeft(own, first, col + SIDE, false);
      nextRight = fetchRight(streamed.transposed(), col + SIDE, start, true);
    }
    sum.multiplyAdd(SLOTS == 1 ? 0 : slot + col / SIDE, false, true);
  }
  sum.spill();
  sync();
  Values values;
  [unroll] for (int k = 0; k < OWN_QUADS; ++k)
    values.quads[k] = spilled[myRow() * SPILL_STRIDE + myQuad(k)];
  return values;
}

// sums = decay * sums + weights * streamed[start...][col...], with `rowFactors` as the decay.
void accumulate(inout Accumulator sums[CHUNKS], bool decays, Values weights, Matrix streamed,
                int start, int col) {
  Fetched next = fetchRight(streamed, start, col, false);
  [unroll] for (int c = 0; c < CHUNKS; ++c) {
    if (col + c * SIDE >= streamed.cols) continue;
    sync();
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      if (c == 0) putQuad(0, myRow(), myQuad(k), SIDE_QUADS, false, toQuad(weights.quads[k]));
    }
    commitRight(next, false);
    sync();
    if (c + 1 < CHUNKS) next = fetchRight(streamed, start, col + (c + 1) * SIDE, false);
    if (decays) sums[c].scaleRows();
    sums[c].multiplyAdd(0, false, false);
  }
}

groupshared int4 lastVisibleStep;     // in x; 16 bytes keep the tiles after it aligned
groupshared uint streamedKeys[SIDE];  // for dropout

void startAttention() {
  startThread();
  if (thread == 0) lastVisibleStep = -1;
  sync();
}

// One step's tile of scores.
struct Tile {
  uint head;
  Block block;
  int start;
  bool isBiased;
  Values bias;  // ALiBi and the masks, and -inf wherever a score is hidden
  DropoutBits bits;
  uint ownKey;

  // Returns whether any score is visible. Every thread gets the same answer.
  [mutating] bool classify(int step) {
    const int2 queries = BY_KEY ? int2(start, start + SIDE) : int2(block.first, block.first + ROWS);
    const int2 keys = BY_KEY ? int2(block.first, block.first + ROWS) : int2(start, start + SIDE);
    const int2 positions = block.origin + int2(queries.x, queries.y - 1) * args.query_step;
    const bool inBand = keys.x >= positions.y - args.left && keys.y - 1 <= positions.x + args.right;
    const bool masked = args.masks[0].address != 0 || args.masks[1].address != 0;
    isBiased = masked || args.slopes.address != 0 || !inBand || queries.y > block.query_end ||
               keys.y > block.key_end;
    if (isBiased) addGeometry();
    if (masked) {
      [loop] for (int m = 0; m < 2; ++m) {
        if (args.masks[m].address != 0) addMask(args.masks[m]);
      }
      bool visible = false;
      [unroll] for (int k = 0; k < OWN_QUADS; ++k)
        visible = visible || !all(bias.quads[k] == -INFINITY);
      if (WaveActiveAnyTrue(visible) && WaveIsFirstLane()) InterlockedMax(lastVisibleStep.x, step);
      sync();
      visible = lastVisibleStep.x == step;
      sync();
      if (!visible) return false;
    }
    if (args.dropout.enabled != 0) {
      bits = dropoutBits(args.dropout, head);
      ownKey = dropoutKey(BY_KEY, block.first + myRow());
      for (int j = thread; j < SIDE; j += THREADS) streamedKeys[j] = dropoutKey(!BY_KEY, start + j);
    }
    return true;
  }

  uint dropoutKey(bool isKey, int index) {
    return isKey ? bits.columnKey(args.dropout.first_column + index)
                 : bits.rowKey(args.dropout.first_row + index);
  }

  [mutating] void addGeometry() {
    const int4 own = block.first + myRow();
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      const int4 streamed = start + 4 * myQuad(k) + int4(0, 1, 2, 3);
      const int4 query = BY_KEY ? streamed : own, key = BY_KEY ? own : streamed;
      const int4 ahead = key - block.origin - query * args.query_step;
      real4 alibi = 0;
      if (args.slopes.address != 0) {
        Matrix slopes = matrixOf(args.slopes, head, block.query_end, block.key_end, kReal);
        alibi =
            -(BY_KEY ? slopes.transposed() : slopes).quad(own.x, streamed.x) * real4(abs(ahead));
      }
      const bool4 inside = and(query < block.query_end, key < block.key_end);
      bias.quads[k] = select(and(inside, and(ahead >= -args.left, ahead <= args.right)), alibi,
                             real4(-INFINITY));
    }
  }

  [mutating] void addMask(View view) {
    Matrix mask = matrixOf(view, head, block.query_end, block.key_end, view.type);
    if (BY_KEY) mask = mask.transposed();
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      real4 values = mask.quad(block.first + myRow(), start + 4 * myQuad(k));
      if (mask.type == kBool || mask.type == kBlock) {
        values = select((values != 0) == bool4(mask.type == kBool), real4(0), real4(-INFINITY));
      }
      bias.quads[k] = plus(values, bias.quads[k]);
    }
  }

  // A hidden score is -inf even if it was NaN, as it would be in a tile that is skipped.
  static real4 plus(real4 scores, real4 bias) {
    return select(bias == -INFINITY, bias, scores + bias);
  }

  // Scales and caps the inner products in place. `precise` keeps the passes' scores identical.
  void cap(inout Values values) {
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      precise const real4 scaled = values.quads[k] * number(args.scale);
      values.quads[k] = scaled;
    }
    const real softcap = number(args.softcap);
    if (softcap == 0) return;
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      [ForceUnroll] for (int i = 0; i < 4; ++i) {
        precise const real capped = softcap * hyperbolicTangent(values.quads[k][i] / softcap);
        values.quads[k][i] = capped;
      }
    }
  }

  real4 biased(real4 scores, int k) { return isBiased ? plus(scores, bias.quads[k]) : scores; }
  void addBias(inout Values scores) {
    [unroll] for (int k = 0; k < OWN_QUADS; ++k)
      scores.quads[k] = biased(scores.quads[k], k);
  }

  void drop(inout Values values) {
    if (args.dropout.enabled == 0) return;
    [unroll] for (int k = 0; k < OWN_QUADS; ++k) {
      [ForceUnroll] for (int i = 0; i < 4; ++i) {
        if (!bits.keeps(ownKey ^ streamedKeys[4 * myQuad(k) + i])) values.quads[k][i] = 0;
      }
    }
  }
};

real4 exponentials(real4 x) {
  return real4(exponential(x.x), exponential(x.y), exponential(x.z), exponential(x.w));
}
