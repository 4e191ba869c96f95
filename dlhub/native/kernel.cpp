// The native base of dlhub.Kernel: a call tries each launcher, then hands over to `_call_planned`.
#include "kernel.h"

#include <cstddef>

#include "descriptor.h"
#include "route.h"

namespace dlhub {
namespace {

Kernel* self_of(PyObject* self) { return reinterpret_cast<Kernel*>(self); }

PyObject* hand_over(PyObject* self, PyObject* name, PyObject* const* args, size_t flagged_count,
                    PyObject* keywords) {
  Ref bound(PyObject_GetAttr(self, name));
  return bound ? PyObject_Vectorcall(bound.get(), args, flagged_count, keywords) : nullptr;
}

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  const size_t count = PyVectorcall_NARGS(flagged_count);
  PyObject* result = self_of(self)->routes ? try_routes(self_of(self), args, count, keywords)
                                           : try_launchers(self_of(self), args, count, keywords);
  if (result || PyErr_Occurred()) return result;
  static PyObject* name = PyUnicode_InternFromString("_call_planned");
  return hand_over(self, name, args, flagged_count, keywords);
}

// For `_call_watched`. NotImplemented leaves the call to the plan.
PyObject* try_unwatched(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
  PyObject* result = try_launchers(self_of(self), args, count, keywords, false, true);
  return result || PyErr_Occurred() ? result : Py_NewRef(Py_NotImplemented);
}

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) self_of(self)->vectorcall = call;
  return self;
}

// A variant's rule may refer to the generic kernel, so the routes can be part of a cycle.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(self_of(self)->routes);
  Py_VISIT(self_of(self)->captures);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void dealloc(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self_of(self)->launchers);
  Py_XDECREF(self_of(self)->routes);
  Py_XDECREF(self_of(self)->captures);
  type->tp_free(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"_restore_native_call", restore_native_call, METH_CLASS | METH_NOARGS, nullptr},
    {"_call_natively", method(call), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"_try_unwatched", method(try_unwatched), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {},
};

PyMemberDef members[] = {
    {"_launchers", T_OBJECT, offsetof(Kernel, launchers), 0, nullptr},
    {"_routes", T_OBJECT, offsetof(Kernel, routes), 0, nullptr},
    {"_captures", T_OBJECT, offsetof(Kernel, captures), 0, nullptr},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Kernel, vectorcall), READONLY, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(dealloc)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {},
};

PyType_Spec spec = {
    "dlhub._native.NativeKernel", sizeof(Kernel), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    slots};

}  // namespace

bool needs_watching(const Launcher& launcher, PyObject* const* args, size_t count) {
  if (launcher.parameters.back().access != Parameter::kUnknown) return false;
  for (size_t i = 0; i < count; ++i) {
    const Descriptor* view = as_descriptor(args[i]);
    PyObject* array = view ? view->write_alias : args[i];
    Route* route = route_for_type(Py_TYPE(array));
    if (route && route->traces && route->may_be_saved(array)) return true;
  }
  return false;
}

PyObject* call_watched(Kernel* kernel, PyObject* const* args, size_t count, PyObject* keywords) {
  static PyObject* name = PyUnicode_InternFromString("_call_watched");
  return hand_over(&kernel->head, name, args, count, keywords);
}

bool add_kernel_type(PyObject* module) {
  Ref type(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, reinterpret_cast<PyTypeObject*>(type.get())) == 0;
}

}  // namespace dlhub
