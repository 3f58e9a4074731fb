#pragma once

#include "core/matrix.h"

namespace flash::binding {

// Whether linear layers of this floating-point type run on our matrix product, or on torch's.
void use_own_product(DType dtype, bool use);

}  // namespace flash::binding
