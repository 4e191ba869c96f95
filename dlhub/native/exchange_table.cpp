// View's `__dlpack_c_exchange_api__`.
#include "capsule.h"
#include "descriptor.h"
#include "ffi.h"
#include "loan.h"

namespace dlhub {
namespace {

int current_work_stream(DLDeviceType type, int32_t index, void** stream) {
  *stream = env_stream({type, index});
  return 0;
}

// The consumer will run on `current_work_stream`, so a CUDA view is ordered before that.
Descriptor* ready(void* object) {
  Descriptor* view;
  if (!parse_view(static_cast<PyObject*>(object), &view) || !view->claim()) return nullptr;
  if (view->tensor.device.device_type != kDLCUDA) return view;
  Ref done(PyObject_CallMethod(static_cast<PyObject*>(object), "_order_before", "K",
                               reinterpret_cast<uint64_t>(env_stream(view->tensor.device))));
  return done ? view : nullptr;
}

int export_managed(void* object, DLManagedTensorVersioned** out) {
  Descriptor* view = ready(object);
  Loan* loan = view ? Loan::make(view->tensor, view->owner) : nullptr;
  if (!loan) return -1;
  *out = loan->as_versioned();
  return 0;
}

int export_borrowed(void* object, DLTensor* out) {
  Descriptor* view = ready(object);
  if (!view) return -1;
  if (view->tensor.has(kPadded)) {
    PyErr_SetString(hooks.exchange_error,
                    "a bare DLTensor can't say that elements are padded to a byte. Pack them with "
                    "dlhub.convert(x, 'tvm')");
    return -1;
  }
  *out = view->tensor;
  return 0;
}

int import_managed(DLManagedTensorVersioned* managed, void** out) {
  LocalTensor tensor;
  const bool valid = peek(managed, &tensor);
  Ref owner(claim(managed));
  *out = valid && owner ? make_view(tensor, owner.get()) : nullptr;
  return *out ? 0 : -1;
}

const DLPackExchangeAPI table = {
    {kVersion, nullptr}, allocate_managed, export_managed,
    import_managed,      export_borrowed,  current_work_stream,
};

}  // namespace

bool add_exchange_table(PyObject* module) {
  Ref capsule(
      PyCapsule_New(const_cast<DLPackExchangeAPI*>(&table), "dlpack_exchange_api", nullptr));
  return PyModule_AddObjectRef(module, "EXCHANGE_TABLE", capsule.get()) == 0;
}

}  // namespace dlhub
