// The problem that an attention operator's arguments pose.
//
// flash_ext/_arguments has the rules for what users may pass. Anyone can call the operators,
// though, so what the kernels need in order to stay within their memory is checked here.
#pragma once

#include "arguments.h"
#include "core/problem.h"

namespace flash::binding {

using Biases = std::array<std::optional<Tensor>, kBiases>;

struct Call {
  Tensor query, key, value;
  Biases biases;
  Shape leading;
  Problem problem;

  explicit Call(const ProblemFields& given);

  DType compute() const { return compute_type(query.dtype()); }
  Shape shape_with(Index cols) const { return with_matrix(leading, query.size(-2), cols); }
  // A tensor that broadcasts to one number of the compute type for each query.
  Operand per_query(const Tensor& tensor) const;

 private:
  void describe_operands();
  Operand describe_mask(const Tensor& mask, bool true_blocks) const;
  void describe_sparse_mask(const ProblemFields& given);
  void describe_sequences(const ProblemFields& given);
  Range describe_pages(const Matrix& table, Index sequence, Index length);
};

}  // namespace flash::binding
