// What the host hands to the shaders that are not tiled. Both C++ and Slang compile this file, in
// the scalar layout.
#pragma once

#ifdef __cplusplus
#include <cstdint>
namespace flash::vulkan::gpu {
using std::int64_t, std::uint64_t;
using uint = std::uint32_t;
#endif

// How elements are stored. The first seven are flash::DType.
static const int kFloat64 = 0, kFloat32 = 1, kFloat16 = 2, kBFloat16 = 3, kBool = 4, kBlock = 5;
static const int kInt64 = 6, kInt32 = 7, kInt16 = 8, kInt8 = 9, kUInt8 = 10;
static const int kImmediate = 11;  // an operand of an elementwise operator that is a Number

// The bits of a value of the shader's compute type.
typedef uint64_t Number;

static const int kThreads = 256;  // in a workgroup, for all but the tiled shaders
static const int kSegments = 64;  // tensors that one dispatch can work on

// A shader's own specialisation constants have the numbers below this. The constant with this
// number says whether the driver keeps subnormal halves.
static const int kOwnConstants = 29;

// Where shaders report bad input. Each field is 0 until then.
struct Fault {
  int64_t bad_index, index, bound;
  int64_t zero_divisor;
  int64_t assertion;  // one more than its message's number
};

// ---- elementwise.slang

static const int kOperands = 5, kRank = 6, kPerThread = 4, kLinks = 14;
static const int64_t kNoIndex = -0x7FFFFFFFFFFFFFFFll;

// An operator, and how its operands lie.
struct Step {
  uint64_t fault;
  // For the operators that look up an index: it is `ignored`, or lies in [least, bound).
  int64_t least, bound, ignored, index_stride;
  int op, rank, types[kOperands];
  uint size[kRank];  // innermost first; the outermost follows from the count
  uint stride[kOperands * kRank];
  uint random_keys[4];
  int random_threshold;
};

struct ElementwiseSegment {
  uint64_t operand[kOperands];  // addresses or Numbers; the first is the result
  uint count, first_group;
};

struct ElementwiseArgs {
  Step step;
  uint segment_count, unused;
  ElementwiseSegment segments[kSegments];
};

struct Link {
  Step step;
  ElementwiseSegment segment;
};

struct ChainArgs {
  uint link_count, unused;
  Link links[kLinks];
};

// ---- reduce.slang: [outer][length][inner] -> [outer][chunk][inner]

static const int kSum = 0, kSumOfSquares = 1, kSumOfMagnitudes = 2, kMax = 3, kMin = 4;
static const int kMaxMagnitude = 5, kProductOfAll = 6;

struct ReduceSegment {
  uint64_t input, output;
  uint length, first_group;
};

struct ReduceArgs {
  Number divisor;
  // Optional, for the extremes of one segment: where each was first met, and where each input was.
  uint64_t positions, input_positions;
  uint outer, inner, chunk, lanes;  // `lanes` threads share an output
  uint take_root, segment_count;
  ReduceSegment segments[kSegments];
};

// ---- rows.slang

static const int kSoftmax = 0, kLogSoftmax = 1, kSoftmaxBackward = 2, kLogSoftmaxBackward = 3;
static const int kLayerNorm = 4, kLayerNormBackward = 5;  // without a `mean`, an RMS norm's

struct RowsArgs {
  uint64_t input, output, grad;  // for a softmax's backward, `input` is its result
  uint64_t weight, bias, mean, inverse_deviation;
  Number epsilon;
  uint rows, cols, lanes, unused;
};

// ---- scan.slang: running sums or products along the middle of [outer][length][inner]

static const int kScanChunk = 64;

// A thread has one chunk. It leaves its total in `totals`, or else its running values in `output`,
// which go on from the running total of the chunks before it.
struct ScanArgs {
  uint64_t input, output, totals;
  uint outer, length, inner, unused;
};

// ---- sort.slang

static const int kMerge = 0, kSearch = 1;

// Merge: in each row, `ways` sorted runs become one, of which the first `keep` are written.
// Search: finds where each of a row's `width` inputs belongs among its `length` sorted numbers.
struct SortArgs {
  uint64_t input, input_positions, sorted, output, positions;
  uint rows, length, width, run, ways, keep;
  uint descending, after_equals;
};

// ---- accumulate.slang

static const int kRunChunk = 64;

// target[keys[i]] takes in values[order[i]], for rows of `cols` and keys that are sorted. A
// negative key is left out. A run of one key that crosses into a new chunk leaves the rest as a
// carry.
struct AccumulateArgs {
  uint64_t keys, order, values, target, carry_keys, carries;
  uint count, cols;
};

// ---- adam.slang

static const int kParameter = 0, kGradient = 1, kAverage = 2, kSquares = 3, kMostSquares = 4;
static const int kStepCount = 5, kAdamOperands = 6;

struct AdamSegment {
  uint64_t operand[kAdamOperands];
  uint count, first_group;
};

struct AdamArgs {
  uint64_t rate_tensor, grad_scale, found_inf;  // each is 0, or the address of a float
  Number rate, epsilon, decay;
  Number beta[2], one_less_beta[2], log_beta[2];
  uint is_decoupled, maximizes, segment_count, unused;
  AdamSegment segments[kSegments];
};

#ifdef __cplusplus
}  // namespace flash::vulkan::gpu
#endif
