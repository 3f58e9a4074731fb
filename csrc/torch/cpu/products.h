#pragma once

#include "core/matrix.h"

namespace flash::binding {

// When linear layers run on our matrix product, and not on torch's.
enum class OwnProduct {
  kNever,
  kForFewRows,
  kUnlessThin,  // also where no side is short
  kAlways,
};

void use_own_product(DType dtype, OwnProduct when);

}  // namespace flash::binding
