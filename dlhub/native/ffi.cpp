#include "ffi.h"

#include <dlfcn.h>

#include <cstring>
#include <optional>
#include <vector>

#include "descriptor.h"
#include "device/device.h"
#include "host.h"
#include "route.h"

namespace dlhub {
namespace {

// Two packed functions, called through tvm_ffi, let it do the converting: one keeps what it is
// passed, and the other returns or raises what it was left.
PyObject *keeper, *giver;
TVMFFIObjectHandle array_size, array_item;  // global functions, kept for good
thread_local TVMFFIAny* parcel;
thread_local PyObject* device_allocator;

int keep(void*, const TVMFFIAny* args, int32_t, TVMFFIAny*) {
  return ffi.AnyViewToOwnedAny(args, parcel);
}

int give(void*, const TVMFFIAny*, int32_t count, TVMFFIAny* result) {
  const bool raises = count > 0;
  if (raises) {
    ffi.ErrorSetRaised(parcel->v_obj);
    return -1;
  }
  *result = std::exchange(*parcel, TVMFFIAny{});
  return 0;
}

PyObject* call_with_parcel(PyObject* function, PyObject* argument, TVMFFIAny* value) {
  TVMFFIAny* outer = std::exchange(parcel, value);
  PyObject* result =
      argument ? PyObject_CallOneArg(function, argument) : PyObject_CallNoArgs(function);
  parcel = outer;
  return result;
}

Loan* allocate_loan(const DLTensor& prototype) {
  Reading reading;
  if (prototype.device.device_type == kDLCPU) {
    Ref owner(allocate_like(prototype, 0, 0, &reading));
    return owner ? Loan::make(reading, owner.get()) : nullptr;
  }
  Route* route;
  Ref array(device_allocator ? call_allocator(device_allocator, prototype) : nullptr);
  if (array && read_array(array.get(), &reading, &route)) return Loan::make(reading, array.get());
  if (!PyErr_Occurred()) {
    PyErr_SetString(hooks.exchange_error, "dlhub has no allocator for that device here");
  }
  return nullptr;
}

PyObject* connect_ffi(PyObject*, PyObject* args) {
  unsigned long long library;
  PyObject *from_extern_c, *object_class, *container_class;
  if (!PyArg_ParseTuple(args, "KOO!O!", &library, &from_extern_c, &PyType_Type, &object_class,
                        &PyType_Type, &container_class)) {
    return nullptr;
  }
#define X(name)                                                 \
  ffi.name = reinterpret_cast<decltype(ffi.name)>(              \
      dlsym(reinterpret_cast<void*>(library), "TVMFFI" #name)); \
  if (!ffi.name) return PyErr_Format(PyExc_ImportError, "libtvm_ffi lacks %s", "TVMFFI" #name);
  DLHUB_FFI_SYMBOLS(X)
#undef X
  ffi.object_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(object_class));
  ffi.container_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(container_class));
  for (auto [slot, function] : {std::pair{&keeper, keep}, std::pair{&giver, give}}) {
    *slot = PyObject_CallFunction(from_extern_c, "K", reinterpret_cast<uint64_t>(function));
    if (!*slot || PyObject_SetAttrString(*slot, "release_gil", Py_False) != 0) return nullptr;
  }
  for (auto [slot, name] :
       {std::pair{&array_size, "ffi.ArraySize"}, std::pair{&array_item, "ffi.ArrayGetItem"}}) {
    const TVMFFIByteArray bytes{name, std::strlen(name)};
    if (ffi.FunctionGetGlobal(&bytes, slot) != 0 || !*slot) {
      return PyErr_Format(PyExc_ImportError, "libtvm_ffi lacks %s", name);
    }
  }
  Py_RETURN_NONE;
}

// A call that the Python plan makes once every argument fits.
struct PlannedCall {
  // False with an error.
  bool read(PyObject* callee, PyObject* arguments, bool borrows) {
    if (!unbox(callee, &function)) return false;
    if (function.type_index != kTVMFFIFunction) {
      return PyErr_Format(PyExc_TypeError, "expected a function, got %.100s",
                          Py_TYPE(callee)->tp_name);
    }
    values = std::vector<Value>(PyTuple_GET_SIZE(arguments));
    for (size_t i = 0; i < values.size(); ++i) {
      PyObject* argument = PyTuple_GET_ITEM(arguments, i);
      Descriptor* view = as_descriptor(argument);
      if (view && !view->claim()) return false;
      if (view && borrows) {
        static_cast<TVMFFIAny&>(values[i]) = packed(kTVMFFIDLTensorPtr, &view->tensor);
      } else if (!(view ? lend_to_tvm(view->tensor, view->owner, &values[i])
                        : unbox(argument, &values[i]))) {
        return false;
      }
    }
    return true;
  }

  bool run(PyObject* allocate) {
    return invoke(function.v_obj, values.data(), values.size(), allocate, &result);
  }

  Value function, result;
  std::vector<Value> values;
};

PyObject* launch(PyObject*, PyObject* args) {
  PyObject *callee, *arguments, *allocate, *scratch;
  int borrows;
  PlannedCall call;
  if (!PyArg_ParseTuple(args, "OO!pOO", &callee, &PyTuple_Type, &arguments, &borrows, &allocate,
                        &scratch) ||
      !call.read(callee, arguments, borrows)) {
    return nullptr;
  }
  std::optional<Arena> arena;
  if (const Descriptor* view = as_descriptor(scratch)) {
    arena.emplace(view->tensor.data, view->tensor.nbytes());
  }
  const bool succeeded = call.run(borrows ? nullptr : allocate);
  arena.reset();
  return succeeded ? box(&call.result) : nullptr;
}

PyObject* measure_scratch(PyObject*, PyObject* args) {
  PyObject *callee, *arguments;
  PlannedCall call;
  if (!PyArg_ParseTuple(args, "OO!", &callee, &PyTuple_Type, &arguments) ||
      !call.read(callee, arguments, true)) {
    return nullptr;
  }
  const Arena arena;
  return call.run(nullptr) ? PyLong_FromLongLong(arena.size()) : nullptr;
}

// The file whose code made a packed function, or "".
PyObject* library_of(PyObject*, PyObject* callee) {
  PlannedCall call;
  const Ref none(PyTuple_New(0));
  if (!none || !call.read(callee, none.get(), true)) return nullptr;
  Dl_info found{};
  dladdr(TVMFFIFunctionGetCellPtr(call.function.v_obj)->cpp_call, &found);
  return PyUnicode_DecodeFSDefault(found.dli_fname ? found.dli_fname : "");
}

PyObject* get_env_stream(PyObject*, PyObject* index) {
  const int device = PyLong_AsLong(index);
  return PyErr_Occurred() ? nullptr : PyLong_FromVoidPtr(env_stream({kDLCUDA, device}));
}

PyObject* set_env_stream(PyObject*, PyObject* args) {
  int device;
  unsigned long long stream;
  if (!PyArg_ParseTuple(args, "iK", &device, &stream)) return nullptr;
  void* previous = nullptr;
  ffi.EnvSetStream(kDLCUDA, device, reinterpret_cast<void*>(stream), &previous);
  return PyLong_FromVoidPtr(previous);
}

PyMethodDef functions[] = {
    {"connect_ffi", connect_ffi, METH_VARARGS, nullptr},
    {"launch", launch, METH_VARARGS, nullptr},
    {"measure_scratch", measure_scratch, METH_VARARGS, nullptr},
    {"library_of", library_of, METH_O, nullptr},
    {"get_env_stream", get_env_stream, METH_O, nullptr},
    {"set_env_stream", set_env_stream, METH_VARARGS, nullptr},
    {},
};

}  // namespace

bool raise_ffi_error() {
  Value error;
  ffi.ErrorMoveFromRaised(&error.v_ptr);
  if (error.v_ptr) error.type_index = kTVMFFIError;
  if (PyErr_Occurred()) return false;  // such as a KeyboardInterrupt that the kernel saw
  if (error.v_ptr) {
    Ref nothing(call_with_parcel(giver, Py_None, &error));
  } else {
    PyErr_SetString(PyExc_RuntimeError, "the kernel failed without saying why");
  }
  return false;
}

bool unbox(PyObject* object, Value* value) {
  return static_cast<bool>(Ref(call_with_parcel(keeper, object, value)));
}

PyObject* box(Value* value) {
  if (value->type_index == kTVMFFINone) Py_RETURN_NONE;
  return call_with_parcel(giver, nullptr, value);
}

PyObject* tensors_in(const Value& array) {
  TVMFFIAny args[] = {array, packed(kTVMFFIInt, nullptr)}, size{};
  call_packed(static_cast<TVMFFIObject*>(array_size), args, 1, &size);
  Ref tuple(size.v_int64 ? PyTuple_New(size.v_int64) : nullptr);
  for (int64_t& i = args[1].v_int64; tuple && i < size.v_int64; ++i) {
    Value item;
    call_packed(static_cast<TVMFFIObject*>(array_item), args, 2, &item);
    PyObject* tensor = item.type_index == kTVMFFITensor ? box(&item) : nullptr;
    if (!tensor) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), i, tensor);
  }
  return tuple.release();
}

bool lend_to_tvm(const Tensor& tensor, PyObject* owner, Value* value) {
  Loan* loan = Loan::make(tensor, owner);
  if (!loan) return false;
  value->type_index = kTVMFFITensor;
  value->v_obj = &loan->tvm_object;
  return true;
}

bool invoke(TVMFFIObject* function, const TVMFFIAny* args, int count, PyObject* allocate,
            Value* result) {
  DLPackManagedTensorAllocator outer = nullptr;
  PyObject* outer_device_allocator = nullptr;
  const bool on_device = allocate && allocate != Py_None;
  if (allocate) ffi.EnvSetDLPackManagedTensorAllocator(allocate_managed, 0, &outer);
  if (on_device) outer_device_allocator = std::exchange(device_allocator, allocate);
  int status = 0;
  without_gil([&] { status = call_packed(function, args, count, result); });
  if (on_device) device_allocator = outer_device_allocator;
  if (allocate) ffi.EnvSetDLPackManagedTensorAllocator(outer, 0, nullptr);
  return status == 0 || raise_ffi_error();
}

PyObject* call_allocator(PyObject* allocate, const DLTensor& prototype) {
  const DLDataType dtype = prototype.dtype;
  const DLDevice device = prototype.device;
  Ref shape(tuple_of(prototype.shape, prototype.ndim));
  Ref type(
      shape ? PyObject_CallFunction(hooks.decode_dtype, "iii", dtype.code, dtype.bits, dtype.lanes)
            : nullptr);
  Ref place(type ? PyObject_CallFunction(hooks.decode_device, "ii",
                                         static_cast<int>(device.device_type), device.device_id)
                 : nullptr);
  if (!place) return nullptr;
  return PyObject_CallFunctionObjArgs(allocate, shape.get(), type.get(), place.get(), nullptr);
}

int allocate_managed(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                     void (*set_error)(void*, const char*, const char*)) {
  Loan* loan = nullptr;
  with_gil([&] {
    if ((loan = allocate_loan(*prototype))) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Ref kept[] = {Ref(type), Ref(value), Ref(traceback)};
    Ref text(
        PyUnicode_FromFormat("a tensor that the kernel asked for: %S", value ? value : Py_None));
    const char* message = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
    PyErr_Clear();
    set_error(context, "MemoryError", message ? message : "out of memory");
  });
  if (loan) *out = loan->as_versioned();
  return loan ? 0 : -1;
}

bool add_ffi_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
