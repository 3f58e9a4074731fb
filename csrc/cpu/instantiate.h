// The last include of an instruction set's file: the kernels, compiled on that file's primitives.
#pragma once

#include "cpu/backward.h"
#include "cpu/epilogue.h"
#include "cpu/forward.h"
#include "cpu/linear.h"
#ifdef FLASH_MULTIPLIES_PAIRS
#include "cpu/matmul/pair_products.h"
#endif

namespace flash::cpu {
namespace {

// Calls `body.operator()<Products>()` with the products that suit a problem.
template <class Body>
void with_products(const Problem& problem, Body body) {
  Arena arena;
  if (problem.dtype() == DType::kFloat64) return body.template operator()<WideProducts<double>>();
#ifdef FLASH_MULTIPLIES_PAIRS
  // Few queries are bound by memory and narrow heads by the softmax, so neither repays the
  // rounding.
  if (problem.dtype() == DType::kBFloat16 &&
      std::min(problem.queries(), problem.key_width()) >= kCell) {
    ++counters().paired_calls;
    return body.template operator()<PairProducts>();
  }
#endif
  body.template operator()<WideProducts<float>>();
}

void run_forward(const Problem& problem, const Threads& threads) {
  with_products(problem, [&]<class Products>() { forward<Products>(problem, threads); });
}

void run_backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  with_products(problem,
                [&]<class Products>() { backward<Products>(problem, gradients, threads); });
}

void run_epilogue(const Epilogue& job, const Threads& threads) {
  (job.out.dtype == DType::kFloat64 ? epilogue<double> : epilogue<float>)(job, threads);
}

void run_matmul(const Matmul& job, const Epilogue& then, const Threads& threads) {
  (job.out.dtype == DType::kFloat64 ? matmul<double> : matmul<float>)(job, then, threads);
}

double run_multiply_adds(double operations, DType dtype) {
  return (dtype == DType::kFloat64 ? multiply_adds<double> : multiply_adds<float>)(operations);
}

constexpr Kernels kKernels{run_forward, run_backward, run_epilogue, run_matmul, run_multiply_adds};

}  // namespace
}  // namespace flash::cpu
