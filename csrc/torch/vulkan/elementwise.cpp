// Elementwise operators: one table, over one shader.
#include "torch/vulkan/elementwise.h"

#include <ATen/ScalarOps.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/result_type_native.h>

#include "vulkan/faults.h"

namespace flash::device {
namespace {

using gpu::Operator;

bool fits(const at::Scalar& number, const Tensor& converted) {
  const double given = number.toDouble(), result = converted.item().toDouble();
  if (converted.is_floating_point()) return std::isinf(given) || !std::isinf(result);
  return converted.scalar_type() == at::kBool || std::trunc(given) == result;
}

// The type that an operator computes in. A copy takes the type that it reads, unless it widens.
at::ScalarType common_type(Operator op, Rule rule, const Tensor& out,
                           c10::ArrayRef<Tensor> operands) {
  if (rule == Rule::kAssigning) {
    return (op == Operator::Copy && out.scalar_type() != at::kDouble ? operands[0] : out)
        .scalar_type();
  }
  const at::ScalarType type = at::native::result_type(operands);
  return rule == Rule::kFloating && at::isIntegralType(type, true)
             ? c10::get_default_dtype_as_scalartype()
             : type;
}

struct Row {
  const char* names;  // of overloads, between spaces
  Operator op;
  Rule rule = Rule::kArithmetic;
};

// Tensors and numbers become operands in the schema's order. Torch derives the other overloads of
// a structured operator from its `out`; the busiest are listed to save that step.
constexpr Row kTable[] = {
    {"add.out add.Tensor add_.Tensor", Operator::Add},
    {"sub.out", Operator::Sub},
    {"mul.out mul.Tensor mul_.Tensor", Operator::Mul},
    {"addcmul.out", Operator::AddProduct},
    {"neg.out", Operator::Neg},
    {"abs.out", Operator::Abs},
    {"sign.out sgn.out", Operator::Sign},
    {"maximum.out clamp_min.out clamp_min.Tensor_out", Operator::Maximum},
    {"minimum.out clamp_max.out clamp_max.Tensor_out", Operator::Minimum},
    {"clamp.out clamp.Tensor_out", Operator::Clamp},
    {"relu relu_", Operator::Relu},
    {"threshold_backward.grad_input", Operator::ThresholdBackward},
    {"threshold.out", Operator::Threshold},
    {"where.self where.self_out", Operator::Where},
    {"fill_.Scalar fill_.Tensor", Operator::Fill, Rule::kAssigning},
    {"zero_", Operator::Zero, Rule::kAssigning},
    {"masked_fill_.Scalar masked_fill_.Tensor", Operator::MaskedFill, Rule::kAssigning},
    {"eq.Tensor_out eq.Scalar_out", Operator::Equal, Rule::kPredicate},
    {"ne.Tensor_out ne.Scalar_out", Operator::NotEqual, Rule::kPredicate},
    {"lt.Tensor_out lt.Scalar_out", Operator::Less, Rule::kPredicate},
    {"le.Tensor_out le.Scalar_out", Operator::LessEqual, Rule::kPredicate},
    {"gt.Tensor_out gt.Scalar_out", Operator::Greater, Rule::kPredicate},
    {"ge.Tensor_out ge.Scalar_out", Operator::GreaterEqual, Rule::kPredicate},
    {"logical_not.out", Operator::Not, Rule::kPredicate},
    {"logical_and.out", Operator::And, Rule::kPredicate},
    {"logical_or.out", Operator::Or, Rule::kPredicate},
    {"logical_xor.out", Operator::Xor, Rule::kPredicate},
    {"signbit.out", Operator::SignBit, Rule::kPredicate},
    {"bitwise_not.out", Operator::BitNot},
    {"bitwise_and.Tensor_out", Operator::BitAnd},
    {"bitwise_or.Tensor_out", Operator::BitOr},
    {"bitwise_xor.Tensor_out", Operator::BitXor},
    {"bitwise_left_shift.Tensor_out __lshift__.Scalar __lshift__.Tensor __ilshift__.Scalar "
     "__ilshift__.Tensor",
     Operator::ShiftLeft},
    {"bitwise_right_shift.Tensor_out __rshift__.Scalar __rshift__.Tensor __irshift__.Scalar "
     "__irshift__.Tensor",
     Operator::ShiftRight},
    {"floor.out", Operator::Floor},
    {"ceil.out", Operator::Ceil},
    {"trunc.out", Operator::Trunc},
    {"round.out", Operator::Round},
    {"fmod.Tensor_out", Operator::Fmod},
    {"remainder.Tensor_out remainder.Scalar_Tensor", Operator::Remainder},
    {"floor_divide floor_divide_.Tensor floor_divide.out", Operator::FloorDiv},
    {"native_dropout_backward", Operator::ScaledProduct},
    {"isnan", Operator::IsNan, Rule::kPredicate},
    {"div.out div.out_mode", Operator::Div, Rule::kFloating},
    {"addcdiv.out", Operator::AddQuotient},
    {"lerp.Scalar_out lerp.Tensor_out", Operator::Lerp},
    {"pow.Tensor_Scalar_out pow.Tensor_Tensor_out pow.Scalar_out", Operator::Pow},
    {"reciprocal.out", Operator::Reciprocal, Rule::kFloating},
    {"sqrt.out", Operator::Sqrt, Rule::kFloating},
    {"rsqrt.out", Operator::Rsqrt, Rule::kFloating},
    {"exp.out", Operator::Exp, Rule::kFloating},
    {"log.out", Operator::Log, Rule::kFloating},
    {"sin.out", Operator::Sin, Rule::kFloating},
    {"cos.out", Operator::Cos, Rule::kFloating},
    {"tan.out", Operator::Tan, Rule::kFloating},
    {"asin.out", Operator::Asin, Rule::kFloating},
    {"acos.out", Operator::Acos, Rule::kFloating},
    {"atan.out atan2.out", Operator::Atan2, Rule::kFloating},
    {"sinh.out", Operator::Sinh, Rule::kFloating},
    {"cosh.out", Operator::Cosh, Rule::kFloating},
    {"asinh.out", Operator::Asinh, Rule::kFloating},
    {"acosh.out", Operator::Acosh, Rule::kFloating},
    {"atanh.out", Operator::Atanh, Rule::kFloating},
    {"exp2.out", Operator::Exp2, Rule::kFloating},
    {"expm1.out", Operator::Expm1, Rule::kFloating},
    {"log2.out", Operator::Log2, Rule::kFloating},
    {"log10.out", Operator::Log10, Rule::kFloating},
    {"log1p.out", Operator::Log1p, Rule::kFloating},
    {"erf.out", Operator::Erf, Rule::kFloating},
    {"erfc.out", Operator::Erfc, Rule::kFloating},
    {"erfinv.out", Operator::Erfinv, Rule::kFloating},
    {"copysign.out", Operator::CopySign, Rule::kFloating},
    {"hypot.out", Operator::Hypot},
    {"tanh.out", Operator::Tanh, Rule::kFloating},
    {"tanh_backward.grad_input", Operator::TanhBackward},
    {"sigmoid.out", Operator::Sigmoid, Rule::kFloating},
    {"sigmoid_backward.grad_input", Operator::SigmoidBackward},
    {"silu.out", Operator::Silu},
    {"silu_backward.grad_input", Operator::SiluBackward},
    {"gelu.out", Operator::Gelu},
    {"gelu_backward.grad_input", Operator::GeluBackward},
};

class TableKernel final : public c10::OperatorKernel {
 public:
  explicit TableKernel(const Row& row) : row_(row) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet,
                  torch::jit::Stack* stack) {
    const auto& schema = handle.schema().arguments();
    Tensor out;
    try {
      out = run(schema, torch::jit::last(stack, schema.size()));
    } catch (const NotCovered&) {
      return fall_back(handle, stack);
    }
    torch::jit::drop(stack, schema.size());
    stack->emplace_back(std::move(out));
  }

 private:
  Tensor run(c10::ArrayRef<c10::Argument> schema, c10::ArrayRef<c10::IValue> arguments) const {
    c10::SmallVector<Tensor, gpu::kOperands> operands;
    Tensor out;
    Operator op = row_.op;
    Rule rule = row_.rule;
    for (std::size_t i = 0; i < schema.size(); ++i) {
      const c10::IValue& argument = arguments[i];
      if (argument.isString() && op == Operator::Div) {
        covered_if(argument.toStringView() == "floor" || argument.toStringView() == "trunc");
        op = argument.toStringView() == "floor" ? Operator::FloorDiv : Operator::TruncDiv;
        rule = Rule::kArithmetic;
      } else if (argument
                     .isString()) {  // GELU's `approximate`, whose variants follow it in the list
        covered_if(argument.toStringView() == "none" || argument.toStringView() == "tanh");
        if (argument.toStringView() == "tanh") op = Operator(int(op) + 2);
      } else if (argument.isNone()) {  // no rounding mode, or one of clamp's bounds
        if (op == Operator::Div) continue;
        covered_if(op == Operator::Clamp);
        op = i == 1 ? Operator::Minimum : Operator::Maximum;
      } else if (argument.isScalar()) {
        operands.push_back(wrapped(argument.toScalar()));
      } else {
        if (schema[i].alias_info()) out = argument.toTensor();
        if (!schema[i].is_out()) operands.push_back(argument.toTensor());
      }
    }
    if (op == Operator::Add || op == Operator::Sub) {  // `alpha` has no say in the type
      if (arguments[2].toScalar().equal(1))
        operands.pop_back();
      else
        covered_if(at::native::result_type(operands) ==
                   at::native::result_type(operands[0], operands[1]));
    }
    const at::ScalarType type = at::native::result_type(operands);
    if (op == Operator::Pow && arguments[1].isDouble()) {  // as in torch; they differ at -inf
      if (arguments[1].toDouble() == 0.5) op = Operator::Sqrt;
      if (arguments[1].toDouble() == -0.5) op = Operator::Rsqrt;
    }
    if (op == Operator::Pow && arguments[1].isInt())
      covered_if(arguments[1].toInt() >= 0 || at::isFloatingType(type));
    if (op == Operator::Threshold) covered_if(type == operands[0].scalar_type());
    if (op == Operator::BitNot && type == at::kBool) op = Operator::Not;
    // Torch has no arithmetic beyond sums and products for booleans.
    const bool is_arithmetic = (op >= Operator::Threshold && op <= Operator::FloorDiv) ||
                               op == Operator::ShiftLeft || op == Operator::ShiftRight;
    covered_if(!is_arithmetic || type != at::kBool);
    if (op == Operator::Fill || op == Operator::MaskedFill) {
      Tensor& value = operands.back();
      covered_if(value.dim() == 0);
      if (value.is_alias_of(out)) value = value.clone();
    }
    return apply(op, rule, out, operands);
  }

  Row row_;
};

void assert_async(const Tensor& self, std::string_view message) {
  covered_if(self.numel() == 1);
  const Index number =
      vulkan::fault_number(message.empty() ? "an assertion failed" : std::string(message));
  apply(Operator::Assert, Rule::kArithmetic, {}, {self.to(at::kBool), wrapped(number)});
}

void assert_without_message(const Tensor& self) { assert_async(self, ""); }

}  // namespace

void launch(at::TensorIteratorBase& tensors, vulkan::Elementwise& job, c10::ArrayRef<int> places,
            bool as_bits) {
  if (tensors.numel() == 0) return;
  if (!tensors.can_use_32bit_indexing() || tensors.ndim() > gpu::kRank) {
    // Halving the outermost dimension ends with one fewer.
    const int dim = tensors.ndim() > gpu::kRank ? tensors.ndim() - 1 : tensors.get_dim_to_split();
    launch(*tensors.split(dim), job, places, as_bits);
    return launch(tensors, job, places, as_bits);
  }
  constexpr int kBySize[] = {gpu::kUInt8, gpu::kInt16, gpu::kInt32, gpu::kInt64};
  job.segments[0].count = tensors.numel();
  job.rank = std::max(tensors.ndim(), 1);
  std::ranges::copy(tensors.shape(), job.sizes);
  for (int i = 0; i < tensors.ntensors(); ++i) {
    const std::size_t bytes = tensors.element_size(i);
    job.types[places[i]] =
        as_bits ? kBySize[std::countr_zero(bytes)] : storage_type(tensors.tensor(i));
    job.segments[0].operands[places[i]] = reinterpret_cast<std::uint64_t>(tensors.data_ptr(i));
    for (int dim = 0; dim < tensors.ndim(); ++dim)
      job.strides[places[i]][dim] = tensors.strides(i)[dim] / bytes;
  }
  vulkan::elementwise(runtime_of(tensors.tensor(0)), job);
}

Tensor wrapped(const at::Scalar& value) { return at::native::wrapped_scalar_tensor(value); }

gpu::Number immediate(Compute compute, const at::Scalar& value) {
  return compute == Compute::kInt64 ? value.toLong() : vulkan::number(compute, value.toDouble());
}

Tensor apply(Operator op, Rule rule, const Tensor& out, c10::ArrayRef<Tensor> operands,
             const DropoutBits& random) {
  const at::ScalarType type = common_type(op, rule, out, operands);
  const bool rounds = rule == Rule::kPredicate || rule == Rule::kAssigning;
  covered_if(!at::isComplexType(type) &&
             (at::isFloatingType(type) ? takes_floats(op) : takes_integers(op)));
  if (out.defined()) {
    covered_if(rounds || at::canCast(type, out.scalar_type()));
    // Only the shaders that compute in float64 can load or store it.
    covered_if(out.scalar_type() != at::kDouble || type == at::kDouble);
  }

  if (op == Operator::Where || op == Operator::MaskedFill)
    covered_if(operands[op == Operator::Where ? 0 : 1].scalar_type() == at::kBool);
  // Floating-point arithmetic keeps its operands' precision. All else sees them in the common type.
  const bool exact = rounds || !at::isFloatingType(type);

  vulkan::Elementwise job(op, compute_for(type), 1);
  job.random = random;
  at::TensorIteratorConfig config;
  const bool in_place = rule == Rule::kAssigning || operands[0].is_same(out);
  config.check_all_same_dtype(false).resize_outputs(!in_place).add_output(out);
  if (!out.defined()) config.declare_static_dtype(rule == Rule::kPredicate ? at::kBool : type);
  c10::SmallVector<int> places{0};
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Tensor& given = operands[i];
    covered_if(!given.is_complex());
    const bool converts = exact && op != Operator::Copy && given.scalar_type() != type &&
                          given.scalar_type() != at::kBool;
    const Tensor operand = converts ? given.to(type) : given;
    if (operand.is_cpu() && operand.dim() == 0) {
      // What a number beyond the type's range does differs by operator, so torch decides.
      if (converts) covered_if(fits(given.item(), operand));
      job.segments[0].operands[i + 1] = immediate(job.compute, operand.item());
    } else {
      // A float64 tensor without dimensions does not widen the common type.
      const bool narrows = operand.scalar_type() == at::kDouble && type != at::kDouble;
      config.add_owned_const_input(narrows ? operand.to(at::kFloat) : operand);
      places.push_back(i + 1);
    }
  }
  at::TensorIterator tensors = config.build();
  const Tensor result = tensors.output();
  covered_if(result.is_privateuseone() && storage_type(type, runtime_of(result).limits()));
  for (int i = 0; i < tensors.ntensors(); ++i) covered_if(is_supported(tensors.tensor(i)));
  launch(tensors, job, places);
  return result;
}

FLASH_KERNELS(aten, PrivateUse1, library) {
  for (const Row& row : kTable) {
    std::istringstream names(row.names);
    for (std::string name; names >> name;) {
      library.impl(name.c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<TableKernel>(row)));
    }
  }
  library.impl("_assert_async", or_fallback<&assert_without_message>());
  library.impl("_assert_async.msg", or_fallback<&assert_async>());
}

}  // namespace flash::device
