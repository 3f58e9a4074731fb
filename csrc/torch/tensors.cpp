#include "torch/tensors.h"

#include <torch/csrc/stable/ops.h>

#include "torch/backend.h"

namespace flash::binding {
namespace {

struct TypeRow {
  DType dtype;
  std::int32_t (*code)();
  const char* name;
};

constexpr TypeRow kTypes[] = {
    {DType::kFloat32, aoti_torch_dtype_float32, "float32"},
    {DType::kFloat64, aoti_torch_dtype_float64, "float64"},
    {DType::kFloat16, aoti_torch_dtype_float16, "float16"},
    {DType::kBFloat16, aoti_torch_dtype_bfloat16, "bfloat16"},
    {DType::kKeep, aoti_torch_dtype_bool, "bool"},
    {DType::kInt64, aoti_torch_dtype_int64, "int64"},
};

const TypeRow& row_of(DType dtype) { return *std::ranges::find(kTypes, dtype, &TypeRow::dtype); }

std::optional<DType> dtype_of(const TorchTensor& tensor) {
  std::int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  const auto row = std::ranges::find_if(kTypes, [&](const TypeRow& r) { return r.code() == code; });
  return row == std::end(kTypes) ? std::nullopt : std::optional(row->dtype);
}

// Dense strides for dimensions that lie in memory in this order, outermost first.
Shape dense_strides(const Shape& shape, const Shape& order) {
  Shape strides(shape.size());
  Index step = 1;
  for (std::size_t place = order.size(); place-- > 0;) {
    const Index dim = order[place];
    strides[dim] = step;
    require(!__builtin_mul_overflow(step, std::max<Index>(shape[dim], 1), &step),
            "a result of shape ", shape, " is too large");
  }
  return strides;
}

Shape row_major(Index rank) {
  Shape order(rank);
  for (Index dim = 0; dim < rank; ++dim) order[dim] = dim;
  return order;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '(';
  for (std::size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ')';
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << row_of(dtype).name; }

Tensor::Tensor(TorchTensor tensor, const char* name, Where where)
    : tensor_(std::move(tensor)), name_(name) {
  if (!tensor_.defined() || !(where == Where::kHost ? tensor_.is_cpu() : backend::owns(tensor_))) {
    refuse(name, " must be on ", where == Where::kHost ? "cpu" : backend::device_name());
  }
  const auto dtype = dtype_of(tensor_);
  require(dtype.has_value(), name, " has a dtype that no kernel takes");
  dtype_ = *dtype;
  const auto sizes = tensor_.sizes(), strides = tensor_.strides();
  shape_ = {sizes.begin(), sizes.end()};
  strides_ = {strides.begin(), strides.end()};
  numel_ = tensor_.numel();
  // The const accessor leaves a copy-on-write input shared. Only new tensors are written.
  data_ = static_cast<char*>(const_cast<void*>(tensor_.const_data_ptr()));
  if (numel() == 0) return;
  Index last = tensor_.storage_offset(), stored = 0;
  for (Index dim = 0; dim < rank(); ++dim) last += (shape_[dim] - 1) * strides_[dim];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor_.get(), &stored));
  require(data_ && last < stored / size_of(dtype_), name, " has shape ", shape_,
          " but a storage of only ", stored, " bytes");
}

Tensor Tensor::empty(const Shape& shape, DType dtype, Shape strides) {
  if (strides.empty()) strides = dense_strides(shape, row_major(std::ssize(shape)));
  return {TorchTensor(backend::allocate(shape, strides, row_of(dtype).code())), "result"};
}

Tensor Tensor::empty_like(Index cols) const {
  const Shape shape = with_matrix(leading(), size(-2), cols);
  Shape order = row_major(rank());
  for (Index dim = rank() - 3; dim >= 0 && size(-2) > 1; --dim) {
    const bool inside_a_row = strides_[dim] != 0 && strides_[dim] < stride(-2);
    if (shape_[dim] > 1 && !inside_a_row) break;
    std::swap(order[dim], order[dim + 1]);
  }
  return empty(shape, dtype_, dense_strides(shape, order));
}

void Tensor::expect(const Shape& shape, DType dtype) const {
  require(shape_ == shape, name_, " must have shape ", shape, ", not ", shape_);
  require(dtype_ == dtype, name_, " must be ", dtype, ", not ", dtype_);
}

Operand Tensor::operand(const Shape& leading, Index rows, Index cols, DType as) const {
  const Index count = std::ssize(leading);
  bool fits = rank() <= count + 2 && (size(-2) == rows || size(-2) == 1) &&
              (size(-1) == cols || size(-1) == 1);
  Shape sizes(count), strides(count);
  for (Index dim = 0; dim < count; ++dim) {
    sizes[dim] = size(dim - count - 2);
    strides[dim] = stride(dim - count - 2);
    fits &= sizes[dim] ? leading[dim] % sizes[dim] == 0 : leading[dim] == 0;
  }
  if (!fits) refuse(name_, " ", shape_, " does not fit ", with_matrix(leading, rows, cols));
  return {{data_, as, rows, cols, stride(-2), stride(-1)}, sizes, strides, leading};
}

Operand Tensor::per_prefix(const Shape& leading) const {
  Tensor padded = *this;
  padded.shape_.resize(std::max(leading.size(), shape_.size()) + 2, 1);
  padded.strides_.resize(padded.shape_.size(), 0);
  return padded.operand(leading, 1, 1, dtype_);
}

Matrix Tensor::flattened() const {
  Index rows = 1;
  for (Index dim = 0; dim + 1 < rank(); ++dim) rows *= shape_[dim];
  return {data_, dtype_, rows, size(-1), size(-1), 1};
}

Tensor Tensor::view_as(const Matrix& matrix) const {
  const Index sizes[] = {matrix.rows, matrix.cols},
              strides[] = {matrix.row_stride, matrix.col_stride};
  AtenTensorHandle view = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(handle(), 2, sizes, strides, 0, &view));
  return {TorchTensor(view), name_};
}

Tensor Tensor::sum_rows() const {
  const Index rows[] = {0};
  return {torch::stable::sum(tensor_, torch::headeronly::IntHeaderOnlyArrayRef(rows, 1)), name_};
}

std::optional<Tensor> optional_tensor(const OptionalTensor& tensor, const char* name) {
  if (!tensor) return std::nullopt;
  return Tensor(*tensor, name);
}

Dropout describe_dropout(double probability, const OptionalTensor& given, const Shape& leading) {
  require(probability >= 0 && probability <= 1, "dropout_p must lie in [0, 1], not ", probability);
  if (probability == 0) return {};
  const auto seed = given ? std::optional(Tensor(*given, "seed", Where::kHost)) : std::nullopt;
  require(seed && seed->dtype() == DType::kInt64, "dropout needs an int64 seed");
  Dropout dropout{probability, seed->per_prefix(leading)};
  for (Index dim = seed->rank(); dim < std::ssize(leading); ++dim) {
    dropout.heads_per_seed *= leading[dim];
  }
  return dropout;
}

}  // namespace flash::binding
