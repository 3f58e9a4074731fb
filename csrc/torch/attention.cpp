// The attention operators. flash_ext/_ops/attention_operators.py defines their schemas.
#include "torch/backend.h"

namespace flash::binding {
namespace {

// Gives the three results of the attention operator.
void attend(Frame& frame, const ProblemFields& given, Call& call,
            const std::optional<Tensor>& weights) {
  Problem& problem = call.problem;
  const DType compute = call.compute();
  const Index unrounded =
      given.for_backward && compute != problem.dtype() ? problem.value_width() : 0;
  const Tensor out = call.query.empty_like(problem.value_width());
  std::optional<Tensor> lse;
  const Tensor state = Tensor::empty(call.shape_with(kStateResult + unrounded), compute);
  problem.out = out.operand(call.leading);
  problem.state = state.operand(call.leading);
  if (given.lse_wanted)
    problem.lse = lse.emplace(Tensor::empty(call.shape_with(1), compute)).operand(call.leading);
  if (state.numel() > 0) {
    if (!weights) fold_groups(problem);
    backend::attention_forward(problem, weights);
  }
  frame.give(out);
  frame.give_if_any(lse, problem.dtype());
  frame.give(state);
}

}  // namespace

void attention_forward(Frame& frame) {
  const ProblemFields given{frame};
  Call call(given);
  attend(frame, given, call, std::nullopt);
}

void attention_with_weights(Frame& frame) {
  frame.tensor();  // the query again, since the first argument gives a call its device
  const bool averages = frame.flag();
  const ProblemFields given{frame};
  Call call(given);
  require(!call.leading.empty() && !given.cu_seq_q, "weights need heads, and one sequence");
  Shape shape = call.shape_with(call.problem.keys());
  if (averages) shape[shape.size() - 3] = std::min<Index>(call.leading.back(), 1);
  const Tensor weights = Tensor::empty(shape, call.compute());
  if (weights.numel() > 0) call.problem.weights = weights.operand(call.leading);
  attend(frame, given, call, weights);
  frame.give(weights);
}

void attention_backward(Frame& frame) {
  const BackwardInputs inputs{frame};
  const ProblemFields given{frame};
  Call call(given);
  Problem& problem = call.problem;
  require(!problem.pages, "attention over a paged cache has no backward");
  const DType compute = call.compute();
  const Tensor out(inputs.out, "out"), state(inputs.state, "state");
  const Tensor out_grad(inputs.out_grad, "out_grad");
  const Index unrounded = state.size(-1) == kStateResult ? 0 : problem.value_width();
  out.expect(call.shape_with(problem.value_width()), problem.dtype());
  out_grad.expect(out.shape(), problem.dtype());
  state.expect(call.shape_with(kStateResult + unrounded), compute);
  problem.out = out.operand(call.leading);
  problem.state = state.operand(call.leading);

  Gradients gradients;
  gradients.out = out_grad.operand(call.leading);
  if (inputs.lse_grad) gradients.lse = call.per_query({*inputs.lse_grad, "lse_grad"});
  const std::array grads{call.query.empty_like(problem.key_width()),
                         call.key.empty_like(problem.key_width()),
                         call.value.empty_like(problem.value_width())};
  gradients.query = grads[0].operand(call.leading);
  gradients.key = grads[1].operand(call.leading);
  gradients.value = grads[2].operand(call.leading);
  const std::array bias_wanted{inputs.mask_wanted, inputs.second_mask_wanted, inputs.sinks_wanted};
  Biases bias_grads;
  for (int b = 0; b < kBiases; ++b) {
    if (!bias_wanted[b] || !call.biases[b]) continue;
    const Tensor& grad = bias_grads[b].emplace(Tensor::empty(call.biases[b]->shape(), compute));
    if (grad.numel() == 0) continue;
    backend::zero(grad);
    const Index cols = b == kSinks ? 1 : problem.keys();
    gradients.biases[b] = grad.operand(call.leading, problem.queries(), cols, compute);
  }
  if (state.numel() > 0) {
    fold_groups(problem, &gradients);
    backend::attention_backward(call, gradients, bias_grads);
  } else {
    for (const Tensor& grad : grads) {
      if (grad.numel() > 0) backend::zero(grad);
    }
  }
  for (const Tensor& grad : grads) frame.give(grad);
  for (const auto& grad : bias_grads) frame.give_if_any(grad, problem.dtype());
}

}  // namespace flash::binding
