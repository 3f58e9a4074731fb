// The one description of an attention problem, which travels from the binding to the kernels.
#pragma once

#include <array>

#include "core/dropout.h"
#include "core/operand.h"

namespace flash {

// Query i may see key j when lowest <= j - i <= highest.
struct Band {
  static constexpr Index kUnbounded = Index{1} << 60;

  Index lowest = -kUnbounded, highest = kUnbounded;

  // The keys that some of these queries see, and those that all of them see.
  Range seen_by_any(Range queries) const { return {queries.begin + lowest, queries.end + highest}; }
  Range seen_by_all(Range queries) const {
    return {queries.end - 1 + lowest, queries.begin + highest + 1};
  }
};

// Queries and keys in a block of work. 0 leaves the choice to the kernel.
struct BlockSize {
  Index queries = 0, keys = 0;
};

// The modules have two masks, and their sum would be as large as the scores.
constexpr int kMasks = 2;

// The columns of `Problem::state`, which the forward leaves for the backward. The maximum and the
// sum stay apart because their logsumexp loses the sum under a huge bias. For half types the result
// may follow unrounded: the backward subtracts it from a near-equal value.
constexpr Index kStateMax = 0, kStateSum = 1, kStateResult = 2;

struct Problem {
  Index heads = 0;
  Operand query;                      // L x D
  Operand key;                        // S x D
  Operand value;                      // S x Dv
  std::array<Operand, kMasks> masks;  // L x S, optional
  double scale = 1;
  Band band;
  Dropout dropout;
  BlockSize block;

  Operand out;    // L x Dv
  Operand state;  // L x 2 or L x (2 + Dv), in the compute type

  DType dtype() const { return query.layout().dtype; }
  Index queries() const { return query.layout().rows; }
  Index keys() const { return key.layout().rows; }
  Index key_width() const { return query.layout().cols; }
  Index value_width() const { return value.layout().cols; }
  bool keeps_result() const { return state.layout().cols > kStateResult; }
};

struct Gradients {
  Operand out;
  Operand query, key, value;          // written in full
  std::array<Operand, kMasks> masks;  // optional; zeroed beforehand, in the compute type
};

}  // namespace flash
