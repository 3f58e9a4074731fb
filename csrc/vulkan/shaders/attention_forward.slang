// O = softmax(scale * Q K^T + mask) V by the online softmax, for one block of queries.
#include "attention/tile.slang"

// A row's maximum is raised only when a score exceeds it by this much, which spares most steps the
// rescaling. The weights then stay below e^4, which every type holds.
static const real kMargin = 4;

// For each of a thread's rows, the maximum so far and this thread's part of the sum of weights.
struct Softmax {
  real maximum[MY_ROWS], sum[MY_ROWS];

  // A finite start spares a row with no key the case -inf - -inf.
  [mutating] void start() {
    EACH(r, MY_ROWS) {
      maximum[r] = kLowest;
      sum[r] = 0;
    }
  }

  // Turns scores into exp(score - maximum), and brings `out` to that maximum.
  [mutating] void add(inout Scores scores, inout Sums out) {
    real top[MY_ROWS];
    bool grows = false;
    EACH(r, MY_ROWS) {
      top[r] = SCORE(scores, r, 0);
      EACH(c, MY_SEEN - 1) top[r] = max(top[r], SCORE(scores, r, c + 1));
      grows = or(grows, top[r] - maximum[r] > kMargin);
    }
    if (WaveActiveAnyTrue(grows)) {
      real decay[MY_ROWS];
      EACH(r, MY_ROWS) {
        const real highest = rowMaximum(top[r]);
        const real raised = highest - maximum[r] > kMargin ? highest : maximum[r];
        decay[r] = exponential(strictDifference(maximum[r], raised));
        maximum[r] = raised;
        sum[r] *= decay[r];
      }
      out.scale(decay, VALUE_WIDTH);
    }
    EACH_SCORE(r, c) {
      SCORE(scores, r, c) = exponential(strictDifference(SCORE(scores, r, c), maximum[r]));
      sum[r] += SCORE(scores, r, c);
    }
  }

  // Stores the statistics, and leaves `out` as the result, or as a split's part of it.
  void finish(inout Sums out) {
    const RowFinisher finisher = RowFinisher(owner);
    real factors[MY_ROWS];
    EACH(r, MY_ROWS) {
      const int row = block.first + myRow(r);
      const real total = rowSum(sum[r]);
      const bool writes = row < block.query_end && slice == 0 && leadsRow();
      factors[r] = has(kDropout) ? real(1) : out.roundingOfRow(r, total);
      if (!has(kPartial))
        factors[r] *= finisher.finish(min(row, block.query_end - 1), maximum[r], total, writes);
      else if (writes)
        storeAligned<16>((real4*)partialResult(owner, split).addressOf(row, statisticsColumn()),
                         real4(maximum[r], total, 0, 0));
    }
    out.scale(factors, VALUE_WIDTH);
  }
};

// Which of a thread's scores are hidden, which their weights no longer show.
struct Hidden {
  uint words[(MY_ROWS * MY_SEEN + 31) / 32];

  [mutating] void find(Scores scores, bool isWanted) {
    EACH(w, (MY_ROWS * MY_SEEN + 31) / 32) words[w] = 0;
    if (!isWanted) return;
    EACH(i, MY_ROWS * MY_SEEN) words[i / 32] |= scores.values[i] == -INFINITY ? 1u << i % 32 : 0;
  }

  void mark(inout Scores weights) {
    EACH(i, MY_ROWS * MY_SEEN)
      weights.values[i] = (words[i / 32] >> i % 32 & 1) != 0 ? hiddenWeight() : weights.values[i];
  }
};

struct PartialResult : IWriter {
  Matrix sums;

  void write(int row, int col, real4 values) {
    if (block.first + row < block.query_end && firstColumn() + col < args.value_width)
      sums.setQuad(block.first + row, firstColumn() + col, values);
  }
};

struct Forward : IAttempt {
  Own query;
  Softmax softmax;
  Sums out;

  [mutating] void run(inout Stream keys) {
    keys.open(owner, stepsOf(split, keys.tileCount()));
    Head head;
    head.start(keys);
    if (FLOW != kChunked) loadOwn(query, 0, owner);
    softmax.start();
    out.clear();
    while (keys.hasNext()) {
      keys.advance();
      EACH_PART(part) {
        const Tile tile = Tile(keys, part);
        if (tile.isNeeded()) {
          Scores scores = keys.innerProducts(query, 0, part);
          tile.scaleAndCap(scores);
          tile.addBias(scores, head);
          Hidden hidden;
          hidden.find(scores, tile.isGuarded);
          softmax.add(scores, out);
          if (has(kDropout)) {
            EACH_SCORE(r, c)
              SCORE(scores, r, c) = head.keeps(keys, part, r, c) ? SCORE(scores, r, c) : 0;
          }
          if (tile.isGuarded) hidden.mark(scores);
          keys.accumulate(out, scores, 1, part);
        }
      }
    }
  }

  real total() { return out.total(VALUE_WIDTH); }

  [mutating] void write() {
    softmax.finish(out);
    if (has(kPartial)) out.drain(PartialResult(partialResult(owner, split)), VALUE_WIDTH);
    else out.drain(Result(owner, block.query_end, int2(block.first, firstColumn())), VALUE_WIDTH);
  }
};

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
  PRESERVE_SPECIAL_VALUES;
  startAttention(dispatch.first_group + id.x);
  Forward forward;
  runAttempts(forward);
  forward.write();
}
