// The linear operators. flash_ext/linear.py defines their schemas.
#include <torch/csrc/stable/ops.h>

#include "torch/backend.h"

namespace flash::binding {
namespace {

using Optional = Arguments::OptionalTensor;

std::optional<Tensor> dense(const Optional& tensor, const char* name) {
  if (!tensor) return std::nullopt;
  return Tensor(tensor->is_contiguous() ? *tensor : torch::stable::contiguous(*tensor), name);
}

Factor rows_of(const Tensor& tensor) { return {tensor, tensor.flattened()}; }

void multiply(Factor left, Factor right, const std::optional<Tensor>& bias, const Tensor& out,
              const Epilogue& then = {}) {
  if (out.numel() > 0) backend::multiply(left, right, bias, rows_of(out), then);
}

// What both operators end with.
struct Options {
  Arguments& in;
  Optional seed = in.next<Optional>();
  double dropout_p = in.next<double>();
  Index activation = in.next<Index>();

  Epilogue epilogue() const {
    require(activation >= 0 && activation <= Index(Activation::kGelu),
            "no activation has the number ", activation);
    Epilogue job;
    job.activation = static_cast<Activation>(activation);
    job.dropout = describe_dropout(dropout_p, seed, {});
    return job;
  }
};

Shape with_width(Shape shape, Index width) {
  shape.back() = width;
  return shape;
}

void require_rows(const Tensor& tensor) {
  require(tensor.is_floating() && tensor.rank() > 0, tensor.name(),
          " must be floating-point with one or more dimensions, not ", tensor.dtype(), " ",
          tensor.shape());
}

}  // namespace

void linear_forward(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Arguments in(stack);
  const std::array<Optional, 4> given{in.next<torch::stable::Tensor>(), in.next<Optional>(),
                                      in.next<Optional>(), in.next<Optional>()};
  const Options options{in};

  const Tensor input = *dense(given[0], "input");
  const auto weight = optional_tensor(given[1], "weight"), bias = optional_tensor(given[2], "bias");
  const auto residual = dense(given[3], "residual");
  const DType dtype = input.dtype();
  require_rows(input);
  require(weight || !bias, "a bias needs a weight");
  const Shape shape = with_width(input.shape(), weight ? weight->size(-2) : input.size(-1));
  if (weight) weight->expect({shape.back(), input.size(-1)}, dtype);
  if (bias) bias->expect({shape.back()}, dtype);
  if (residual) residual->expect(shape, dtype);

  Epilogue job = options.epilogue();
  const bool keeps_product = weight && job.activation == Activation::kGelu;
  const Tensor out = Tensor::empty(shape, dtype);
  const Tensor kept = Tensor::empty(keeps_product ? shape : Shape{0}, dtype);
  const Tensor& product = keeps_product ? kept : out;
  job.input = (weight ? product : input).flattened();
  job.out = out.flattened();
  if (residual) job.residual = residual->flattened();
  if (weight) {
    multiply(rows_of(input), {*weight, weight->matrix().transposed()}, bias, product, job);
  } else if (out.numel() > 0) {
    backend::epilogue(job);
  }
  stack[0] = out.boxed();
  stack[1] = kept.boxed();
}

void linear_backward(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Arguments in(stack);
  const std::array<Optional, 4> given{in.next<torch::stable::Tensor>(), in.next<Optional>(),
                                      in.next<Optional>(), in.next<Optional>()};
  const Options options{in};
  const std::array wanted{in.next<bool>(), in.next<bool>(), in.next<bool>()};

  Tensor grad = *dense(given[0], "out_grad");
  const auto input = dense(given[1], "input"), weight = optional_tensor(given[2], "weight");
  const auto saved = dense(given[3], "saved");
  const DType dtype = grad.dtype();
  Epilogue job = options.epilogue();
  require_rows(grad);
  require(saved || job.activation == Activation::kNone, "an activation needs its saved tensor");
  require(input || !wanted[1], "the weight's gradient needs the input");
  if (weight) weight->expect({grad.size(-1), weight->size(-1)}, dtype);
  if (input) input->expect(with_width(grad.shape(), input->size(-1)), dtype);
  if (saved) saved->expect(grad.shape(), dtype);

  if (!job.is_identity() || !weight) {
    const Tensor product_grad = Tensor::empty(grad.shape(), dtype);
    job.backward = true;
    job.input = grad.flattened();
    job.out = product_grad.flattened();
    if (saved) job.saved = saved->flattened();
    if (grad.numel() > 0) backend::epilogue(job);
    grad = product_grad;
  }

  const auto result = [&](int which) {
    if (!wanted[which]) return Tensor::empty({0}, dtype);
    if (which == 2) return grad.view_as(grad.flattened()).sum_rows();
    if (which == 0 && !weight) return grad;
    const Tensor out = Tensor::empty(which == 0 ? with_width(grad.shape(), weight->size(-1))
                                                : Shape{grad.size(-1), input->size(-1)},
                                     dtype);
    if (which == 0) multiply(rows_of(grad), {*weight, weight->matrix()}, {}, out);
    if (which == 1) multiply(rows_of(grad).transposed(), rows_of(*input), {}, out);
    return out;
  };
  const std::array results{result(0), result(1), result(2)};
  for (int i = 0; i < 3; ++i) stack[i] = results[i].boxed();
}

}  // namespace flash::binding
