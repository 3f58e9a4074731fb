// A linear layer's backward, which each back end runs in its own way of leaving out idle rows.
#pragma once

#include "core/linear.h"
#include "torch/tensors.h"

namespace flash::binding {

struct LinearBackward {
  using Results = std::array<std::optional<Tensor>, 3>;

  Tensor grad;
  std::optional<Tensor> input, weight;
  Epilogue epilogue;           // all but its input and result
  std::array<bool, 3> wanted;  // the gradients of the input, the weight and the bias

  // The multiply-adds that each row takes part in.
  double work_per_row() const;
  // What a row of `grad` is multiplied by, apart from the weight.
  std::array<Matrix, 2> factors() const;
  // With `epilogue.source_rows`, it takes only those rows of `grad`, and `input` holds no others.
  // `idle_runs` goes to the back end's products.
  Results run(const char* idle_runs = nullptr) const;
};

inline Shape with_width(Shape shape, Index width) {
  shape.back() = width;
  return shape;
}

}  // namespace flash::binding
