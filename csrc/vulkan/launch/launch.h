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

// The type that a shader computes in.
enum class Compute { kFloat32, kFloat64, kInt64 };

inline std::string_view flavour_of(Compute compute) {
  constexpr std::string_view kNames[] = {"float32", "float64", "int64"};
  return kNames[int(compute)];
}
inline Compute compute_for(DType dtype) {
  return dtype == DType::kFloat64 ? Compute::kFloat64 : Compute::kFloat32;
}
// For the two floating-point types.
inline int type_of(Compute compute) {
  return compute == Compute::kFloat64 ? gpu::kFloat64 : gpu::kFloat32;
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

// See gpu::IndexArgs. A scatter's output has the compute type.
struct Indexing {
  Compute compute;
  int type, index_type;
  const char *input, *index;
  char* output;
  Index rows, cols, bound;
  Index row_step = 0, index_step = 0;
  std::optional<Index> ignored;
};
void gather(Device& device, const Indexing& job);
void scatter_add(Device& device, const Indexing& job);

// out = alpha * left * right + beta * addend for each of `batch` heads, and then the epilogue.
struct BatchedMatmul {
  Index batch = 1;
  Operand left, right, addend, out;
  double alpha = 1, beta = 1;
  // Optional: where a factor is zero, in runs along the sum, or with `runs_are_rows` down the
  // result.
  const char* idle_runs = nullptr;
  bool runs_are_rows = false;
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
