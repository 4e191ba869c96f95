// The routes that need nothing of a framework but DLPack itself.
#include "capsule.h"
#include "descriptor.h"
#include "route.h"

namespace dlhub {
namespace {

// Calls `__dlpack__` with the last `options` of `stream=-1` and `max_version`.
Ref export_capsule(PyObject* array, int options) {
  static PyObject* name = PyUnicode_InternFromString("__dlpack__");
  static PyObject* stream = PyUnicode_InternFromString("stream");
  static PyObject* max_version = PyUnicode_InternFromString("max_version");
  static PyObject* keywords[] = {nullptr, PyTuple_Pack(1, max_version),
                                 PyTuple_Pack(2, stream, max_version)};
  static PyObject* unordered = PyLong_FromLong(-1);
  static PyObject* version = Py_BuildValue("ii", kVersion.major, kVersion.minor);
  PyObject* args[] = {array, options == 2 ? unordered : version, version};
  return Ref(PyObject_VectorcallMethod(name, args, 1, keywords[options]));
}

bool take(const Ref& capsule, Reading* reading) {
  if (!capsule || !peek_capsule(capsule.get(), reading)) return decline();
  reading->owner = Ref(claim_capsule(capsule.get()));
  return reading->owner || decline();
}

// For a built-in framework whose `__dlpack__(stream=-1)` is quick and truthful.
class ProtocolRoute : public Route {
 public:
  bool read(PyObject* array, Reading* reading) override {
    return take(export_capsule(array, 2), reading);
  }
};

// For any other library's host arrays. A type is bound once the Python plan has read one.
class ProducerRoute : public Route {
 public:
  ProducerRoute(PyObject* readers, PyObject* importer)
      : readers_(Ref::borrow(readers)), importer_(Ref::borrow(importer)) {}

  bool read(PyObject* array, Reading* reading) override {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
    if (Ref reader = Ref::borrow(PyDict_GetItem(readers_.get(), type))) {
      Ref view(PyObject_CallOneArg(reader.get(), array));
      Route* origin;
      return (view && read_view(view.get(), reading, &origin)) || decline();
    }
    if (const DLPackExchangeAPI* table = exchange_table(type)) {
      reading->owner = Ref(take_from_table(*table, array, reading));
      return reading->owner || decline();
    }
    Ref capsule = export_capsule(array, 1);
    if (!capsule && (PyErr_ExceptionMatches(PyExc_TypeError) ||
                     PyErr_ExceptionMatches(PyExc_NotImplementedError))) {
      PyErr_Clear();
      capsule = export_capsule(array, 0);
    }
    // A producer that keeps its capsule has only the one, which a decline would lose.
    return capsule && Py_REFCNT(capsule.get()) > 1 ? false : take(capsule, reading);
  }

  PyObject* wrap(const Tensor& tensor, PyObject* owner, PyObject* like) override {
    if (importer_.get() != Py_None && !tensor.has(kReadOnly)) {
      const Ref view(make_view(tensor, owner));
      if (PyObject* array = view ? PyObject_CallOneArg(importer_.get(), view.get()) : nullptr) {
        return array;
      }
      decline();  // the adapter words the refusal
    }
    return Route::wrap(tensor, owner, like);
  }

  void mark_written(PyObject* array) override {
    if (mark_written_in_python == Py_None) return;
    SavedError saved;
    if (!Ref(PyObject_CallOneArg(mark_written_in_python, array))) {
      PyErr_WriteUnraisable(mark_written_in_python);
    }
  }

  bool current_stream(DLDevice, void**) override { return false; }

 private:
  Ref readers_;   // by type, a function that gives a View, where DLPack alone won't do
  Ref importer_;  // the library's `from_dlpack`, or None
};

PyObject* protocol_route(PyObject*, PyObject*) { return route_capsule(new ProtocolRoute); }

PyObject* producer_route(PyObject*, PyObject* args) {
  PyObject *readers, *importer;
  if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &readers, &importer)) return nullptr;
  return route_capsule(new ProducerRoute(readers, importer));
}

PyMethodDef functions[] = {
    {"protocol_route", protocol_route, METH_NOARGS, nullptr},
    {"producer_route", producer_route, METH_VARARGS, nullptr},
    {},
};

}  // namespace

bool add_producer_routes(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
