// Tries a layout of the fragments on the driver, with the code that attention would use. It also
// tries the conversion to halves, and sets a bit for each fault in the word that it is given.
#include "tiled_interface.h"

ConstantBuffer<MatmulArgs> args;

#include "tiles/pieces.slang"

static const int FRAGMENTS = 1;

#include "attention/layout.slang"

// Small whole numbers, whose products and sums are exact in both types.
float ownValue(int row, int depth) { return row * K + depth - 128; }
float streamedValue(int line, int depth) { return (line * (7 + depth) + depth * depth * 3) % 31; }

// Ties go to the even neighbour, and anything above a tie goes up.
bool roundsToNearest() {
  const float unit = (TYPE == kFloat16 ? 1.0f / 1024 : 1.0f / 128) * number(args.alpha);
  const float2 ties = decodePair(encodePair(1 + unit * float2(0.5, 1.5), TYPE), TYPE);
  const float2 others = decodePair(encodePair(1 + unit * float2(0.25, 0.75), TYPE), TYPE);
  return all(ties == 1 + unit * float2(0, 2)) && all(others == 1 + unit * float2(0, 1));
}

[shader("compute")] [numthreads(THREADS, 1, 1)]
void main() {
  PRESERVE_SPECIAL_VALUES;
  startThread();
  const Area area = Area(0, K, K, false);
  for (int index = lane; index < K * K / 8; index += SUBGROUP) {
    const int line = index / (K / 8), first = index % (K / 8) * 8;
    uint4 piece;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      const int depth = first + 2 * i;
      const float2 values = {streamedValue(line, depth), streamedValue(line, depth + 1)};
      piece[i] = encodePair(values, TYPE);
    }
    tiles[line * area.stride() + first / 8] = piece;
  }
  sync();

  uint words[ELEMENTS / 2];
  EACH(w, ELEMENTS / 2) {
    const int2 first = indicesOf(2 * w), next = indicesOf(2 * w + 1);
    words[w] = encodePair(float2(ownValue(ownAt(first.x, lane), seenAt(first.y, lane)),
                                 ownValue(ownAt(next.x, lane), seenAt(next.y, lane))), TYPE);
  }
  Factor own, streamed;
  own.take(words);
  streamed.loadStreamed(area, true, 0, 0);
  const Sum product = own.timesPlus(streamed, Sum(0.0f));

  bool isRight = Sum.GetLength() == ELEMENTS;
  EACH(element, ELEMENTS) {
    const int2 at = indicesOf(element);
    float expected = 0;
    for (int depth = 0; depth < K; ++depth)
      expected += ownValue(ownAt(at.x, lane), depth) * streamedValue(seenAt(at.y, lane), depth);
    isRight = isRight && product[element] == expected;
  }
  const int faults = (WaveActiveAllTrue(isRight) ? 0 : kWrongLayout) |
                     (roundsToNearest() ? 0 : kWrongRounding);
  if (lane == 0) *(int*)args.partials = faults;
}
