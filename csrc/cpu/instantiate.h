// The last include of an instruction set's file: the kernels, compiled on that file's primitives.
#pragma once

#include "cpu/attention.h"
#include "cpu/epilogue.h"
#include "cpu/linear.h"

namespace flash::cpu {
namespace {

void run_row_search(const RowSearch& job, const Threads& threads) {
  (job.grad.dtype == DType::kFloat64 ? find_idle_rows<double> : find_idle_rows<float>)(job,
                                                                                       threads);
}

void run_epilogue(const Epilogue& job, const Threads& threads) {
  (job.out.dtype == DType::kFloat64 ? epilogue<double> : epilogue<float>)(job, threads);
}

double run_multiply_adds(double operations, DType dtype) {
  return (dtype == DType::kFloat64 ? multiply_adds<double> : multiply_adds<float>)(operations);
}

constexpr Kernels kKernels{kAttention<WideProducts<float>>,
                           kAttention<WideProducts<double>>,
                           run_row_search,
                           run_epilogue,
                           matmul<float>,
                           run_multiply_adds};

}  // namespace
}  // namespace flash::cpu
