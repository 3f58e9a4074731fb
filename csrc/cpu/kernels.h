// The CPU kernels' entry points, on the instruction set that is selected.
#pragma once

#include <atomic>

#include "core/linear.h"
#include "core/problem.h"
#include "cpu/threads.h"

namespace flash::cpu {

void attention_forward(const Problem& problem, const Threads& threads);
void attention_backward(const Problem& problem, const Gradients& gradients, const Threads& threads);

// One attempt at each pass. They return whether their results are finite. See guard.h.
struct AttentionKernels {
  bool (*forward)(const Problem&, const Threads&, bool guarded);
  bool (*backward)(const Problem&, const Gradients&, const Threads&, bool guarded);
};

struct Kernels {
  AttentionKernels floats, doubles;
  void (*find_idle_rows)(const RowSearch&, const Threads&);
  void (*epilogue)(const Epilogue&, const Threads&);
  void (*matmul)(const Matmul&, const Epilogue&, const Threads&);  // for all types but float64
  // Runs at least this many floating-point operations as bare multiply-adds in registers, on the
  // calling thread, and returns how many. Timing it gives the processor's arithmetic limit.
  double (*multiply_adds)(double operations, DType);
};

const Kernels& kernels();

// Which of AVX2's two register tiles is the faster on this processor. Both give the same bits.
extern bool prefers_small_tiles;

// Running totals over all calls, by which tests see what the kernels did.
struct Counters {
  std::atomic<Index> scores{0};         // scores computed, forward and backward
  std::atomic<Index> workers{0};        // threads that were given attention tasks
  std::atomic<Index> paired_calls{0};   // attention passes that multiplied bfloat16 in pairs
  std::atomic<Index> bundled_calls{0};  // forward passes whose heads took turns
  std::atomic<Index> products{0};       // linear layers' products that ran on our kernel
  std::atomic<Index> idle_rows{0};      // rows that linear layers' backwards left out
};
Counters& counters();

}  // namespace flash::cpu
