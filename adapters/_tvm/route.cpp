// TVM tensors, through the object header that tvm-ffi's C ABI fixes.
#include "route.h"

#include "ffi.h"

namespace dlhub {
namespace {

class TvmRoute : public Route {
 public:
  TvmRoute(PyObject* base, PyObject* core, bool may_read_fields)
      : base_(as_type(Py_NewRef(base))),
        core_(Py_NewRef(core)),
        may_read_fields_(may_read_fields) {}

  bool read(PyObject* array, Reading* reading) override {
    void* handle = handle_of(array);
    if (!handle || reading->describe(*TVMFFITensorGetDLTensorPtr(handle), 0)) return decline();
    // tvm_ffi drops the read-only flag, which the loan still has.
    if (const Loan* loan = Loan::behind(static_cast<TVMFFIObject*>(handle))) {
      reading->flags |= loan->tensor.flags & ~kContiguous;
      reading->owner = Ref::borrow(loan->owner);
    }
    return true;
  }

  PyObject* wrap(const Tensor& tensor, PyObject* owner, PyObject*) override {
    Value value;
    if (!lend_to_tvm(tensor, owner, &value)) return nullptr;
    void* const handle = value.v_ptr;
    const Fields fields = {handle, TVMFFITensorGetDLTensorPtr(handle)};
    PyObject* type = has_known_fields_ ? PyDict_GetItem(core_, class_name_.get()) : nullptr;
    if (type && PyType_Check(type) && PyType_IsSubtype(as_type(type), base_)) {
      // As tvm_ffi makes one, which it has no C function for.
      PyObject* array = as_type(type)->tp_new(as_type(type), no_arguments_.get(), nullptr);
      if (array) fields_of(array) = fields, value.type_index = kTVMFFINone;
      return array;
    }
    PyObject* array = box(&value);
    has_known_fields_ = may_read_fields_ && array && PyObject_TypeCheck(array, base_) &&
                        base_->tp_basicsize == sizeof(PyObject) + sizeof(Fields) &&
                        fields_of(array) == fields;
    return array;
  }

  bool is_lending() override { return is_within_xla_call(); }

  bool current_stream(DLDevice device, void** stream) override {
    *stream = env_stream(device);
    return true;
  }

  // Freeing TVM's own memory waits for the device. A lease on another's knows the legacy stream.
  bool orders_release(const Reading& reading, void* stream) override {
    return !reading.owner || !stream;
  }

 private:
  using Fields = std::array<void*, 2>;  // of a Python tensor: its handle and its DLTensor
  static Fields& fields_of(PyObject* array) { return *reinterpret_cast<Fields*>(array + 1); }
  static PyTypeObject* as_type(PyObject* type) { return reinterpret_cast<PyTypeObject*>(type); }

  // Once `__chandle__()` has shown that the handle is the object's first field, it is read there.
  void* handle_of(PyObject* array) {
    void* const* first_field = reinterpret_cast<void**>(array + 1);
    if (is_first_field_) return *first_field;
    Ref address(PyObject_CallMethod(array, "__chandle__", nullptr));
    void* const handle = address ? PyLong_AsVoidPtr(address.get()) : nullptr;
    is_first_field_ = may_read_fields_ && handle && handle == *first_field;
    return handle;
  }

  PyTypeObject* const base_;
  PyObject* const core_;  // tvm_ffi.core's globals, where importing tvm changes the tensors' class
  Ref class_name_{PyUnicode_InternFromString("_CLASS_TENSOR")}, no_arguments_{PyTuple_New(0)};
  const bool may_read_fields_;
  bool is_first_field_ = false, has_known_fields_ = false;
};

PyObject* tvm_route(PyObject*, PyObject* args) {
  PyObject *base, *core;
  int may_read_fields;
  if (!PyArg_ParseTuple(args, "O!O!p", &PyType_Type, &base, &PyDict_Type, &core, &may_read_fields))
    return nullptr;
  return route_capsule(new TvmRoute(base, core, may_read_fields));
}

// The address of the DLTensor of an owned or a borrowed tensor; 0 if it has none.
PyObject* dltensor_address(PyObject*, PyObject* tensor) {
  Value value;
  if (!unbox(tensor, &value)) return nullptr;
  const bool owned = value.type_index == kTVMFFITensor;
  return PyLong_FromVoidPtr(owned ? TVMFFITensorGetDLTensorPtr(value.v_ptr) : value.v_ptr);
}

PyMethodDef functions[] = {
    {"tvm_route", tvm_route, METH_VARARGS, nullptr},
    {"dltensor_address", dltensor_address, METH_O, nullptr},
    {},
};

}  // namespace

bool add_tvm_route(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
