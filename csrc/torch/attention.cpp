// The attention operators. flash_ext/ops.py defines their schemas.
#include "torch/backend.h"

namespace flash::binding {

void attention_forward(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Arguments in(stack);
  const ProblemArguments given{in};
  const bool lse_wanted = in.next<bool>(), for_backward = in.next<bool>();

  Call call(given);
  Problem& problem = call.problem;
  const DType compute = call.compute();
  const Index unrounded = for_backward && compute != problem.dtype() ? problem.value_width() : 0;
  const Tensor out = call.query.empty_like(problem.value_width());
  const Tensor lse = Tensor::empty(lse_wanted ? call.shape_with(1) : Shape{0}, compute);
  const Tensor state = Tensor::empty(call.shape_with(kStateResult + unrounded), compute);
  problem.out = out.operand(call.leading);
  problem.state = state.operand(call.leading);
  if (lse_wanted) problem.lse = lse.operand(call.leading);
  if (state.numel() > 0) {
    fold_groups(problem);
    backend::attention_forward(problem);
  }
  stack[0] = out.boxed();
  stack[1] = lse.boxed();
  stack[2] = state.boxed();
}

void attention_backward(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Arguments in(stack);
  const ProblemArguments given{in};
  const std::array results{in.next<torch::stable::Tensor>(), in.next<torch::stable::Tensor>(),
                           in.next<torch::stable::Tensor>()};
  const auto lse_grad = in.next<Arguments::OptionalTensor>();
  const std::array bias_wanted{in.next<bool>(), in.next<bool>(), in.next<bool>()};

  Call call(given);
  Problem& problem = call.problem;
  const DType compute = call.compute();
  const Tensor out(results[0], "out"), state(results[1], "state"), out_grad(results[2], "out_grad");
  const Index unrounded = state.size(-1) == kStateResult ? 0 : problem.value_width();
  out.expect(call.shape_with(problem.value_width()), problem.dtype());
  out_grad.expect(out.shape(), problem.dtype());
  state.expect(call.shape_with(kStateResult + unrounded), compute);
  problem.out = out.operand(call.leading);
  problem.state = state.operand(call.leading);

  Gradients gradients;
  gradients.out = out_grad.operand(call.leading);
  if (lse_grad) gradients.lse = call.per_query({*lse_grad, "lse_grad"});
  std::vector<Tensor> grads;
  for (const auto& [input, operand] : {std::pair{&call.query, &gradients.query},
                                       {&call.key, &gradients.key},
                                       {&call.value, &gradients.value}}) {
    *operand = grads.emplace_back(input->empty_like(input->size(-1))).operand(call.leading);
  }
  for (int b = 0; b < kBiases; ++b) {
    const bool wanted = bias_wanted[b] && call.biases[b];
    Tensor& grad =
        grads.emplace_back(Tensor::empty(wanted ? call.biases[b]->shape() : Shape{0}, compute));
    if (grad.numel() == 0) continue;
    backend::zero(grad);
    const Index cols = b == kSinks ? 1 : problem.keys();
    gradients.biases[b] = grad.operand(call.leading, problem.queries(), cols, compute);
  }
  if (state.numel() > 0) {
    fold_groups(problem, &gradients);
    backend::attention_backward(call, gradients, std::span(grads).last(kBiases));
  } else {
    for (const Tensor& grad : grads) {
      if (grad.numel() > 0) backend::zero(grad);
    }
  }
  for (std::size_t i = 0; i < grads.size(); ++i) stack[i] = grads[i].boxed();
}

}  // namespace flash::binding
