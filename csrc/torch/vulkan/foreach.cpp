// The optimisers' and gradient clipping's operators, each one dispatch for up to 64 tensors.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "torch/vulkan/elementwise.h"
#include "torch/vulkan/memory.h"

namespace flash::device {
namespace {

using gpu::Operator;

constexpr std::pair<const char*, Operator> kListOperators[] = {
    {"add_.List add.List add_.Scalar add.Scalar add_.ScalarList", Operator::Add},
    {"sub_.List sub_.Scalar", Operator::Sub},
    {"mul_.List mul_.Scalar mul.Scalar mul_.ScalarList mul_.Tensor", Operator::Mul},
    {"div_.List div_.Scalar div_.ScalarList div_.Tensor", Operator::Div},
    {"addcmul_.Scalar", Operator::AddProduct},
    {"addcdiv_.Scalar addcdiv_.ScalarList", Operator::AddQuotient},
    {"lerp_.Scalar", Operator::Lerp},
    {"maximum_.List", Operator::Maximum},
    {"sqrt sqrt_", Operator::Sqrt},
    {"neg neg_", Operator::Neg},
    {"zero_", Operator::Zero},
};

bool is_like(const Tensor& tensor, const Tensor& first) {
  return tensor.device() == first.device() && tensor.scalar_type() == first.scalar_type() &&
         tensor.is_contiguous() && tensor.numel() <= INT32_MAX;
}

bool is_uniform(const std::vector<Tensor>& list) {
  return !list.empty() && list[0].is_privateuseone() && is_supported_float(list[0]) &&
         std::ranges::all_of(list, [&](const Tensor& tensor) { return is_like(tensor, list[0]); });
}

// Makes an argument operand `index` of every segment. Returns whether it has a form that allows it.
bool add_operand(vulkan::Elementwise& job, int index, const c10::IValue& argument,
                 const std::vector<Tensor>& first) {
  const bool is_list = argument.isList();
  if (is_list && argument.toListRef().size() != first.size()) return false;
  for (std::size_t i = 0; i < first.size(); ++i) {
    const c10::IValue& value = is_list ? argument.toListRef()[i] : argument;
    if (!value.isTensor()) {
      if (value.isComplexDouble()) return false;
      job.segments[i].operands[index] = immediate(job.compute, value.toScalar());
      continue;
    }
    const Tensor& tensor = value.toTensor();
    if (is_list
            ? !is_like(tensor, first[0]) || tensor.sizes() != first[i].sizes()
            : tensor.dim() > 0 || tensor.device() != first[0].device() || !is_supported(tensor) ||
                  (tensor.scalar_type() == at::kDouble && job.compute != Compute::kFloat64)) {
      return false;
    }
    job.types[index] = storage_type(tensor);
    job.strides[index][0] = is_list;
    job.segments[i].operands[index] = reinterpret_cast<std::uint64_t>(data_of(tensor));
  }
  return true;
}

// Whether writing one tensor of `written` changes an operand of another. Then their order matters.
bool interfere(const std::vector<Tensor>& written, c10::ArrayRef<c10::IValue> others) {
  using Span = std::pair<const char*, const char*>;
  const auto span_of = [](const Tensor& t) { return Span(data_of(t), data_of(t) + t.nbytes()); };
  std::vector<Span> spans;
  std::ranges::transform(written, std::back_inserter(spans), span_of);
  std::ranges::sort(spans);
  const auto runs_into = [](Span a, Span b) { return a.second > b.first; };
  if (std::ranges::adjacent_find(spans, runs_into) != spans.end()) return true;
  const auto is_written = [&](const Tensor& tensor) {
    const Span span = span_of(tensor);
    const auto next = std::ranges::upper_bound(spans, span.first, {}, &Span::second);
    return next != spans.end() && runs_into(span, *next);
  };
  return std::ranges::any_of(others, [&](const c10::IValue& other) {
    return other.isTensor()
               ? is_written(other.toTensor())
               : other.isTensorList() && std::ranges::any_of(other.toTensorVector(), is_written);
  });
}

// Torch's own loop over single tensors.
void one_by_one(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

class ForeachKernel final : public c10::OperatorKernel {
 public:
  explicit ForeachKernel(Operator op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet,
                  torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
    const std::vector<Tensor> first = arguments[0].toTensorVector();
    if (!is_uniform(first)) return one_by_one(handle, stack);
    vulkan::Elementwise job(op_, compute_for(first[0].scalar_type()), first.size());
    for (std::size_t i = 0; i < first.size(); ++i) job.segments[i].count = first[i].numel();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!add_operand(job, i + 1, arguments[i], first)) return one_by_one(handle, stack);
    }
    const bool in_place = handle.schema().returns().empty();
    if (in_place && interfere(first, arguments.slice(1))) return one_by_one(handle, stack);
    c10::List<Tensor> results;
    for (const Tensor& tensor : first)
      results.push_back(in_place ? tensor : at::empty_like(tensor));
    add_operand(job, 0, results, first);
    vulkan::elementwise(runtime_of(first[0]), job);

    torch::jit::drop(stack, arguments.size());
    if (!in_place) return void(stack->emplace_back(results));
    for (const Tensor& tensor : first) tensor.unsafeGetTensorImpl()->bump_version();
  }

 private:
  Operator op_;
};

void foreach_norm(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, 3);
  const std::vector<Tensor> list = arguments[0].toTensorVector();
  const auto is_empty = [](const Tensor& tensor) { return tensor.numel() == 0; };
  const bool of_squares = arguments[1].toScalar().equal(2);
  const bool of_largest =
      arguments[1].toScalar().equal(double(INFINITY)) && std::ranges::none_of(list, is_empty);
  if (!is_uniform(list) || !(of_squares || of_largest) || !arguments[2].isNone())
    return one_by_one(handle, stack);
  const Tensor norms = at::empty({std::ssize(list)}, list[0].options());
  vulkan::Reduction job{of_squares ? gpu::kSumOfSquares : gpu::kMaxMagnitude,
                        compute_for(norms.scalar_type()),
                        storage_type(norms),
                        storage_type(norms),
                        1,
                        1,
                        of_squares,
                        1,
                        {}};
  for (std::size_t i = 0; i < list.size(); ++i) {
    job.segments.push_back(
        {data_of(list[i]), data_of(norms) + i * norms.itemsize(), list[i].numel()});
  }
  vulkan::reduce(runtime_of(norms), job);
  torch::jit::drop(stack, 3);
  stack->emplace_back(norms.unbind());
}

// The arguments are six lists, and then those that the schema names.
template <bool kIsDecoupled>
void fused_adam(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
  const auto named = [&](const char* name) -> const c10::IValue& {
    return arguments[*handle.schema().argumentIndexWithName(name)];
  };
  const std::vector<Tensor> parameters = arguments[0].toTensorVector();
  if (parameters.empty()) return torch::jit::drop(stack, arguments.size());
  const Tensor& first = parameters[0];
  bool is_covered = first.is_privateuseone() && is_supported_float(first);
  const auto single = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return Tensor();
    is_covered &= value.toTensor().numel() == 1;
    return value.toTensor().to(first.device(), at::kFloat);
  };
  const Tensor rate = single(named("lr")), scale = single(named("grad_scale"));
  const Tensor found_inf = single(named("found_inf"));
  std::vector<vulkan::AdamStep::Segment> segments(parameters.size());
  for (int k = 0; k < gpu::kAdamOperands && is_covered; ++k) {
    if (k == gpu::kMostSquares && !named("amsgrad").toBool()) continue;
    const auto list = arguments[k].toListRef();
    is_covered = list.size() == parameters.size();
    for (std::size_t i = 0; i < list.size() && is_covered; ++i) {
      const Tensor &tensor = list[i].toTensor(), &parameter = parameters[i];
      is_covered = tensor.device() == first.device() && parameter.numel() <= INT32_MAX &&
                   (k == gpu::kStepCount ? tensor.scalar_type() == at::kFloat && tensor.numel() == 1
                                         : tensor.scalar_type() == first.scalar_type() &&
                                               lie_alike(tensor, parameter));
      segments[i].operands[k] = data_of(tensor);
      segments[i].count = parameter.numel();
    }
  }
  if (!is_covered) return fall_back(handle, stack);
  vulkan::adam(runtime_of(first), {compute_for(first.scalar_type()),
                                   storage_type(first),
                                   rate.defined() ? 0 : named("lr").toDouble(),
                                   {named("beta1").toDouble(), named("beta2").toDouble()},
                                   named("weight_decay").toDouble(),
                                   named("eps").toDouble(),
                                   kIsDecoupled,
                                   named("maximize").toBool(),
                                   data_of(rate),
                                   data_of(scale),
                                   data_of(found_inf),
                                   std::move(segments)});
  torch::jit::drop(stack, arguments.size());
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  for (const auto& [overloads, op] : kListOperators) {
    std::istringstream names(overloads);
    for (std::string name; names >> name;) {
      library.impl(("_foreach_" + name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<ForeachKernel>(op)));
    }
  }
  library.impl("_foreach_norm.Scalar", torch::CppFunction::makeFromBoxedFunction<&foreach_norm>());
  for (const char* name : {"_fused_adam_", "_fused_adam_.tensor_lr"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fused_adam<false>>());
  for (const char* name : {"_fused_adamw_", "_fused_adamw_.tensor_lr"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fused_adam<true>>());
}

}  // namespace flash::device
