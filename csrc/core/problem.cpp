#include "core/problem.h"

namespace flash {

Index Problem::longest(bool keys) const {
  Index length = 0;
  for (const Sequence& s : sequences) length = std::max(length, (keys ? s.keys : s.queries).size());
  return length;
}

bool Problem::may_hide() const {
  return masks[0] || masks[1] || std::ranges::any_of(sequences, [](const Sequence& s) {
           return !s.keys.empty() && s.band.seen_by_all(s.queries).clipped(s.keys) != s.keys;
         });
}

void fold_groups(Problem& problem, Gradients* gradients) {
  // Dropout's bits depend on the head, and not on the row that it would become.
  if (problem.queries() != 1 || problem.sequences.size() != 1 || problem.dropout) return;
  if (problem.block_map) return;
  std::vector<Operand*> by_query{&problem.query, &problem.masks[0], &problem.masks[1],
                                 &problem.sinks, &problem.slopes,   &problem.out,
                                 &problem.state, &problem.lse};
  std::vector<Operand*> by_key{&problem.key, &problem.value};
  if (gradients) {
    by_query.insert(by_query.end(), {&gradients->out, &gradients->lse, &gradients->query});
    for (Operand& bias : gradients->biases) by_query.push_back(&bias);
    by_key.insert(by_key.end(), {&gradients->key, &gradients->value});
  }
  const Index group = problem.group();
  const auto shared = [&](Operand* o) { return o->run_of_heads(problem.heads) % group == 0; };
  const auto strided = [&](Operand* o) { return o->is_strided_over(group); };
  if (group == 1 || !std::ranges::all_of(by_key, shared) ||
      !std::ranges::all_of(by_query, strided)) {
    return;
  }
  for (Operand* operand : by_key) operand->merge_heads(group, false);
  for (Operand* operand : by_query) operand->merge_heads(group, true);
  problem.heads /= group;
  problem.sequences[0].queries = {0, group};
  problem.sequences[0].band.step = 0;
}

}  // namespace flash
