// What the host hands to the shaders. Both C++ and Slang compile this file, in the scalar layout.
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

// ---- the tiled shaders

static const int kAxes = 5;

struct Axis {
  uint heads_per_step, size;
  int64_t stride;
};

// A flash::Operand. Its address is 0 if it is absent.
struct View {
  uint64_t address;
  int64_t row_stride, col_stride;
  int type, axis_count;
  Axis axes[kAxes];
};

struct DropoutArgs {
  int64_t seed;
  uint64_t seeds;  // if there are several: one per `heads_per_seed` heads
  Number gain;
  uint heads_per_seed, enabled;
  int threshold, first_row, first_column, unused;
};

static const int kNoActivation = 0, kRelu = 1, kGelu = 2;

struct EpilogueArgs {
  View input, output, residual, saved;
  DropoutArgs dropout;
  int activation, backward, rows, cols;
};

// A long sum takes several dispatches, or rounds, each over a range of its steps. All but the last
// leave their partial sums in the compute type.
struct Round {
  int first_step, steps, is_last, unused;
};

// product = alpha * left * right + beta * addend, and then the epilogue.
struct MatmulArgs {
  View left, right, addend, sums;
  EpilogueArgs epilogue;  // its input, if present, receives the product
  Number alpha, beta;
  Round round;
  int depth, unused;
};

// Some of a sequence's queries or keys, which one workgroup owns.
struct Block {
  int first, query_begin, query_end, key_begin, key_end, origin;
};

static const int kQueryGradient = 0, kKeyGradients = 1, kMaskGradient = 2;  // attention_backward
static const int kMergeSplits = 0, kPrepareBackward = 1;                    // attention_rows
static const int kRowLanes = 8;                                             // its threads per row

struct AttentionArgs {
  View query, key, value, masks[2], sinks, slopes, result, state, lse;
  View result_grad, lse_grad;
  View targets[2], sums[2];  // what this dispatch computes, and its partial sums
  // Per head and query. Forward: each split's maximum and sum. Backward: the maximum, the inverse
  // sum, delta and the logsumexp's gradient.
  uint64_t statistics;
  uint64_t blocks;  // a Block each, for packed sequences
  DropoutArgs dropout;
  Number scale, softcap;
  Round round;
  Block whole;  // without packing
  int left, right, query_step;
  int heads, queries, keys, key_width, value_width;
  int block_count, column_slices, splits, members, keeps_result, unused;
};

#ifdef __cplusplus
}  // namespace flash::vulkan::gpu
#endif
