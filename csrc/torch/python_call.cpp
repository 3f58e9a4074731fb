#include "torch/python_call.h"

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
    const auto* first = std::get_if<TorchTensor>(&arguments_[0]);
    is_plain_ = is_plain_ && first && backend::owns(*first);
  }

  bool is_plain() const { return is_plain_; }

  py::tuple run(Kernel* kernel) {
    {
      const py::gil_scoped_release release;
      kernel(*this);
    }
    py::tuple objects(given_);
    for (std::size_t i = 0; i < given_; ++i) {
      py::object result = results_[i] ? to_python(*results_[i]) : py::none();
      PyTuple_SET_ITEM(objects.ptr(), i, result.release().ptr());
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
  void skip(DType) override { ++given_; }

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
    if (arguments_.at(read_).index() != 0) return next<T>();
    ++read_;
    return std::nullopt;
  }

  std::array<Value, std::size(kArgumentNames)> arguments_;
  std::array<OptionalTensor, 6> results_;
  std::size_t count_ = 0, read_ = 0, given_ = 0;
  bool is_plain_ = true;
};

Kernel* kernel_named(std::string_view name) {
#define FLASH_FIND(operator_name, kernel) \
  if (name == operator_name) return kernel;
  FLASH_OPERATORS(FLASH_FIND)
#undef FLASH_FIND
  refuse("no operator is named ", name);
}

}  // namespace

py::object call_from_python(std::string_view name, const py::tuple& arguments) {
  PythonFrame frame(arguments);
  if (!frame.is_plain()) return py::none();
  return frame.run(kernel_named(name));
}

}  // namespace flash::binding
