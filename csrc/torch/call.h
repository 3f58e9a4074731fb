// The checked arguments of an attention operator, and the problem that they pose.
//
// The operators can be called directly, so everything that the kernels assume is checked here.
#pragma once

#include "core/problem.h"
#include "torch/tensors.h"

namespace flash::binding {

// The arguments that both operators begin with: the fields of flash_ext.problem.Problem.
struct ProblemArguments {
  using Required = torch::stable::Tensor;
  using Optional = Arguments::OptionalTensor;

  Arguments& in;
  Required query = in.next<Required>(), key = in.next<Required>(), value = in.next<Required>();
  std::array<Optional, kBiases> biases = {in.next<Optional>(), in.next<Optional>(),
                                          in.next<Optional>()};
  Optional slopes = in.next<Optional>(), seed = in.next<Optional>();
  Optional query_offsets = in.next<Optional>(), key_offsets = in.next<Optional>();
  std::optional<double> scale = in.next<std::optional<double>>();
  double softcap = in.next<double>(), dropout_p = in.next<double>();
  Index left = in.next<Index>(), right = in.next<Index>();
  bool bottom_right = in.next<bool>();
  Index first_query = in.next<Index>(), first_key = in.next<Index>();
  bool true_blocks = in.next<bool>();
  BlockSize block = {in.next<Index>(), in.next<Index>()};
};

struct Call {
  Tensor query, key, value;
  std::array<std::optional<Tensor>, kBiases> biases;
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
