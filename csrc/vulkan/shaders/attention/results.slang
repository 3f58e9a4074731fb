// What the forward leaves in memory, from whichever shader finishes a row.
#pragma once

#include "../lib/math.slang"
#include "../lib/options.slang"

// A number for each of a head's queries, or a null address.
Matrix perQuery(int view, uint head) { return matrixOf(view, head, 0, 0, kReal); }

struct RowFinisher {
  Matrix sinks, state, lse;

  __init(uint head) {
    sinks = perQuery(kSinkView, head);
    state = perQuery(kState, head);
    lse = perQuery(kLse, head);
  }

  // Adds the sink, as one more key. Returns the factor that turns the row's sums into its result,
  // which is zero for a row with no key.
  real finish(int row, real maximum, real sum, bool writes) {
    real decay = 1;
    if (isGiven(kSinkView)) {
      const real sink = sinks.get(row, 0), top = larger(maximum, sink);
      decay = exponential(strictDifference(maximum, top));
      sum = sum * decay + exponential(strictDifference(sink, top));
      maximum = top;
    }
    if (writes) {
      state.set(row, 0, maximum);
      state.set(row, 1, sum);
      if (isGiven(kLse)) lse.set(row, 0, maximum + logarithm(sum));
    }
    return sum == 0 ? real(0) : divide(number(args.dropout.gain) * decay, sum);
  }
};

// A head's result, from `corner` on. For half types the state keeps it unrounded too, after the
// maximum and the sum, which leaves its quads aligned to 8 bytes.
struct Result : IWriter {
  int2 corner;
  Matrix rounded, unrounded;

  __init(uint head, int rows, int2 at) {
    corner = at;
    rounded = matrixOf(kResult, head, rows, args.value_width, TYPE, has(kWideResults));
    unrounded = matrixOf(kState, head, rows, args.value_width, kReal);
    unrounded.address = unrounded.addressOf(0, 2);
  }

  bool keepsUnrounded() { return sizeOf(TYPE) == 2 && args.keeps_result != 0; }

  real4 read(int row, int col) {
    if (!keepsUnrounded()) return rounded.quad(row, col);
    if (!rounded.wide) return unrounded.quad(row, col);
    return loadAligned<8>((real4*)unrounded.addressOf(row, col));
  }

  void write(int rowInBlock, int colInBlock, real4 values) {
    const int row = corner.x + rowInBlock, col = corner.y + colInBlock;
    rounded.setQuad(row, col, values);
    if (!keepsUnrounded()) return;
    if (!rounded.wide) unrounded.setQuad(row, col, values);
    else if (row < rounded.rows && col < rounded.cols)
      storeAligned<8>((real4*)unrounded.addressOf(row, col), values);
  }
};

// One slot of a head's partial results. A row's last quad holds its maximum and its sum.
int statisticsColumn() { return args.value_width + 3 & ~3; }
Matrix partialResult(uint head, int slot) {
  return partialSums(args.partials[0], head * args.slots + slot, args.queries,
                     statisticsColumn() + 4);
}

// The backward's numbers for a query: dS = exp(S - x) * y * (dP * z - w).
real4* statisticsAddress(uint head, int query) {
  return (real4*)args.statistics + (uint64_t(head) * uint(args.queries) + uint(query));
}
real4 statisticsOf(uint head, int query) {
  return loadAligned<16>(statisticsAddress(head, min(query, args.queries - 1)));
}

real sinkWeight(Matrix sinks, int row, real maximum, real inverseSum) {
  return exponential(sinks.get(row, 0) - maximum) * inverseSum;
}
