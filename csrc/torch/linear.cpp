// The linear operators. flash_ext/_ops/linear_operators.py defines their schemas.
#include <torch/csrc/stable/ops.h>

#include "torch/backend.h"

namespace flash::binding {
namespace {

std::optional<Tensor> dense(const OptionalTensor& tensor, const char* name) {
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
  Frame& frame;
  OptionalTensor seed = frame.optional_tensor();
  double dropout_p = frame.real();
  Index activation = frame.integer();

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

void linear_forward(Frame& frame) {
  const std::array<OptionalTensor, 4> given{frame.tensor(), frame.optional_tensor(),
                                            frame.optional_tensor(), frame.optional_tensor()};
  const Options options{frame};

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
  std::optional<Tensor> kept;
  const Tensor& product = keeps_product ? kept.emplace(Tensor::empty(shape, dtype)) : out;
  job.input = (weight ? product : input).flattened();
  job.out = out.flattened();
  if (residual) job.residual = residual->flattened();
  if (weight) {
    multiply(rows_of(input), {*weight, weight->matrix().transposed()}, bias, product, job);
  } else if (out.numel() > 0) {
    backend::epilogue(job);
  }
  frame.give(out);
  frame.give_if_any(kept, dtype);
}

void linear_backward(Frame& frame) {
  const std::array<OptionalTensor, 4> given{frame.tensor(), frame.optional_tensor(),
                                            frame.optional_tensor(), frame.optional_tensor()};
  const Options options{frame};
  const std::array wanted{frame.flag(), frame.flag(), frame.flag()};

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

  const auto result = [&](int which) -> std::optional<Tensor> {
    if (!wanted[which]) return std::nullopt;
    if (which == 2) return grad.view_as(grad.flattened()).sum_rows();
    if (which == 0 && !weight) return grad;
    const Tensor out = Tensor::empty(which == 0 ? with_width(grad.shape(), weight->size(-1))
                                                : Shape{grad.size(-1), input->size(-1)},
                                     dtype);
    if (which == 0) multiply(rows_of(grad), {*weight, weight->matrix()}, {}, out);
    if (which == 1) multiply(rows_of(grad).transposed(), rows_of(*input), {}, out);
    return out;
  };
  for (const auto& gradient : {result(0), result(1), result(2)}) frame.give_if_any(gradient, dtype);
}

}  // namespace flash::binding
