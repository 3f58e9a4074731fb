// One call of an operator: its arguments in the order of its schema, and then its results.
#pragma once

#include <torch/csrc/stable/library.h>

#include "torch/tensors.h"

namespace flash::binding {

// A kernel reads all of its arguments before it checks any, because a frame may hand over their
// ownership, and before it gives a result.
class Frame {
 public:
  virtual TorchTensor tensor() = 0;
  virtual OptionalTensor optional_tensor() = 0;
  virtual double real() = 0;
  virtual std::optional<double> optional_real() = 0;
  virtual Index integer() = 0;
  virtual bool flag() = 0;

  virtual void give(const Tensor& result) = 0;
  // A result that is not wanted.
  virtual void skip(DType dtype) { give(Tensor::empty({0}, dtype)); }
  void give_if_any(const std::optional<Tensor>& result, DType dtype) {
    result ? give(*result) : skip(dtype);
  }

 protected:
  ~Frame() = default;
};

using Kernel = void(Frame&);
Kernel attention_forward, attention_backward, attention_with_weights, linear_forward,
    linear_backward;

#define FLASH_OPERATORS(X)                            \
  X("attention", attention_forward)                   \
  X("attention_backward", attention_backward)         \
  X("attention_with_weights", attention_with_weights) \
  X("linear", linear_forward)                         \
  X("linear_backward", linear_backward)

namespace backend {
// Runs a kernel, and reports its errors in a way that torch can catch.
void run_for_dispatcher(Kernel* kernel, Frame& frame);
}  // namespace backend

// A call from torch's dispatcher.
class BoxedFrame final : public Frame {
 public:
  explicit BoxedFrame(StableIValue* stack) : argument_(stack), result_(stack) {}

  TorchTensor tensor() override { return next<TorchTensor>(); }
  OptionalTensor optional_tensor() override { return next<OptionalTensor>(); }
  double real() override { return next<double>(); }
  std::optional<double> optional_real() override { return next<std::optional<double>>(); }
  Index integer() override { return next<Index>(); }
  bool flag() override { return next<bool>(); }

  void give(const Tensor& result) override {
    *result_++ = torch::stable::detail::from(result.torch());
  }

 private:
  template <class T>
  T next() {
    return torch::stable::detail::to<T>(*argument_++);
  }

  StableIValue *argument_, *result_;
};

template <Kernel kKernel>
void boxed(StableIValue* stack, std::uint64_t, std::uint64_t) {
  BoxedFrame frame(stack);
  backend::run_for_dispatcher(kKernel, frame);
}

}  // namespace flash::binding
