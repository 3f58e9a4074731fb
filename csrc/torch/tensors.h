// Torch's tensors, through its stable ABI, as the kernels' operands.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <string>

#include "core/dropout.h"
#include "core/operand.h"

namespace flash::binding {

using Shape = SmallVector<Index, 6>;
using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;

std::ostream& operator<<(std::ostream& out, const Shape& shape);
std::ostream& operator<<(std::ostream& out, DType dtype);

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... message) {
  std::ostringstream text;
  ((text << "flash_ext: ") << ... << message);
  throw std::runtime_error(text.str());
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) refuse(message...);
}

// Seeds and offsets are read by the host, whatever the device of the call.
enum class Where { kDevice, kHost };

// A strided tensor of a type that the kernels know, whose storage holds all its elements.
class Tensor {
 public:
  Tensor(TorchTensor tensor, const char* name, Where where = Where::kDevice);

  // Uninitialised. `strides` defaults to row-major.
  static Tensor empty(const Shape& shape, DType dtype, Shape strides = {});
  // Uninitialised, with rows as far out in memory as this tensor's, so that heads which are
  // interleaved here are interleaved there. flash_ext/_backends/strides.py does the same.
  Tensor empty_like(Index cols) const;

  const char* name() const { return name_; }
  DType dtype() const { return dtype_; }
  bool is_floating() const { return dtype_ != DType::kKeep && dtype_ != DType::kInt64; }
  const Shape& shape() const { return shape_; }
  Index rank() const { return std::ssize(shape_); }
  Index numel() const { return numel_; }
  // Sizes and strides count from the end, as broadcasting does: -1 is the columns. Before the first
  // dimension, sizes are 1. A dimension of size 1 has stride 0.
  Index size(Index dim) const { return rank() + dim < 0 ? 1 : shape_[rank() + dim]; }
  Index stride(Index dim) const { return size(dim) == 1 ? 0 : strides_[rank() + dim]; }
  Shape leading() const { return {shape_.begin(), shape_.end() - std::min<Index>(rank(), 2)}; }

  void expect(const Shape& shape, DType dtype) const;
  // One rows x cols matrix for each position in `leading`.
  Operand operand(const Shape& leading, Index rows, Index cols, DType as) const;
  Operand operand(const Shape& leading) const {
    return operand(leading, size(-2), size(-1), dtype_);
  }
  // One element for each position in the first `rank()` dimensions of `leading`.
  Operand per_prefix(const Shape& leading) const;
  // A tensor of one or two dimensions.
  Matrix matrix() const { return {data_, dtype_, size(-2), size(-1), stride(-2), stride(-1)}; }
  // A row-major tensor, with all but its last dimension as the rows.
  Matrix flattened() const;
  // The tensor that has a matrix's shape and strides, and starts where this one does.
  Tensor view_as(const Matrix& matrix) const;
  Tensor sum_rows() const;

  AtenTensorHandle handle() const { return tensor_.get(); }
  const TorchTensor& torch() const { return tensor_; }

 private:
  TorchTensor tensor_;
  const char* name_;
  DType dtype_;
  Shape shape_, strides_;
  Index numel_;
  char* data_;
};

inline Shape with_matrix(Shape leading, Index rows, Index cols) {
  leading.push_back(rows);
  leading.push_back(cols);
  return leading;
}

std::optional<Tensor> optional_tensor(const OptionalTensor& tensor, const char* name);

// `seed` has one element for each position in a prefix of `leading`, or broadcasts to it.
Dropout describe_dropout(double probability, const OptionalTensor& seed, const Shape& leading);

}  // namespace flash::binding
