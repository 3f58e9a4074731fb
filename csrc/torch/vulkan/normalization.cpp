// Softmax, and layer and RMS normalisation.
#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>

#include <cfloat>

#include "torch/vulkan/elementwise.h"

namespace flash::device {
namespace {

// An operation on the rows of a dense tensor, into a new one.
vulkan::RowOperation on_rows(int operation, const Tensor& input, Index cols, const Tensor& output) {
  covered_if(is_supported_float(input) && cols > 0 && cols <= vulkan::RowOperation::kMostColumns &&
             input.numel() / cols <= INT32_MAX);
  const int type = storage_type(input);
  return {operation,
          compute_for(input.scalar_type()),
          type,
          type,
          input.numel() / cols,
          cols,
          data_of(output),
          data_of(input)};
}

Tensor& along(int operation, const Tensor& input, const Tensor& grad, Index dim, Tensor& out) {
  check_same_device({out, input, grad});
  covered_if(input.scalar_type() == out.scalar_type());
  covered_if(!grad.defined() ||
             (grad.scalar_type() == out.scalar_type() && grad.sizes() == input.sizes()));
  const bool is_last = at::maybe_wrap_dim(dim, input.dim()) >= input.dim() - 1;
  const auto as_rows = [&](const Tensor& t) {
    return !t.defined() ? t : (is_last ? t : t.transpose(dim, -1)).contiguous();
  };
  const Tensor rows = as_rows(input), grad_rows = as_rows(grad);
  at::native::resize_output(out, input.sizes());
  const Tensor result =
      is_last && out.is_contiguous() ? out : at::empty(rows.sizes(), out.options());
  vulkan::RowOperation job = on_rows(operation, rows, rows.dim() ? rows.size(-1) : 1, result);
  job.grad = data_of(grad_rows);
  vulkan::rows(runtime_of(out), job);
  return out.copy_(is_last ? result : result.transpose(dim, -1));
}

template <int kOperation>
Tensor& softmax_out(const Tensor& self, Index dim, bool, Tensor& out) {
  return along(kOperation, self, {}, dim, out);
}

template <int kOperation>
Tensor& softmax_backward_out(const Tensor& grad, const Tensor& result, Index dim, at::ScalarType,
                             Tensor& out) {
  return along(kOperation, result, grad, dim, out);
}

using Triple = std::tuple<Tensor, Tensor, Tensor>;

// Checks a layer norm's arguments, and holds them dense.
struct LayerNorm {
  Tensor input, weight, bias;
  Index cols;
  c10::SmallVector<Index> statistics_shape;

  LayerNorm(const Tensor& given, at::IntArrayRef shape, const std::optional<Tensor>& given_weight,
            const std::optional<Tensor>& given_bias)
      : input(given.contiguous()),
        weight(dense(given_weight)),
        bias(dense(given_bias)),
        cols(c10::multiply_integers(shape)),
        statistics_shape(given.sizes()) {
    check_same_device({input, weight, bias});
    covered_if(!shape.empty());
    const Index leading = input.dim() - std::ssize(shape);
    TORCH_CHECK(leading >= 0 && input.sizes().slice(leading) == shape,
                "Given normalized_shape=", shape, ", expected input with shape [*, ",
                c10::Join(", ", shape), "], but got input of size", input.sizes());
    for (const Tensor& parameter : {weight, bias}) {
      TORCH_CHECK(!parameter.defined() || parameter.sizes() == shape,
                  "Expected weight and bias of shape ", shape, ", but got ", parameter.sizes());
      covered_if(!parameter.defined() || parameter.scalar_type() == parameter_type());
    }
    covered_if(parameter_type() == input.scalar_type() ||
               parameter_type() == at::toOpMathType(input.scalar_type()));
    std::fill(statistics_shape.begin() + leading, statistics_shape.end(), 1);
  }

  static Tensor dense(const std::optional<Tensor>& tensor) {
    return tensor && tensor->defined() ? tensor->contiguous() : Tensor();
  }
  at::ScalarType parameter_type() const {
    return (weight.defined() ? weight : bias.defined() ? bias : input).scalar_type();
  }

  Tensor run(int operation, const Tensor& grad, const Tensor& mean, const Tensor& inverse_deviation,
             double epsilon) const {
    const Tensor out = at::empty(input.sizes(), input.options());
    vulkan::RowOperation job = on_rows(operation, input, cols, out);
    job.parameter_type = *storage_type(parameter_type(), runtime_of(input).limits());
    job.grad = data_of(grad);
    job.weight = data_of(weight);
    job.bias = data_of(bias);
    job.mean = data_of(mean);
    job.inverse_deviation = data_of(inverse_deviation);
    job.epsilon = epsilon;
    vulkan::rows(runtime_of(input), job);
    return out;
  }
};

Triple layer_norm(const Tensor& input, at::IntArrayRef shape, const std::optional<Tensor>& weight,
                  const std::optional<Tensor>& bias, double epsilon) {
  const LayerNorm norm(input, shape, weight, bias);
  const auto wide = input.options().dtype(at::toOpMathType(input.scalar_type()));
  const Tensor mean = at::empty(norm.statistics_shape, wide),
               inverse = at::empty(norm.statistics_shape, wide);
  return {norm.run(gpu::kLayerNorm, {}, mean, inverse, epsilon), mean, inverse};
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, at::IntArrayRef shape,
                                    const std::optional<Tensor>& weight,
                                    std::optional<double> epsilon) {
  const LayerNorm norm(input, shape, weight, {});
  const at::ScalarType wide = at::toOpMathType(input.scalar_type());
  const Tensor inverse = at::empty(norm.statistics_shape, input.options().dtype(wide));
  const double least = wide == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  return {norm.run(gpu::kLayerNorm, {}, {}, inverse, epsilon.value_or(least)), inverse};
}

// Without a `mean`, it is that of an RMS norm.
Triple layer_norm_backward(const Tensor& out_grad, const Tensor& input, at::IntArrayRef shape,
                           const Tensor& mean, const Tensor& inverse,
                           const std::optional<Tensor>& weight, const std::optional<Tensor>& bias,
                           std::array<bool, 3> wanted) {
  const LayerNorm norm(input, shape, weight, bias);
  const Tensor grad = out_grad.contiguous();
  check_same_device({input, grad, mean, inverse});
  covered_if(grad.sizes() == input.sizes() && grad.scalar_type() == input.scalar_type() &&
             norm.cols > 0);
  for (const Tensor& statistic : {mean, inverse}) {
    if (!statistic.defined()) continue;
    covered_if(statistic.is_contiguous() &&
               statistic.sizes() == at::IntArrayRef(norm.statistics_shape) &&
               statistic.scalar_type() == at::toOpMathType(input.scalar_type()));
  }
  const auto over_rows = [&](const Tensor& terms) {
    return terms.reshape({-1, norm.cols}).sum(0, false, norm.parameter_type()).view(shape);
  };
  Triple grads;
  if (wanted[0]) std::get<0>(grads) = norm.run(gpu::kLayerNormBackward, grad, mean, inverse, 0);
  if (wanted[1])
    std::get<1>(grads) =
        over_rows(apply(gpu::Operator::ScaledDifference, Rule::kArithmetic, {},
                        {grad, norm.input, mean.defined() ? mean : wrapped(0), inverse}));
  if (wanted[2]) std::get<2>(grads) = over_rows(grad);
  return grads;
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& out_grad, const Tensor& input,
                                             at::IntArrayRef shape, const Tensor& inverse,
                                             const std::optional<Tensor>& weight,
                                             std::array<bool, 2> wanted) {
  try {
    const auto [input_grad, weight_grad, unused] = layer_norm_backward(
        out_grad, input, shape, {}, inverse, weight, {}, {wanted[0], wanted[1], false});
    return {input_grad, weight_grad};
  } catch (const NotCovered&) {
    // The CPU has no kernel to fall back to.
    const Tensor scaled = input.mul(inverse);
    const Tensor grad = weight && weight->defined() ? out_grad.mul(*weight) : out_grad;
    const Tensor along = grad.mul(scaled).sum_to_size(inverse.sizes());
    return {grad.sub(scaled.mul(along).div(c10::multiply_integers(shape))).mul(inverse),
            wanted[1] ? out_grad.mul(scaled).sum_to_size(shape) : Tensor()};
  }
}

}  // namespace

FLASH_KERNELS(aten, PrivateUse1, library) {
  library.impl("_softmax.out", or_fallback<&softmax_out<gpu::kSoftmax>>());
  library.impl("_log_softmax.out", or_fallback<&softmax_out<gpu::kLogSoftmax>>());
  library.impl("_softmax_backward_data.out",
               or_fallback<&softmax_backward_out<gpu::kSoftmaxBackward>>());
  library.impl("_log_softmax_backward_data.out",
               or_fallback<&softmax_backward_out<gpu::kLogSoftmaxBackward>>());
  library.impl("native_layer_norm", or_fallback<&layer_norm>());
  library.impl("native_layer_norm_backward", or_fallback<&layer_norm_backward>());
  library.impl("_fused_rms_norm", or_fallback<&rms_norm>());
  library.impl("_fused_rms_norm_backward", rms_norm_backward);
}

}  // namespace flash::device
