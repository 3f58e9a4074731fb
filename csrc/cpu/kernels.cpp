#include "cpu/kernels.h"

#include "core/tiles.h"
#include "cpu/processor.h"

namespace flash::cpu {
namespace {

const AttentionKernels& attention_for(const Problem& problem) {
  const InstructionSet& set = selected_isa();
  // Few queries are bound by memory and narrow heads by the softmax, so neither repays the
  // rounding.
  if (set.pairs && problem.dtype() == DType::kBFloat16 &&
      std::min(problem.longest(false), problem.key_width()) >= kCell) {
    ++counters().paired_calls;
    return *set.pairs;
  }
  return problem.dtype() == DType::kFloat64 ? set.kernels->doubles : set.kernels->floats;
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

}  // namespace

const Kernels& kernels() { return *selected_isa().kernels; }

// These two run again with the guard on if what is hidden may have reached a result.
void attention_forward(const Problem& problem, const Threads& threads) {
  const auto attempt = [&](bool guarded) {
    Arena arena;
    return attention_for(problem).forward(problem, threads, guarded);
  };
  if (!shows_nothing_hidden(problem, attempt(false))) attempt(true);
}

void attention_backward(const Problem& problem, const Gradients& gradients,
                        const Threads& threads) {
  const auto attempt = [&](bool guarded) {
    Arena arena;
    return attention_for(problem).backward(problem, gradients, threads, guarded);
  };
  if (shows_nothing_hidden(problem, attempt(false))) return;
  for (const Operand& bias : gradients.biases) zero_dense(bias);
  attempt(true);
}

Counters& counters() {
  static Counters totals;
  return totals;
}

}  // namespace flash::cpu
