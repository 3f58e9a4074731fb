// The CPU kernels' entry points, and the choice between their instruction sets.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "core/linear.h"
#include "core/problem.h"
#include "cpu/threads.h"

namespace flash::cpu {

struct Kernels {
  void (*forward)(const Problem&, const Threads&);
  void (*backward)(const Problem&, const Gradients&, const Threads&);
  void (*find_idle_rows)(const RowSearch&, const Threads&);
  void (*epilogue)(const Epilogue&, const Threads&);
  void (*matmul)(const Matmul&, const Epilogue&, const Threads&);
  // Runs at least this many floating-point operations as bare multiply-adds in registers, on the
  // calling thread, and returns how many. Timing it gives the processor's arithmetic limit.
  double (*multiply_adds)(double operations, DType);
};

// The instruction sets that this processor runs, the default first.
std::vector<std::string> supported_isas();
// Throws std::invalid_argument for a name that is not among them.
void select_isa(const std::string& name);
std::string selected_isa();
const Kernels& kernels();
bool is_amd();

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
