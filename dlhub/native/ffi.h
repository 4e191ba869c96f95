// tvm-ffi's C ABI, looked up at run time so that `import dlhub` need not load it.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "loan.h"
#include "python.h"

namespace dlhub {

#define DLHUB_FFI_SYMBOLS(X)            \
  X(AnyViewToOwnedAny)                  \
  X(EnvGetStream)                       \
  X(EnvSetDLPackManagedTensorAllocator) \
  X(EnvSetStream)                       \
  X(ErrorMoveFromRaised)                \
  X(ErrorSetRaised)                     \
  X(ErrorSetRaisedFromCStr)             \
  X(FunctionCreate)                     \
  X(FunctionGetGlobal)                  \
  X(ObjectDecRef)

struct Ffi {
#define X(name) decltype(&TVMFFI##name) name = nullptr;
  DLHUB_FFI_SYMBOLS(X)
#undef X
  PyTypeObject* object_class = nullptr;
  PyTypeObject* container_class = nullptr;
};
inline Ffi ffi;

// A packed value that owns its object, if it has one.
struct Value : TVMFFIAny {
  Value() : TVMFFIAny{} {}
  Value(const Value&) = delete;
  ~Value() {
    if (type_index >= kTVMFFIStaticObjectBegin) ffi.ObjectDecRef(v_obj);
  }
};

inline TVMFFIAny packed(int32_t type, const void* pointer) {
  TVMFFIAny any{};
  any.type_index = type;
  any.v_ptr = const_cast<void*>(pointer);
  return any;
}

inline int call_packed(TVMFFIObject* function, const TVMFFIAny* args, int count,
                       TVMFFIAny* result) {
  return TVMFFIFunctionGetCellPtr(function)->safe_call(function, args, count, result);
}

// Python to packed and back, exactly as tvm_ffi does it. `box` empties `value`.
bool unbox(PyObject* object, Value* value);
PyObject* box(Value* value);

// Raises tvm_ffi's pending error in Python, and gives false.
bool raise_ffi_error();

// A tuple of the tensors in an `Array`. Null, with no error, if it is empty or holds anything else.
PyObject* tensors_in(const Value& array);

// An owned TVM tensor over `tensor`.
bool lend_to_tvm(const Tensor& tensor, PyObject* owner, Value* value);

inline void* env_stream(DLDevice device) {
  return ffi.EnvGetStream ? ffi.EnvGetStream(device.device_type, device.device_id) : nullptr;
}

// Runs `function` without the GIL. With `allocate`, the environment's allocator is dlhub's, and
// gets device memory by calling it, unless it is None. False, with the function's own error raised.
bool invoke(TVMFFIObject* function, const TVMFFIAny* args, int count, PyObject* allocate,
            Value* result);

// A DLPackManagedTensorAllocator.
int allocate_managed(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                     void (*set_error)(void*, const char*, const char*));
// Calls `allocate(shape, dtype, device)`.
PyObject* call_allocator(PyObject* allocate, const DLTensor& prototype);

bool add_ffi_functions(PyObject* module);

}  // namespace dlhub
