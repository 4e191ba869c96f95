// TVM tensors, through the object header that tvm-ffi's C ABI fixes.
#include "route.h"

#include "ffi.h"

namespace dlhub {
namespace {

class TvmRoute : public Route {
 public:
  explicit TvmRoute(bool may_read_fields) : may_read_fields_(may_read_fields) {}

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
    return lend_to_tvm(tensor, owner, &value) ? box(&value) : nullptr;
  }

  bool current_stream(DLDevice device, void** stream) override {
    *stream = env_stream(device);
    return true;
  }

  // Freeing TVM's own memory waits for the device. A lease on another's knows the legacy stream.
  bool orders_release(const Reading& reading, void* stream) override {
    return !reading.owner || !stream;
  }

 private:
  // Once `__chandle__()` has shown that the handle is the object's first field, it is read there.
  void* handle_of(PyObject* array) {
    void* const* first_field = reinterpret_cast<void**>(array + 1);
    if (is_first_field_) return *first_field;
    Ref address(PyObject_CallMethod(array, "__chandle__", nullptr));
    void* const handle = address ? PyLong_AsVoidPtr(address.get()) : nullptr;
    is_first_field_ = may_read_fields_ && handle && handle == *first_field;
    return handle;
  }

  const bool may_read_fields_;
  bool is_first_field_ = false;
};

PyObject* tvm_route(PyObject*, PyObject* may_read_fields) {
  return route_capsule(new TvmRoute(may_read_fields == Py_True));
}

// The address of the DLTensor of an owned or a borrowed tensor; 0 if it has none.
PyObject* dltensor_address(PyObject*, PyObject* tensor) {
  Value value;
  if (!unbox(tensor, &value)) return nullptr;
  const bool owned = value.type_index == kTVMFFITensor;
  return PyLong_FromVoidPtr(owned ? TVMFFITensorGetDLTensorPtr(value.v_ptr) : value.v_ptr);
}

PyMethodDef functions[] = {
    {"tvm_route", tvm_route, METH_O, nullptr},
    {"dltensor_address", dltensor_address, METH_O, nullptr},
    {},
};

}  // namespace

bool add_tvm_route(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
