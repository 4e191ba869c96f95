#include "descriptor.h"

#include <cstddef>

#include "capsule.h"
#include "loan.h"

namespace dlhub {

PyTypeObject* descriptor_type = nullptr;

namespace {

Descriptor* self_of(PyObject* self) { return reinterpret_cast<Descriptor*>(self); }
const Tensor& tensor_of(PyObject* self) { return self_of(self)->tensor; }

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(self_of(self)->owner);
  Py_VISIT(self_of(self)->write_alias);
  Py_VISIT(self_of(self)->pool_array);
  return 0;
}

void dealloc(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self_of(self)->owner);
  Py_XDECREF(self_of(self)->framework);
  Py_XDECREF(self_of(self)->stream);
  Py_XDECREF(self_of(self)->write_alias);
  Py_XDECREF(self_of(self)->pool_array);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* claim_method(PyObject* self, PyObject*) {
  return self_of(self)->claim() ? Py_NewRef(Py_None) : nullptr;
}

PyObject* misfit_method(PyObject* self, PyObject* record) {
  Needs needs;
  return parse_needs(record, &needs) ? PyLong_FromLong(misfit(tensor_of(self), needs)) : nullptr;
}

PyObject* required_alignment_method(PyObject* self, PyObject* record) {
  Needs needs;
  if (!parse_needs(record, &needs)) return nullptr;
  return PyLong_FromLongLong(required_alignment(tensor_of(self), needs));
}

PyObject* capsule_method(PyObject* self, PyObject* args) {
  int is_versioned, is_copy = 0;
  if (!PyArg_ParseTuple(args, "p|p", &is_versioned, &is_copy) || !self_of(self)->claim()) {
    return nullptr;
  }
  Loan* loan = Loan::make(tensor_of(self), self_of(self)->owner);
  return loan ? loan->capsule(is_versioned, is_copy) : nullptr;
}

PyMethodDef methods[] = {
    {"_claim", claim_method, METH_NOARGS, nullptr},
    {"_misfit", misfit_method, METH_O, nullptr},
    {"_required_alignment", required_alignment_method, METH_O, nullptr},
    {"_capsule", capsule_method, METH_VARARGS, nullptr},
    {},
};

#define PROPERTY(name, value, doc)          \
  {name,                                    \
   [](PyObject* self, void*) -> PyObject* { \
     const Tensor& t = tensor_of(self);     \
     return value;                          \
   },                                       \
   nullptr, doc, nullptr}

PyGetSetDef properties[] = {
    PROPERTY("shape", tuple_of(t.shape, t.ndim), "The size of each axis."),
    PROPERTY("strides", tuple_of(t.strides, t.ndim), "The step of each axis, in elements."),
    PROPERTY(
        "dtype",
        PyObject_CallFunction(hooks.decode_dtype, "iii", t.dtype.code, t.dtype.bits, t.dtype.lanes),
        "The element type."),
    PROPERTY("device",
             PyObject_CallFunction(hooks.decode_device, "ii",
                                   static_cast<int>(t.device.device_type), t.device.device_id),
             "Where the memory lives."),
    PROPERTY("data_ptr", PyLong_FromVoidPtr(t.data), "The address of the first element."),
    PROPERTY("nbytes", PyLong_FromLongLong(t.nbytes()), "The bytes that its elements fill."),
    PROPERTY("readonly", PyBool_FromLong(t.has(kReadOnly)), "Whether writing is forbidden."),
    PROPERTY("contiguous", PyBool_FromLong(t.has(kContiguous)), "Whether it is packed row-major."),
    PROPERTY("_on_host", PyBool_FromLong(t.on_host()), nullptr),
    PROPERTY("_flags", PyLong_FromLong(t.flags), nullptr),
    PROPERTY("_item_bits", PyLong_FromLongLong(t.item_bits()), nullptr),
    PROPERTY("_byte_offset", PyLong_FromUnsignedLongLong(t.byte_offset), nullptr),
    PROPERTY("_span", Py_BuildValue("KK", uint64_t{t.low}, uint64_t{t.high}), nullptr),
    PROPERTY("_may_overlap_itself", PyBool_FromLong(may_overlap_itself(t)), nullptr),
    {},
};

PyMemberDef members[] = {
    {"_owner", T_OBJECT, offsetof(Descriptor, owner), READONLY, nullptr},
    {"_framework", T_OBJECT, offsetof(Descriptor, framework), 0, nullptr},
    {"_stream", T_OBJECT, offsetof(Descriptor, stream), 0, nullptr},
    {"_write_alias", T_OBJECT, offsetof(Descriptor, write_alias), 0, nullptr},
    {"_pool_array", T_OBJECT, offsetof(Descriptor, pool_array), 0, nullptr},
    {"_unclaimed", T_BOOL, offsetof(Descriptor, unclaimed), READONLY, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(dealloc)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {},
};

PyType_Spec spec = {"dlhub._native.Descriptor", sizeof(Descriptor), 2 * sizeof(int64_t),
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

}  // namespace

bool Descriptor::claim() {
  if (!unclaimed) return true;
  PyObject* claimed = claim_capsule(owner);
  if (!claimed) return false;
  unclaimed = false;
  Py_SETREF(owner, claimed);
  return true;
}

PyObject* make_view(const Tensor& tensor, PyObject* owner) {
  Descriptor* view = PyObject_GC_NewVar(Descriptor, hooks.view_class, tensor.ndim);
  if (!view) return nullptr;
  view->tensor.assign(tensor, reinterpret_cast<int64_t*>(view + 1));
  view->owner = Py_NewRef(owner);
  view->framework = Py_NewRef(Py_None);
  view->stream = Py_NewRef(Py_None);
  view->write_alias = Py_NewRef(Py_None);
  view->pool_array = nullptr;
  view->unclaimed = false;
  if (PyType_IS_GC(Py_TYPE(owner))) PyObject_GC_Track(view);  // it may hold its own view
  return reinterpret_cast<PyObject*>(view);
}

int parse_view(PyObject* object, void* descriptor) {
  if ((*static_cast<Descriptor**>(descriptor) = as_descriptor(object))) return 1;
  PyErr_Format(PyExc_TypeError, "expected a dlhub.View, got %.100s", Py_TYPE(object)->tp_name);
  return 0;
}

int parse_needs(PyObject* object, void* out) {
  int layout, writable, padded, loose_bools;
  long long align;
  if (!PyArg_Parse(object, "(iLppp)", &layout, &align, &writable, &padded, &loose_bools)) return 0;
  *static_cast<Needs*>(out) = {static_cast<Layout>(layout), align, writable != 0, padded != 0,
                               loose_bools != 0};
  return 1;
}

int parse_dtype(PyObject* object, void* out) {
  auto* dtype = static_cast<DLDataType*>(out);
  return PyArg_Parse(object, "(bbH)", &dtype->code, &dtype->bits, &dtype->lanes);
}

bool add_descriptor_type(PyObject* module) {
  descriptor_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return descriptor_type && PyModule_AddType(module, descriptor_type) == 0;
}

}  // namespace dlhub
