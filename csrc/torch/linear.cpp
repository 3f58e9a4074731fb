// The linear operators. flash_ext/_ops/linear_operators.py defines their schemas.
#include "torch/linear.h"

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

  const Tensor grad = *dense(given[0], "out_grad");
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

  job.backward = true;
  if (saved) job.saved = saved->flattened();
  for (const auto& result : backend::linear_backward({grad, input, weight, job, wanted}))
    frame.give_if_any(result, dtype);
}

double LinearBackward::work_per_row() const {
  const Index widths =
      (wanted[0] && weight ? weight->size(-1) : 0) + (wanted[1] ? input->size(-1) : 0);
  return 1.0 * widths * grad.size(-1);
}

std::array<Matrix, 2> LinearBackward::factors() const {
  return {wanted[1] ? input->flattened() : Matrix{},
          epilogue.activation == Activation::kGelu ? epilogue.saved : Matrix{}};
}

LinearBackward::Results LinearBackward::run(const char* idle_runs) const {
  const DType dtype = grad.dtype();
  Tensor rows = grad;  // of the product's gradient
  if (!epilogue.is_identity() || !weight) {
    const Index count = std::ssize(epilogue.source_rows);
    rows = Tensor::empty(count ? Shape{count, grad.size(-1)} : grad.shape(), dtype);
    Epilogue job = epilogue;
    job.input = grad.flattened();
    job.out = rows.flattened();
    if (rows.numel() > 0) backend::epilogue(job);
  }
  const Factor factor{rows, rows.flattened(), idle_runs};
  Results results;
  if (wanted[0] && !weight) results[0] = rows;
  if (wanted[0] && weight) {
    results[0] = Tensor::empty(with_width(rows.shape(), weight->size(-1)), dtype);
    multiply(factor, {*weight, weight->matrix()}, {}, *results[0]);
  }
  // The weight's gradient lies as the weight does, which saves autograd a copy.
  if (wanted[1] && weight && weight->stride(-2) == 1 && weight->stride(-1) > 1) {
    const Tensor transposed = Tensor::empty({input->size(-1), rows.size(-1)}, dtype);
    multiply(rows_of(*input).transposed(), factor, {}, transposed);
    results[1] = transposed.view_as(transposed.flattened().transposed());
  } else if (wanted[1]) {
    results[1] = Tensor::empty({rows.size(-1), input->size(-1)}, dtype);
    multiply(factor.transposed(), rows_of(*input), {}, *results[1]);
  }
  if (wanted[2]) results[2] = rows.view_as(rows.flattened()).sum_rows();
  return results;
}

}  // namespace flash::binding
