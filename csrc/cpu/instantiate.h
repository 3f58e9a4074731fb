// The last include of an instruction set's file: the kernels, compiled on that file's primitives.
#pragma once

#include "cpu/backward.h"
#include "cpu/epilogue.h"
#include "cpu/forward.h"
#include "cpu/matmul/blocked.h"

namespace flash::cpu {
namespace {

void run_forward(const Problem& problem, const Threads& threads) {
  (problem.dtype() == DType::kFloat64 ? forward<double> : forward<float>)(problem, threads);
}

void run_backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  (problem.dtype() == DType::kFloat64 ? backward<double> : backward<float>)(problem, gradients,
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

constexpr Kernels kKernels{run_forward, run_backward, run_epilogue, run_matmul, run_multiply_adds};

}  // namespace
}  // namespace flash::cpu
