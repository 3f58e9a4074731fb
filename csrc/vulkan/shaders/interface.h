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
static const int kOwnConstants = 28;

// ---- elementwise.slang

static const int kOperands = 5, kRank = 6, kPerThread = 4;

struct ElementwiseSegment {
  uint64_t operand[kOperands];  // addresses or Numbers; the first is the result
  uint count, first_group;
};

struct ElementwiseArgs {
  uint size[kRank];  // innermost first; the outermost follows from the count
  uint stride[kOperands * kRank];
  uint random_keys[4];
  int random_threshold;
  uint segment_count;
  ElementwiseSegment segments[kSegments];
};

// ---- reduce.slang: [outer][length][inner] -> [outer][chunk][inner]

static const int kSum = 0, kSumOfSquares = 1, kSumOfMagnitudes = 2, kMax = 3, kMin = 4;
static const int kMaxMagnitude = 5;

struct ReduceSegment {
  uint64_t input, output;
  uint length, first_group;
};

struct ReduceArgs {
  Number divisor;
  uint outer, inner, chunk, lanes;  // `lanes` threads share an output
  uint take_root, segment_count;
  ReduceSegment segments[kSegments];
};

// ---- rows.slang

static const int kSoftmax = 0, kLogSoftmax = 1, kSoftmaxBackward = 2, kLogSoftmaxBackward = 3;
static const int kLayerNorm = 4, kLayerNormBackward = 5;

struct RowsArgs {
  uint64_t input, output, grad;  // for a softmax's backward, `input` is its result
  uint64_t weight, bias, mean, inverse_deviation;
  Number epsilon;
  uint rows, cols, lanes, unused;
};

// ---- index.slang

static const int kGather = 0, kScatterAdd = 1;
static const int kScatterChunk = 4096;

// Gather: output[i][j] = input[i * row_step + index[i] * index_step + j].
// Scatter: output[index[i]][j] += input[i][j].
struct IndexArgs {
  uint64_t input, output, index, fault;
  int64_t row_step, index_step, bound, ignored;
  uint rows, cols, has_ignored, unused;
};

#ifdef __cplusplus
}  // namespace flash::vulkan::gpu
#endif
