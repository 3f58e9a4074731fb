// Attention's entry points, on one kind of products.
#pragma once

#include "cpu/backward.h"
#include "cpu/forward.h"
#include "cpu/weights.h"

namespace flash::cpu {
namespace {

template <class Products>
bool any_forward(const Problem& problem, const Threads& threads, bool guarded) {
  return problem.weights ? forward_with_weights<Products>(problem, threads, guarded)
                         : forward<Products>(problem, threads, guarded);
}

template <class Products>
constexpr AttentionKernels kAttention{any_forward<Products>, backward<Products>};

}  // namespace
}  // namespace flash::cpu
