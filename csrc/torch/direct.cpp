#include "torch/direct.h"

#include <variant>

#include "torch/backend.h"

namespace py = pybind11;

namespace flash::binding {
namespace {

// A call from Python. Its arguments are converted at once, so that the kernel needs no GIL.
class PythonFrame final : public Frame {
 public:
  explicit PythonFrame(const py::tuple& arguments) {
    for (const py::handle argument : arguments) is_plain_ = is_plain_ && add(argument);
    is_plain_ = is_plain_ && peek(0) && backend::owns(*peek(0));
  }

  bool is_plain() const { return is_plain_; }
  bool is_none(std::size_t index) const { return arguments_.at(index).index() == 0; }
  const TorchTensor* peek(std::size_t index) const {
    return std::get_if<TorchTensor>(&arguments_[index]);
  }

  py::tuple run(Kernel* kernel, bool sparing) {
    sparing_ = sparing;
    {
      const py::gil_scoped_release release;
      kernel(*this);
    }
    py::tuple objects(given_);
    for (std::size_t i = 0; i < given_; ++i) {
      PyTuple_SET_ITEM(objects.ptr(), i,
                       (results_[i] ? to_python(*results_[i]) : py::none()).release().ptr());
    }
    return objects;
  }

  TorchTensor tensor() override { return next<TorchTensor>(); }
  OptionalTensor optional_tensor() override { return next_or_none<TorchTensor>(); }
  double real() override { return next<double>(); }
  std::optional<double> optional_real() override { return next_or_none<double>(); }
  Index integer() override { return next<Index>(); }
  bool flag() override { return next<bool>(); }

  void give(const Tensor& result) override { results_.at(given_++) = result.torch(); }
  void skip(DType dtype) override { sparing_ ? void(++given_) : Frame::skip(dtype); }

 private:
  using Value = std::variant<std::monostate, TorchTensor, double, Index, bool>;

  bool add(py::handle argument) {
    Value& value = arguments_.at(count_++);
    PyObject* object = argument.ptr();
    if (PyBool_Check(object)) {
      value = object == Py_True;
    } else if (PyLong_CheckExact(object)) {
      value = argument.cast<Index>();
    } else if (PyFloat_CheckExact(object)) {
      value = PyFloat_AS_DOUBLE(object);
    } else if (!argument.is_none()) {
      OptionalTensor tensor = plain_tensor(argument);
      if (!tensor || !(tensor->is_cpu() || backend::owns(*tensor))) return false;
      value = std::move(*tensor);
    }
    return true;
  }

  // Numbers convert to one another, as they do in a schema. Tensors are copied, because letting
  // go of the last reference from C++ takes the GIL.
  template <class T>
  T next() {
    require(read_ < count_, "an operator was given only ", count_, " arguments");
    const auto convert = [this]<class Given>(const Given& given) -> T {
      if constexpr (std::is_convertible_v<Given, T>) return given;
      refuse("argument ", read_, " of an operator has the wrong type");
    };
    return std::visit(convert, arguments_[read_++]);
  }

  template <class T>
  std::optional<T> next_or_none() {
    if (!is_none(read_)) return next<T>();
    ++read_;
    return std::nullopt;
  }

  std::array<Value, 32> arguments_;
  std::array<OptionalTensor, 6> results_;
  std::size_t count_ = 0, read_ = 0, given_ = 0;
  bool is_plain_ = true, sparing_ = false;
};

bool operands_are_ready(const Tensor& query, const Tensor& key, const Tensor& value,
                        bool enable_gqa) {
  bool ready = query.is_floating() && query.rank() >= 2 && query.size(-1) == key.size(-1);
  for (const Tensor* other : {&key, &value}) {
    ready &= other->dtype() == query.dtype() && other->rank() == query.rank();
  }
  for (Index dim = -query.rank(); dim < -1; ++dim) {
    const Index heads = query.size(dim), shared = key.size(dim);
    const bool grouped = enable_gqa && dim == -3 && shared > 0 && heads % shared == 0;
    ready &= shared == value.size(dim) && (dim == -2 || heads == shared || grouped);
  }
  return ready;
}

bool mask_is_ready(const Tensor& mask, const Tensor& query, const Tensor& key) {
  bool ready = mask.is_mask_for(query) && mask.rank() <= query.rank();
  for (Index dim = -mask.rank(); dim < 0; ++dim) {
    ready &= mask.size(dim) == 1 || mask.size(dim) == (dim == -1 ? key.size(-2) : query.size(dim));
  }
  return ready;
}

bool is_ready(const PythonFrame& frame, py::handle enable_gqa) {
  const auto usable = [&](int i) { return frame.peek(i) && Tensor::can_hold(*frame.peek(i)); };
  if (!frame.is_plain() || !PyBool_Check(enable_gqa.ptr()) || !usable(0) || !usable(1) ||
      !usable(2))
    return false;
  const Tensor query(*frame.peek(0), "query"), key(*frame.peek(1), "key");
  return operands_are_ready(query, key, {*frame.peek(2), "value"}, enable_gqa.ptr() == Py_True) &&
         (frame.is_none(3) || (usable(3) && mask_is_ready({*frame.peek(3), "mask"}, query, key)));
}

}  // namespace

py::object call_directly(Kernel* kernel, const py::tuple& arguments, bool sparing) {
  PythonFrame frame(arguments);
  if (!frame.is_plain()) return py::none();
  return frame.run(kernel, sparing);
}

bool is_ready(const py::tuple& arguments, py::handle enable_gqa) {
  return is_ready(PythonFrame(arguments), enable_gqa);
}

py::object attend_if_ready(const py::tuple& arguments, py::handle enable_gqa) {
  PythonFrame frame(arguments);
  if (!is_ready(frame, enable_gqa)) return py::none();
  return frame.run(attention_forward, true);
}

}  // namespace flash::binding
