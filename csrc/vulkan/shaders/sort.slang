// A stable merge sort, in which each element finds its own place by binary searches. See SortArgs.
#include "lib/common.slang"

[vk::constant_id(0)] const int OPERATION = kMerge;
[vk::constant_id(1)] const int TYPE = kFloat32;

ConstantBuffer<SortArgs> args;

// As in torch, NaN is the largest number.
bool isLess(real a, real b) { return !isNan(a) && (isNan(b) || a < b); }
bool precedes(real a, real b) { return args.descending != 0 ? isLess(b, a) : isLess(a, b); }

// How many of the sorted numbers in [first, end) come before x.
uint countBefore(uint64_t sorted, uint first, uint end, real x, bool afterEquals) {
  uint low = first;
  while (low < end) {
    const uint middle = low + (end - low) / 2;
    const real y = load(sorted, middle, TYPE);
    if (afterEquals ? !precedes(x, y) : precedes(y, x)) low = middle + 1;
    else end = middle;
  }
  return low - first;
}

void merge(uint item) {
  const uint row = item / args.length, col = item % args.length, start = item - col;
  if (row >= args.rows) return;
  const real x = load(args.input, item, TYPE);
  const uint own = col / args.run, group = own / args.ways;
  const uint runs = (args.length - 1) / args.run + 1;
  uint place = col % args.run;
  for (uint other = group * args.ways; other < min((group + 1) * args.ways, runs); ++other) {
    if (other == own || place >= args.keep) continue;
    const uint first = other * args.run, end = min(first + args.run, args.length);
    place += countBefore(args.input, start + first, start + end, x, other < own);
  }
  if (place >= args.keep) return;
  const uint at = row * args.width + group * args.keep + place;
  store(args.output, at, TYPE, x);
  ((int64_t*)args.positions)[at] =
      args.input_positions == 0 ? int64_t(col) : ((int64_t*)args.input_positions)[item];
}

void search(uint item) {
  const uint row = item / args.width, first = row * args.length;
  if (row >= args.rows) return;
  const real x = load(args.input, item, TYPE);
  ((int64_t*)args.positions)[item] =
      countBefore(args.sorted, first, first + args.length, x, args.after_equals != 0);
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint item = (dispatch.first_group + id.x) * kThreads + thread;
  if (OPERATION == kMerge) merge(item);
  else search(item);
}
