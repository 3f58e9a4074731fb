// The last include of an instruction set's file: the kernels, compiled on that file's primitives.
#pragma once

#include "cpu/backward.h"
#include "cpu/epilogue.h"
#include "cpu/forward.h"
#include "cpu/linear.h"
#include "cpu/weights.h"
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
      std::min(problem.longest(false), problem.key_width()) >= kCell) {
    ++counters().paired_calls;
    return body.template operator()<PairProducts>();
  }
#endif
  body.template operator()<WideProducts<float>>();
}

// Results of width zero cannot show what has reached the logsumexp or a mask's gradient.
bool shows_nothing_hidden(const Problem& problem, bool is_finite) {
  return (is_finite && problem.key_width() * problem.value_width() > 0) || !problem.may_hide();
}

void zero_dense(const Operand& operand) {
  const Matrix& slice = operand.layout();
  const Index elements = (slice.row_stride ? slice.rows : 1) * (slice.col_stride ? slice.cols : 1);
  if (operand) std::memset(slice.data, 0, operand.slices() * elements * size_of(slice.dtype));
}

// These two run again with the guard on if what is hidden may have reached a result.
void run_forward(const Problem& problem, const Threads& threads) {
  with_products(problem, [&]<class Products>() {
    const auto run = [&](bool guarded) {
      return problem.weights ? forward_with_weights<Products>(problem, threads, guarded)
                             : forward<Products>(problem, threads, guarded);
    };
    if (!shows_nothing_hidden(problem, run(false))) run(true);
  });
}

void run_backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  with_products(problem, [&]<class Products>() {
    const bool is_finite = backward<Products>(problem, gradients, threads, false);
    if (shows_nothing_hidden(problem, is_finite)) return;
    for (const Operand& bias : gradients.biases) zero_dense(bias);
    backward<Products>(problem, gradients, threads, true);
  });
}

void run_row_search(const RowSearch& job, const Threads& threads) {
  (job.grad.dtype == DType::kFloat64 ? find_idle_rows<double> : find_idle_rows<float>)(job,
                                                                                       threads);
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

constexpr Kernels kKernels{run_forward,  run_backward, run_row_search,
                           run_epilogue, run_matmul,   run_multiply_adds};

}  // namespace
}  // namespace flash::cpu
