// The checked arguments of an attention operator, and the problem that they pose.
//
// The operators can be called directly, so everything that the kernels assume is checked here.
#pragma once

#include "core/problem.h"
#include "torch/frame.h"

namespace flash::binding {

// The arguments that both operators begin with: the fields of flash_ext.problem.Problem.
struct ProblemArguments {
  Frame& frame;
  TorchTensor query = frame.tensor(), key = frame.tensor(), value = frame.tensor();
  std::array<OptionalTensor, kBiases> biases = {frame.optional_tensor(), frame.optional_tensor(),
                                                frame.optional_tensor()};
  OptionalTensor slopes = frame.optional_tensor(), seed = frame.optional_tensor();
  OptionalTensor query_offsets = frame.optional_tensor(), key_offsets = frame.optional_tensor();
  std::optional<double> scale = frame.optional_real();
  double softcap = frame.real(), dropout_p = frame.real();
  Index left = frame.integer(), right = frame.integer();
  bool bottom_right = frame.flag();
  Index first_query = frame.integer(), first_key = frame.integer();
  bool true_blocks = frame.flag();
  BlockSize block = {frame.integer(), frame.integer()};
};

using Biases = std::array<std::optional<Tensor>, kBiases>;

struct Call {
  Tensor query, key, value;
  Biases biases;
  Shape leading;
  Problem problem;

  explicit Call(const ProblemArguments& given);

  DType compute() const { return compute_type(query.dtype()); }
  Shape shape_with(Index cols) const { return with_matrix(leading, query.size(-2), cols); }
  // A tensor that broadcasts to one number of the compute type for each query.
  Operand per_query(const Tensor& tensor) const;

 private:
  void describe_operands();
  Operand describe_mask(const Tensor& mask, bool true_blocks) const;
  void describe_sequences(const ProblemArguments& given);
};

}  // namespace flash::binding
