// What a workgroup owns, and how the other side's rows reach it.
//
// It owns ROWS queries and streams keys past them, SIDE at a time, or by key the other way round.
// Each side has two operands. Number 0 gives the scores: the queries or the keys. Number 1 is the
// values, or the gradient of the result.
#pragma once

#include "../tiled_interface.h"

// See `startAfresh`.
struct Arguments {
  AttentionArgs only[1];
};
ConstantBuffer<Arguments> arguments;
static uint unknownZero = 0;
#define args arguments.only[unknownZero]

#include "../lib/dropout.slang"
#include "results.slang"
#include "team.slang"

bool byKey() { return ROLE > kQueryGradient; }
int widthOf(int operand) { return select(operand == 0, KEY_WIDTH, VALUE_WIDTH); }
int columnsOf(int operand) { return operand == 0 ? args.key_width : args.value_width; }
int maskType(int mask) { return (options() >> kMaskOptions + 4 * mask & 15) - 1; }

// A workgroup's job: a block of one owner's rows, a slice of its results' columns, and a split of
// the steps. An owner is a head, or by key the heads that share their keys or their mask.
static Block block;
static uint group, owner, slice, split;

void startAttention(uint number) {
  startThread(unknownZero);
  group = number;
  number += unknownZero;
  slice = number % args.column_slices;
  number /= args.column_slices;
  split = number % args.round.splits;
  number /= args.round.splits;
  owner = number / args.block_count;
  const uint index = number % args.block_count;
  block = args.whole;
  // Under the causal rule the last queries and the first keys take longest, so they start first.
  block.first = (byKey() ? index : args.block_count - 1 - index) * ROWS;
  if (args.blocks != 0) block = ((Block*)args.blocks)[index];
}

// Goes between two stages of a shader. A compiler that saw the same arguments and indices in both
// would keep them, and all that follows from them, in registers through the first stage's loop.
void startAfresh() {
  unknownZero = args.zero;
  startAttention(group);
}

int ownEnd() { return byKey() ? block.key_end : block.query_end; }
int streamedEnd() { return byKey() ? block.query_end : block.key_end; }
int firstColumn() { return FLOW == kChunked ? slice * WIDEST : 0; }

// The streamed rows that the band lets some own rows meet, as [x, y).
int2 reachOf(int first, int count) {
  const int last = min(first + count, ownEnd()) - 1;
  if (!byKey()) {
    return int2(max(block.key_begin, block.origin + first * args.query_step - args.left),
                min(block.key_end, block.origin + last * args.query_step + args.right + 1));
  }
  if (args.query_step == 0) return int2(block.query_begin, block.query_end);
  return int2(max(block.query_begin, first - block.origin - args.right),
              min(block.query_end, last - block.origin + args.left + 1));
}

// How far the key of a score is ahead of its query.
int ahead(int own, int streamed) {
  const int query = byKey() ? streamed : own, key = byKey() ? own : streamed;
  return key - block.origin - (query & -args.query_step);
}

// Whether the band hides any score of so many own rows and streamed rows, from these on.
bool crossesBand(int2 first, int2 count) {
  const int2 last = first + count - 1;
  const int one = ahead(first.x, last.y), other = ahead(last.x, first.y);
  return min(one, other) < -args.left || max(one, other) > args.right;
}

Lines linesOf(bool ofKeys, int operand, uint head, int first, int end, int col) {
  const int view = ofKeys ? (operand == 0 ? kKey : kValue) : (operand == 0 ? kQuery : kResultGrad);
  const bool isPaged = ofKeys && (LOOKUPS & kPaged) != 0;
  const Matrix matrix = matrixOf(view, head, end, columnsOf(operand), TYPE);
  Lines lines = Lines(matrix, isPaged ? 0 : first, col);
  if (isPaged) {
    lines.isPaged = true;
    lines.pages = args.pages;
    lines.pageSize = args.page_size;
    lines.firstKey = first;
  }
  if (!has(kRagged)) lines.limit.y = kNoLimit;
  return lines;
}

void loadOwn(inout Own own, int operand, uint head, int col = 0) {
  own.load(linesOf(byKey(), operand, head, block.first, ownEnd(), col), widthOf(operand));
}

// What goes with each streamed row.
groupshared real4 streamedStatistics[BUFFERS * SIDE];
groupshared uint streamedKeys[BUFFERS * SIDE];

// Goes through one head's tiles from the last to the first, and passes over those that a mask
// hides. Only the last tile can be short, so the later fetches check nothing.
struct Stream {
  int2 reach;
  int origin;  // where tile 0 starts
  uint head;
  int lowest, current, next, buffer;
  uint64_t covers[2];
  int2 currentCovers, nextCovers;  // what each mask does to those tiles
  Lines lines[2];
  Stage first, second;
  real4 statistics;
  DropoutBits bits;
  bool isGuarded;

  [mutating] void start(bool guarded) {
    reach = reachOf(block.first, ROWS);
    // A mask's cover has its tiles on a fixed grid.
    origin = maskType(0) >= 0 || maskType(1) >= 0 ? uint(reach.x) / SIDE * SIDE : reach.x;
    buffer = 0;
    isGuarded = guarded;
  }

  bool guardsTile() {
    if (!has(kHides) || !isGuarded) return false;
    return any(currentCovers == kMixed) ||
           crossesBand(int2(block.first, startOf(current)), int2(ROWS, SIDE));
  }

  int tileCount() { return reach.x < reach.y ? (uint(reach.y - origin) + SIDE - 1) / SIDE : 0; }
  int startOf(int tile) { return origin + tile * SIDE; }

  Area areaOf(int operand) {
    const bool turned = and(TURNS != 0, ROLE == kForward);
    const int keySlots = Area(0, SIDE, KEY_WIDTH, false).end();
    const int slots = Area(keySlots, SIDE, VALUE_WIDTH, turned).end();
    const int start = buffer * slots + operand * keySlots;
    return Area(start, SIDE, widthOf(operand), and(turned, operand == 1));
  }

  int coverOf(int mask, int tile) {
    if (maskType(mask) < 0) return kClear;
    const uint stride = uint(byKey() ? args.views[kCover + mask].row_stride
                                     : args.views[kCover + mask].col_stride);
    return *(int*)(covers[mask] + 4 * tile * stride);
  }

  // Makes the next tile the highest visible one from `tile` down.
  [mutating] void seek(int tile) {
    next = tile;
    nextCovers = kClear;
    if (maskType(0) < 0 && maskType(1) < 0) return;
    ++next;
    do {
      nextCovers = kClear;
      if (--next >= lowest) nextCovers = int2(coverOf(0, next), coverOf(1, next));
    } while (any(nextCovers == kHidden));
  }

  // Those of the tiles [x, y) that have a query which is not idle, and any between them.
  int2 busyPart(int2 range) {
    const int2 busy = loadAligned<8>((int2*)args.busy + head);
    if (!byKey()) return block.first < busy.y && block.first + ROWS > busy.x ? range : int2(0);
    const uint2 offsets = max(busy - origin, 0);
    return int2(max(range.x, offsets.x / SIDE), min(range.y, (offsets.y + SIDE - 1) / SIDE));
  }

  // Starts on a head's tiles [x, y).
  [mutating] void open(uint newHead, int2 range) {
    head = newHead;
    [ForceUnroll] for (int i = 0; i < 2; ++i) {
      lines[i] = linesOf(!byKey(), i, head, origin, reach.y, 0);
      covers[i] = 0;
      if (maskType(i) < 0) continue;
      Matrix cover = matrixOf(kCover + i, head, 0, 0, kInt32);
      if (byKey()) cover = cover.transposed();
      covers[i] = cover.addressOf(uint(block.first) / ROWS, uint(origin) / SIDE);
    }
    bits = DropoutBits(uint4(0), 0);
    if (has(kDropout)) bits = dropoutBits(args.dropout, head);
    first.aim(areaOf(0), unlimited(lines[0]));
    second.aim(areaOf(1), unlimited(lines[1]));
    if (ROLE != kForward && args.busy != 0) range = busyPart(range);
    lowest = range.x;
    seek(range.y - 1);
    fetch(true);
  }

  static Lines unlimited(Lines some) {
    some.limit = kNoLimit;
    return some;
  }

  Lines linesAt(int operand, int tile, bool mayBeShort) {
    Lines some = lines[operand];
    if (some.isPaged) some.firstKey += tile * SIDE;
    else some.corner += uint64_t(uint(tile * SIDE)) * some.stride;
    some.limit.x = mayBeShort ? min(reach.y - startOf(tile), SIDE) : kNoLimit;
    return some;
  }

  Stage fetched(int operand, Lines some) {
    Stage stage;
    stage.aim(areaOf(operand), unlimited(some));
    stage.fetch(areaOf(operand), some);
    return stage;
  }

  bool hasNext() { return next >= lowest; }

  [mutating] void fetch(bool mayBeShort) {
    if (!hasNext()) return;
    if (FLOW == kStaged && !isGuarded) {
      first.fetch(areaOf(0), linesAt(0, next, mayBeShort));
      second.fetch(areaOf(1), linesAt(1, next, mayBeShort));
    }
    if (byKey()) statistics = statisticsOf(head, startOf(next) + thread % SIDE);
  }

  uint dropoutKey(bool ofKey, int index) {
    return ofKey ? bits.columnKey(args.dropout.first_column + index)
                 : bits.rowKey(args.dropout.first_row + index);
  }

  // Makes the next tile the current one, and sends for the one after it.
  [mutating] void advance() {
    current = next;
    currentCovers = nextCovers;
    buffer ^= BUFFERS - 1;
    if (FLOW != kDirect) {
      if (BUFFERS == 1) sync();
      if (FLOW == kStaged && !isGuarded) {
        first.commit(areaOf(0));
        second.commit(areaOf(1));
      } else if (FLOW == kStaged) {  // the guard takes the registers of the tiles fetched ahead
        [ForceUnroll] for (int i = 0; i < 2; ++i)
          fetched(i, linesAt(i, current, true)).commit(areaOf(i));
      }
      if (byKey() && thread < SIDE) streamedStatistics[buffer * SIDE + thread] = statistics;
      if (has(kDropout) && thread < SIDE)
        streamedKeys[buffer * SIDE + thread] = dropoutKey(!byKey(), startOf(current) + thread);
      sync();
    }
    seek(current - 1);
    fetch(false);
  }

  // These two take a position in the current tile.
  real4 statisticsAt(int seen) { return streamedStatistics[buffer * SIDE + seen]; }
  uint keyAt(int seen) {
    if (FLOW == kDirect) return dropoutKey(!byKey(), startOf(current) + seen);
    return streamedKeys[buffer * SIDE + seen];
  }

  // A part of the current tile, from column `col` on.
  [mutating] Source source(int operand, int part, int col) {
    Lines some = linesAt(operand, current, true);
    if (FLOW == kChunked) {
      some.corner += col * sizeOf(TYPE);
      some.limit.y -= col;
      const Stage stage = fetched(operand, some);
      sync();
      stage.commit(areaOf(operand));
      sync();
    }
    return Source(areaOf(operand), part, some);
  }

  // own * transpose(streamed)
  [mutating] Scores innerProducts(inout Own own, int operand, int part) {
    Scores products;
    products.clear();
    [loop] for (int col = 0; FLOW == kChunked && col < columnsOf(operand); col += WIDEST) {
      loadOwn(own, operand, head, col);
      own.multiply(products, source(operand, part, col), widthOf(operand));
    }
    if (FLOW != kChunked) own.multiply(products, source(operand, part, 0), widthOf(operand));
    return products;
  }

  // sums += weights * streamed
  [mutating] void accumulate(inout Sums sums, Scores weights, int operand, int part) {
    sums.add(weights, source(operand, part, firstColumn()), widthOf(operand), guardsTile());
  }
};

// Sums over a stream.
interface IAttempt {
  [mutating] void run(inout Stream stream);
  real total();  // finite only if all of this thread's sums are
};

bool hasFailed<Attempt : IAttempt>(inout Attempt attempt) {
  return has(kHides) && ROLE != kMaskGradient && anyInWorkgroup(!(abs(attempt.total()) < INFINITY));
}

// A hidden score has weight zero, but zero times NaN is NaN. That is rare, so a workgroup guards
// against it only in a second attempt. In the "apart" variant the first attempt has code of its
// own, which the guard cannot slow. That takes twice as long to compile.
void runAttempts<Attempt : IAttempt>(inout Attempt attempt) {
  Stream stream;
  stream.start(false);
#ifdef ATTEMPTS_APART
  attempt.run(stream);
  if (hasFailed(attempt)) {
    startAfresh();
    stream.start(true);
    attempt.run(stream);
  }
  startAfresh();
#else
  bool again;
  do {
    attempt.run(stream);
    again = !stream.isGuarded && hasFailed(attempt);
    stream.isGuarded = has(kHides);
  } while (again);
#endif
}
