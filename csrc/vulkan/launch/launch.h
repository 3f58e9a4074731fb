// The operations that the shaders offer. Pointers are device memory, and types those of gpu::.
#pragma once

#include <bit>

#include "core/linear.h"
#include "core/problem.h"
#include "vulkan/device.h"
#include "vulkan/shaders/interface.h"
#include "vulkan/shaders/operators.h"

namespace flash::vulkan {

inline int power_of_two(Index at_least, Index least, Index most) {
  const Index wanted = std::bit_ceil<std::uint64_t>(at_least);
  return std::bit_floor<std::uint64_t>(std::clamp(wanted, least, most));
}

// Moving an element through memory takes about as long as this many multiply-adds.
constexpr double kWorkPerElement = 64;

// The type that a shader computes in.
enum class Compute { kFloat32, kFloat64, kInt64 };

inline std::string_view flavour_of(Compute compute) {
  constexpr std::string_view kNames[] = {"float32", "float64", "int64"};
  return kNames[int(compute)];
}
inline Compute compute_for(DType dtype) {
  return dtype == DType::kFloat64 ? Compute::kFloat64 : Compute::kFloat32;
}
inline int type_of(Compute compute) {
  constexpr int kTypes[] = {gpu::kFloat32, gpu::kFloat64, gpu::kInt64};
  return kTypes[int(compute)];
}
inline Index bytes_of_type(int type) {
  constexpr Index kBytes[] = {8, 4, 2, 2, 1, 1, 8, 4, 2, 1, 1};
  return kBytes[type];
}
inline gpu::Number number(Compute compute, double value) {
  return compute == Compute::kFloat64 ? std::bit_cast<std::uint64_t>(value)
                                      : std::bit_cast<std::uint32_t>(float(value));
}

// One operator on one or many tensors. Operand 0 is the result.
struct Elementwise {
  struct Segment {
    std::array<std::uint64_t, gpu::kOperands> operands;  // pointers, or the Numbers of immediates
    Index count;
  };

  // Every operand starts as the immediate 1.
  Elementwise(gpu::Operator op, Compute compute, std::size_t tensors)
      : op(op), compute(compute), segments(tensors) {
    types.fill(gpu::kImmediate);
    for (Segment& segment : segments)
      segment.operands.fill(compute == Compute::kInt64 ? 1 : number(compute, 1));
  }

  gpu::Operator op;
  Compute compute;
  std::array<int, gpu::kOperands> types;
  int rank = 1;
  Index sizes[gpu::kRank] = {};  // innermost first
  Index strides[gpu::kOperands][gpu::kRank] = {};
  DropoutBits random;
  struct {
    Index least = 0, bound = 0, ignored = gpu::kNoIndex, stride = 0;
  } lookup;  // see gpu::Step
  std::vector<Segment> segments;
};
void elementwise(Device& device, const Elementwise& job);

// Reduces the middle of dense [outer][length][inner] tensors, one or many.
struct Reduction {
  struct Segment {
    const char* input;
    char* output;
    Index length;
  };

  int how;
  Compute compute;
  int input_type, output_type;
  Index outer = 1, inner = 1;
  bool take_root = false;
  double divisor = 1;
  std::vector<Segment> segments;
  char* positions = nullptr;  // see gpu::ReduceArgs
  const char* input_positions = nullptr;
};
void reduce(Device& device, const Reduction& job);

struct RowOperation {
  static constexpr Index kMostColumns = 1 << 21;

  int operation;
  Compute compute;
  int type, parameter_type;
  Index rows, cols;
  char* output;
  const char *input, *grad = nullptr, *weight = nullptr, *bias = nullptr;
  char *mean = nullptr, *inverse_deviation = nullptr;
  double epsilon = 0;
};
void rows(Device& device, const RowOperation& job);

// Dense numbers of one type, [outer][length][inner], fewer than 2^31 in all.
struct Lines {
  Compute compute;
  int type;
  const char* data;
  Index outer, length, inner = 1;
};
// `how` is gpu::kSum or gpu::kProductOfAll.
void scan(Device& device, int how, const Lines& input, char* output, int output_type);
// Writes the first `keep` of each sorted row, and their positions in it. Equal ones keep their
// order.
void sort(Device& device, const Lines& rows, bool descending, Index keep, char* values,
          char* positions);
// For each of `inputs`, how many of its row of `sorted` come before it.
void search(Device& device, const Lines& sorted, const Lines& inputs, bool after_equals,
            char* positions);
// See gpu::AccumulateArgs. `values` has one row of `inner` for each key.
void accumulate(Device& device, int how, const char* keys, const char* order, const Lines& values,
                char* target, int target_type);

struct AdamStep {
  struct Segment {
    std::array<char*, gpu::kAdamOperands> operands;
    Index count;
  };

  Compute compute;
  int type;
  double rate, beta[2], decay, epsilon;
  bool is_decoupled, maximizes;
  const char *rate_tensor, *grad_scale, *found_inf;
  std::vector<Segment> segments;
};
void adam(Device& device, const AdamStep& job);

// out = alpha * left * right + beta * addend for each of `batch` heads, and then the epilogue.
struct BatchedMatmul {
  Index batch = 1;
  Operand left, right, addend, out;
  double alpha = 1, beta = 1;
  // Optional: where a factor is zero, in runs along the sum, or with `runs_are_rows` down the
  // result.
  const char* idle_runs = nullptr;
  bool runs_are_rows = false;
  // Optional: where each head's range of the result's rows ends, or with `groups_terms` of the sum.
  const char* ends = nullptr;
  bool groups_terms = false;
};
// Answers for runs of rows instead of single ones, in so many bytes of device memory.
Index idle_run_bytes(Index rows);
void find_idle_runs(Device& device, const RowSearch& job);
void matmul(Device& device, const BatchedMatmul& job, const Epilogue& then = {});
void epilogue(Device& device, const Epilogue& job);

// Tries the matrix units, and returns the device's limits with what it found. A type loses them if
// the driver does not round it to the nearest. The layout is the first that the driver really has,
// of those that its vendor suggests.
Limits checked_limits(Device& device);

}  // namespace flash::vulkan
