// torch through its DLPack exchange table. The table checks nothing, so each tensor is vetted first
// by the probe that _probe.py has located and tried in the running torch.
#include "route.h"

#include "allocations.h"
#include "capsule.h"
#include "loan.h"

namespace dlhub {
namespace {

// The Probe of _probe.py.
struct Probe {
  Py_ssize_t impl, keys, storage, data, nbytes, resizable, context, deleter;  // byte offsets
  Py_ssize_t counter, references;
  unsigned long long plain_keys, versioned_keys;
  bool (*requires_grad)(const void* impl);
  bool (*is_grad_enabled)();
  void (*bump_version)(const void* tensor);
  bool (*is_key_included)(uint16_t key);
  uint16_t tracing_keys[3];
};

template <typename T>
T& field(const void* object, Py_ssize_t offset) {
  return *reinterpret_cast<T*>(const_cast<char*>(static_cast<const char*>(object)) + offset);
}

class TorchRoute : public Route {
 public:
  bool read(PyObject* array, Reading* reading) override {
    if (!probed || keys(array) & ~probe.plain_keys) return false;
    const void* storage = storage_of(array);
    DLTensor source;
    if (!storage || table->dltensor_from_py_object_no_sync(array, &source) != 0) return decline();
    if (reading->describe(source, 0) || (reading->dtype.bits <= 8 && is_shell(array))) return false;
    // A freed or shrunk storage leaves the sizes as they were.
    const auto first = field<uintptr_t>(storage, probe.data);
    if (reading->count && (!first || reading->low < first ||
                           reading->high - first > field<uint64_t>(storage, probe.nbytes))) {
      return false;
    }
    adopt_loan(Loan::find(storage, *reading), reading);
    return true;
  }

  void recall(PyObject* array, Reading* reading) override {
    adopt_loan(Loan::find(identity_of(array), *reading), reading);
  }

  // Not the tensor: `set_` and `.data =` give that another storage.
  PyObject* hold(PyObject* array, const Reading& reading) override {
    if (probed && reading.on_host() && allocations.can_hold(pointer_of(array))) {
      return allocations.hold(pointer_of(array));
    }
    return PyObject_CallOneArg(untyped_storage, array);
  }

  // As `Tensor.numpy()` does.
  void pin(PyObject* array) override {
    if (probed && storage_of(array)) field<bool>(storage_of(array), probe.resizable) = false;
  }

  // So FSDP may go on freeing and refilling a parameter's storage.
  void pin_for_call(PyObject* array) override {
    if (!probed || !storage_of(array) || !allocations.can_hold(pointer_of(array))) pin(array);
  }

  // Autograd keeps either the tensor itself, or an alias that shares its version counter.
  bool may_be_saved(PyObject* array) override {
    const void* counter = probed ? field<void*>(impl_of(array), probe.counter) : nullptr;
    return counter && (field<uint32_t>(impl_of(array), probe.references) > 1 ||
                       field<uint32_t>(counter, probe.references) > 1);
  }

  bool is_tracing() override {
    for (uint16_t key : probe.tracing_keys) {
      if (probe.is_key_included(key)) return true;
    }
    PyObject* dual_level = PyDict_GetItemWithError(forward_ad, level_name_.get());
    return !dual_level || PyLong_AsLong(dual_level) >= 0;
  }

  bool is_tracked(PyObject* array) override {
    return probe.requires_grad(impl_of(array)) && probe.is_grad_enabled();
  }

  void mark_written(PyObject* array) override {
    if (!probed)
      return Ref(PyObject_CallFunction(mark_written_in_python, "O", array)), PyErr_Clear();
    // An inference tensor has no counter.
    if (keys(array) & probe.versioned_keys) probe.bump_version(&field<void*>(array, probe.impl));
  }

  PyObject* wrap(const Tensor& tensor, PyObject* owner, PyObject*) override {
    Loan* loan = Loan::make(tensor, owner);
    void* array;
    // Whether a failed import has called the deleter is not specified, so the loan is left alone.
    if (!loan || table->managed_tensor_to_py_object_no_sync(loan->as_versioned(), &array) != 0) {
      return nullptr;
    }
    const void* identity = tensor.count ? identity_of(static_cast<PyObject*>(array)) : nullptr;
    if (identity) loan->remember(identity);
    return static_cast<PyObject*>(array);
  }

  bool current_stream(DLDevice device, void** stream) override {
    return table->current_work_stream(device.device_type, device.device_id, stream) == 0 ||
           decline();
  }

  const DLPackExchangeAPI* table;
  PyObject *untyped_storage, *forward_ad, *shell_dtypes;
  bool probed = false;
  Probe probe;
  Allocations allocations;

  DataPointer pointer_of(PyObject* array) const {
    return &field<void*>(storage_of(array), probe.data);
  }

 private:
  const void* impl_of(PyObject* array) const { return field<void*>(array, probe.impl); }
  uint64_t keys(PyObject* array) const { return field<uint64_t>(impl_of(array), probe.keys); }
  const void* storage_of(PyObject* array) const {
    return field<void*>(impl_of(array), probe.storage);
  }

  // What a loan is remembered by. torch keeps one Python object for as long as a storage lives.
  const void* identity_of(PyObject* array) const {
    if (probed) return storage_of(array);
    Ref storage(PyObject_CallOneArg(untyped_storage, array));
    if (!storage) PyErr_Clear();
    return storage.get();
  }

  static void adopt_loan(const Loan* loan, Reading* reading) {
    if (!loan) return;
    reading->flags |= loan->tensor.flags & (kReadOnly | kBorrowed | kManaged);
    reading->owner = Ref::borrow(loan->owner);
  }

  // torch.int4 and its kin export as 8-bit integers.
  bool is_shell(PyObject* array) const {
    Ref dtype(PyObject_GetAttr(array, dtype_name_.get()));
    const int found = dtype ? PySet_Contains(shell_dtypes, dtype.get()) : -1;
    if (found < 0) PyErr_Clear();
    return found != 0;
  }

  Ref level_name_{PyUnicode_InternFromString("_current_level")};
  Ref dtype_name_{PyUnicode_InternFromString("dtype")};
};

bool parse_probe(PyObject* fields, Probe* p) {
  static const char* names[] = {"impl",
                                "keys",
                                "storage",
                                "data",
                                "nbytes",
                                "resizable",
                                "context",
                                "deleter",
                                "counter",
                                "references",
                                "plain_keys",
                                "versioned_keys",
                                "tracing_keys",
                                "requires_grad",
                                "is_grad_enabled",
                                "bump_version",
                                "is_key_included",
                                nullptr};
  Ref none(PyTuple_New(0));
  return PyArg_ParseTupleAndKeywords(
      none.get(), fields, "nnnnnnnnnnKK(HHH)KKKK", const_cast<char**>(names), &p->impl, &p->keys,
      &p->storage, &p->data, &p->nbytes, &p->resizable, &p->context, &p->deleter, &p->counter,
      &p->references, &p->plain_keys, &p->versioned_keys, &p->tracing_keys[0], &p->tracing_keys[1],
      &p->tracing_keys[2], &p->requires_grad, &p->is_grad_enabled, &p->bump_version,
      &p->is_key_included);
}

PyObject* torch_route(PyObject*, PyObject* args) {
  auto* route = new TorchRoute;
  PyObject *tensor_class, *found, *samples;
  if (!PyArg_ParseTuple(args, "OOO!O!OO!", &tensor_class, &route->untyped_storage, &PyDict_Type,
                        &route->forward_ad, &PyFrozenSet_Type, &route->shell_dtypes, &found,
                        &PyList_Type, &samples)) {
    return nullptr;
  }
  Py_INCREF(args);
  if (!(route->table = exchange_table(tensor_class))) {
    return PyErr_Format(PyExc_ImportError, "this torch has no DLPack exchange table");
  }
  route->traces = route->probed = found != Py_None;
  if (route->probed && !parse_probe(found, &route->probe)) return nullptr;
  if (route->probed) {
    const auto word = [&](Py_ssize_t at) { return (at - route->probe.data) / sizeof(void*); };
    route->allocations.locate(word(route->probe.context), word(route->probe.deleter));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(samples); ++i) {
      route->allocations.learn(route->pointer_of(PyList_GET_ITEM(samples, i)));
    }
  }
  PyList_SetSlice(samples, 0, PY_SSIZE_T_MAX, nullptr);
  return route_capsule(route);
}

PyMethodDef functions[] = {{"torch_route", torch_route, METH_VARARGS, nullptr}, {}};

}  // namespace

bool add_torch_route(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
