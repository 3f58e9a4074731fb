// Which instruction sets this processor runs, and which of them is in use.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace flash::cpu {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const AttentionKernels* pairs = nullptr;  // for bfloat16, if it can multiply that
};

// The default comes first.
std::vector<std::string> supported_isas();
// Throws std::invalid_argument for a name that is not among them.
void select_isa(const std::string& name);
const InstructionSet& selected_isa();
bool is_amd();

}  // namespace flash::cpu
