// The CPU kernels of the attention operators. flash_ext/ops.py defines their schemas.
//
// The operators can be called directly, so everything that the kernels assume is checked here.
#include <cmath>

#include "cpu/kernels.h"
#include "torch/tensors.h"

namespace flash::binding {
namespace {

// The arguments that both operators begin with: the fields of flash_ext.problem.Problem.
struct ProblemArguments {
  using Required = torch::stable::Tensor;
  using Optional = Arguments::OptionalTensor;

  Arguments& in;
  Required query = in.next<Required>(), key = in.next<Required>(), value = in.next<Required>();
  std::array<Optional, kMasks> masks = {in.next<Optional>(), in.next<Optional>()};
  Optional seed = in.next<Optional>();
  std::optional<double> scale = in.next<std::optional<double>>();
  double dropout_p = in.next<double>();
  bool causal = in.next<bool>(), bottom_right = in.next<bool>(), true_blocks = in.next<bool>();
  BlockSize block = {in.next<Index>(), in.next<Index>()};
};

bool is_floating(DType dtype) { return dtype != DType::kKeep && dtype != DType::kInt64; }

// The checked inputs of a call, and the problem that they pose.
struct Call {
  Tensor query, key, value;
  std::array<std::optional<Tensor>, kMasks> masks;
  std::optional<Tensor> seed;
  Shape leading;
  Problem problem;

  explicit Call(const ProblemArguments& given)
      : query(given.query, "query"),
        key(given.key, "key"),
        value(given.value, "value"),
        masks{optional_tensor(given.masks[0], "mask"),
              optional_tensor(given.masks[1], "second_mask")},
        seed(optional_tensor(given.seed, "seed")),
        leading(query.leading()) {
    describe_operands();
    for (int m = 0; m < kMasks; ++m) {
      if (masks[m]) problem.masks[m] = describe_mask(*masks[m], given.true_blocks);
    }
    problem.scale = given.scale.value_or(1 / std::sqrt(std::max<Index>(problem.key_width(), 1)));
    if (given.causal) {
      problem.band.highest = given.bottom_right ? problem.keys() - problem.queries() : 0;
    }
    problem.dropout = describe_dropout(given.dropout_p, seed, leading);
    problem.block = given.block;
    const auto [queries, keys] = given.block;
    require((queries > 0 && keys > 0) || (queries == 0 && keys == 0),
            "block sizes must both be positive or both be 0, not ", queries, " and ", keys);
  }

  Shape shape_with(Index cols) const { return with_matrix(leading, problem.queries(), cols); }

 private:
  void describe_operands() {
    require(is_floating(query.dtype()), "query must be floating-point, not ", query.dtype());
    require(query.rank() >= 2 && key.rank() == query.rank(),
            "query and key must have the same two or more dimensions, not ", query.shape(), " and ",
            key.shape());
    key.expect(with_matrix(key.leading(), key.size(-2), query.size(-1)), query.dtype());
    value.expect(with_matrix(key.leading(), key.size(-2), value.size(-1)), query.dtype());
    // Dropout counts coordinates in 32 bits, and scratch sizes must not overflow.
    for (const Index size : {query.size(-2), key.size(-2), query.size(-1), value.size(-1)}) {
      require(size <= INT32_MAX, "lengths and widths must be below 2^31, not ", size);
    }
    problem.heads = 1;
    for (const Index size : leading) {
      require(!__builtin_mul_overflow(problem.heads, size, &problem.heads) &&
                  problem.heads <= INT32_MAX,
              "query ", query.shape(), " must have fewer than 2^31 heads in all");
    }
    problem.query = query.operand(leading);
    problem.key = key.operand(leading);
    problem.value = value.operand(leading);
  }

  Operand describe_mask(const Tensor& mask, bool true_blocks) const {
    const DType dtype = mask.dtype();
    require(dtype == DType::kKeep || dtype == DType::kFloat32 || dtype == query.dtype(),
            mask.name(), " must be bool, float32 or ", query.dtype(), ", not ", dtype);
    return mask.operand(leading, problem.queries(), problem.keys(),
                        dtype == DType::kKeep && true_blocks ? DType::kBlock : dtype);
  }
};

void forward(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Arguments in(stack);
  const ProblemArguments given{in};
  const bool for_backward = in.next<bool>();

  Call call(given);
  Problem& problem = call.problem;
  const DType compute = compute_type(problem.dtype());
  const Index unrounded = for_backward && compute != problem.dtype() ? problem.value_width() : 0;
  const Tensor out = call.query.empty_like(problem.value_width());
  const Tensor state = Tensor::empty(call.shape_with(kStateResult + unrounded), compute);
  problem.out = out.operand(call.leading);
  problem.state = state.operand(call.leading);
  if (state.numel() > 0) cpu::kernels().forward(problem, torch_threads());
  stack[0] = out.boxed();
  stack[1] = state.boxed();
}

void backward(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Arguments in(stack);
  const ProblemArguments given{in};
  const std::array results{in.next<torch::stable::Tensor>(), in.next<torch::stable::Tensor>(),
                           in.next<torch::stable::Tensor>()};
  const std::array mask_wants_grad{in.next<bool>(), in.next<bool>()};

  Call call(given);
  Problem& problem = call.problem;
  const DType compute = compute_type(problem.dtype());
  const Tensor out(results[0], "out"), state(results[1], "state"), out_grad(results[2], "out_grad");
  const Index unrounded = state.size(-1) == kStateResult ? 0 : problem.value_width();
  out.expect(call.shape_with(problem.value_width()), problem.dtype());
  out_grad.expect(out.shape(), problem.dtype());
  state.expect(call.shape_with(kStateResult + unrounded), compute);
  problem.out = out.operand(call.leading);
  problem.state = state.operand(call.leading);

  std::vector<Tensor> grads;
  for (const Tensor* input : {&call.query, &call.key, &call.value}) {
    grads.push_back(input->empty_like(input->size(-1)));
  }
  Gradients gradients{out_grad.operand(call.leading),
                      grads[0].operand(call.leading),
                      grads[1].operand(call.leading),
                      grads[2].operand(call.leading),
                      {}};
  for (int m = 0; m < kMasks; ++m) {
    const bool wanted = mask_wants_grad[m] && call.masks[m];
    Tensor& grad =
        grads.emplace_back(Tensor::empty(wanted ? call.masks[m]->shape() : Shape{0}, compute));
    grad.zero();
    if (wanted) {
      gradients.masks[m] = grad.operand(call.leading, problem.queries(), problem.keys(), compute);
    }
  }
  if (state.numel() > 0 && problem.keys() > 0) {
    cpu::kernels().backward(problem, gradients, torch_threads());
  } else {
    for (Tensor& grad : grads) grad.zero();
  }
  for (std::size_t i = 0; i < grads.size(); ++i) stack[i] = grads[i].boxed();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(flash_ext, CPU, library) {
  library.impl("attention", forward);
  library.impl("attention_backward", backward);
}

}  // namespace flash::binding
