#include "torch/python_tensors.h"

#include "core/system.h"

namespace py = pybind11;

namespace flash::binding {
namespace {

// In these releases, a tensor object has its at::Tensor, to which a handle points, straight after
// its header. Add only a release on which the tests have passed.
bool has_known_layout(py::handle torch) {
  const std::string version = py::str(torch.attr("__version__"));
  const std::string release = version.substr(0, version.find('+'));
  return release == "2.11.0" || release == "2.13.0";
}

// The stable ABI has these conversions from torch 2.14 on. They are looked up at run time, so that
// one build serves all. A release with neither them nor a known layout gets the dispatcher.
class Conversions {
 public:
  explicit Conversions(py::handle torch) {
    if (!from_object_ || !to_object_) from_object_ = nullptr, to_object_ = nullptr;
    if (!has_known_layout(torch)) return;
    wrap_ = find<Wrap>("_Z16THPVariable_WrapRKN2at10TensorBaseE");
    // As Microsoft's compiler spells it.
    if (!wrap_) wrap_ = find<Wrap>("?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z");
  }

  explicit operator bool() const { return from_object_ || wrap_; }

  AtenTensorHandle new_handle(PyObject* object) const {
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(from_object_
                               ? from_object_(object, &handle)
                               : aoti_torch_new_tensor_handle(
                                     reinterpret_cast<AtenTensorHandle>(object + 1), &handle));
    return handle;
  }

  PyObject* new_object(AtenTensorHandle handle) const {
    if (!to_object_) return wrap_(handle);
    void* object = nullptr;
    TORCH_ERROR_CODE_CHECK(to_object_(handle, nullptr, &object));
    return static_cast<PyObject*>(object);
  }

 private:
  template <class Function>
  static Function* find(const char* symbol) {
    return reinterpret_cast<Function*>(os::find_in_torch_python(symbol));
  }

  using FromObject = AOTITorchError(void*, AtenTensorHandle*);
  using ToObject = AOTITorchError(AtenTensorHandle, void*, void**);
  using Wrap = PyObject*(AtenTensorHandle);

  FromObject* from_object_ = find<FromObject>("torch_tensor_from_pyobject");
  ToObject* to_object_ = find<ToObject>("torch_tensor_to_pyobject");
  Wrap* wrap_ = nullptr;
};

// Tells plain tensors from the rest, by properties that the stable ABI does not give. The
// references are kept for the life of the process.
struct PlainTensorTest {
  py::handle torch;
  py::handle tensor = kept(torch.attr("Tensor"));
  py::handle parameter = kept(torch.attr("nn").attr("Parameter"));
  py::handle is_nested = kept(tensor.attr("is_nested"));
  py::handle is_negated = kept(tensor.attr("is_neg"));
  py::handle has_storage = kept(py::getattr(torch.attr("_C"), "_has_storage", py::none()));

  static py::handle kept(py::object object) { return object.release(); }

  static bool is_true(PyObject* answer) {
    if (!answer) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer).ptr() == Py_True;
  }

  bool is_plain(PyObject* object) const {
    const py::handle type = py::type::handle_of(object);
    return (type.is(tensor) || type.is(parameter)) && !has_storage.is_none() &&
           !is_true(Py_TYPE(is_nested.ptr())->tp_descr_get(is_nested.ptr(), object, type.ptr())) &&
           is_true(PyObject_CallOneArg(has_storage.ptr(), object)) &&
           !is_true(PyObject_CallOneArg(is_negated.ptr(), object));
  }
};

// Made as the extension loads: later, their calls into Python could deadlock with a static's lock.
const Conversions* conversions;
const PlainTensorTest* test;

}  // namespace

void prepare_python_tensors() {
  const py::handle torch = py::module_::import("torch").release();
  conversions = new Conversions(torch);
  test = new PlainTensorTest{torch};
}

OptionalTensor plain_tensor(py::handle object) {
  if (!*conversions || !test->is_plain(object.ptr())) return std::nullopt;
  TorchTensor tensor(conversions->new_handle(object.ptr()));
  // Autograd has tensors of zeros that take no memory.
  if (!tensor.const_data_ptr() && tensor.numel() > 0) return std::nullopt;
  return tensor;
}

py::object to_python(const TorchTensor& tensor) {
  PyObject* object = conversions->new_object(tensor.get());
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

}  // namespace flash::binding
