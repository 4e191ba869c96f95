// The functions that make Views, and copy between them.
#include <cstring>

#include "capsule.h"
#include "cast.h"
#include "descriptor.h"
#include "host.h"

namespace dlhub {
namespace {

struct Sizes {
  int count;
  int64_t values[kMaxRank];
};

int parse_sizes(PyObject* object, void* out) {
  auto* sizes = static_cast<Sizes*>(out);
  Ref items(PySequence_Fast(object, "expected a sequence of sizes"));
  if (!items) return 0;
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(items.get());
  if (count > kMaxRank) {
    PyErr_Format(hooks.exchange_error, "may have %d axes, got %zd. Merge some", kMaxRank, count);
    return 0;
  }
  for (sizes->count = 0; sizes->count < count; ++sizes->count) {
    int overflow;
    PyObject* item = PySequence_Fast_GET_ITEM(items.get(), sizes->count);
    sizes->values[sizes->count] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) PyErr_SetString(hooks.exchange_error, "has a size or stride that overflows");
    if (PyErr_Occurred()) return 0;
  }
  return 1;
}

PyObject* describe(PyObject*, PyObject* args) {
  unsigned long long address, byte_offset = 0;
  Sizes shape, strides;
  DLTensor source{};
  unsigned flags;
  PyObject *given_strides, *owner;
  if (!PyArg_ParseTuple(args, "KO&OO&(ii)IO|K", &address, parse_sizes, &shape, &given_strides,
                        parse_dtype, &source.dtype, &source.device.device_type,
                        &source.device.device_id, &flags, &owner, &byte_offset)) {
    return nullptr;
  }
  if (given_strides != Py_None) {
    if (!parse_sizes(given_strides, &strides)) return nullptr;
    if (strides.count != shape.count) {
      return PyErr_Format(hooks.exchange_error, "has %d sizes but %d strides. Fix its producer",
                          shape.count, strides.count);
    }
    source.strides = strides.values;
  }
  source.data = reinterpret_cast<void*>(address);
  source.ndim = shape.count;
  source.shape = shape.values;
  source.byte_offset = byte_offset;
  LocalTensor tensor;
  return describe_or_raise(source, flags, &tensor) ? make_view(tensor, owner) : nullptr;
}

PyObject* from_address(PyObject*, PyObject* args) {
  unsigned long long address;
  unsigned flags;
  PyObject* owner;
  if (!PyArg_ParseTuple(args, "KIO", &address, &flags, &owner)) return nullptr;
  LocalTensor tensor;
  if (!describe_or_raise(*reinterpret_cast<DLTensor*>(address), flags, &tensor)) return nullptr;
  return make_view(tensor, owner);
}

PyObject* from_capsule(PyObject*, PyObject* capsule) {
  LocalTensor tensor;
  PyObject* view = peek_capsule(capsule, &tensor) ? make_view(tensor, capsule) : nullptr;
  if (view) as_descriptor(view)->unclaimed = true;
  return view;
}

PyObject* from_table(PyObject*, PyObject* array) {
  const DLPackExchangeAPI* table = exchange_table(reinterpret_cast<PyObject*>(Py_TYPE(array)));
  if (!table) return PyErr_Format(hooks.exchange_error, "offers no DLPack exchange table");
  LocalTensor tensor;
  Ref owner(take_from_table(*table, array, &tensor));
  return owner ? make_view(tensor, owner.get()) : nullptr;
}

PyObject* has_table(PyObject*, PyObject* type) {
  return PyBool_FromLong(PyType_Check(type) && exchange_table(type));
}

PyObject* allocate(PyObject*, PyObject* args) {
  Sizes shape;
  DLTensor prototype{};
  long long align;
  int padded, zeroed;
  if (!PyArg_ParseTuple(args, "O&O&Lpp", parse_sizes, &shape, parse_dtype, &prototype.dtype, &align,
                        &padded, &zeroed)) {
    return nullptr;
  }
  prototype.ndim = shape.count;
  prototype.shape = shape.values;
  LocalTensor tensor;
  Ref owner(allocate_like(prototype, padded ? +kPadded : 0u, align, &tensor));
  if (!owner) return nullptr;
  if (zeroed) without_gil([&] { std::memset(tensor.data, 0, tensor.nbytes()); });
  return make_view(tensor, owner.get());
}

// Two host views of one shape. Checked here, since a slip would touch stray memory.
bool parse_twins(PyObject* args, Descriptor** a, Descriptor** b, bool of_one_dtype = true) {
  if (!PyArg_ParseTuple(args, "O&O&", parse_view, a, parse_view, b)) return false;
  const Tensor &x = (*a)->tensor, &y = (*b)->tensor;
  if (x.on_host() && y.on_host() && (x.dtype == y.dtype || !of_one_dtype) && same_shape(x, y)) {
    return true;
  }
  PyErr_SetString(PyExc_ValueError, "expected two host arrays of one shape and dtype");
  return false;
}

PyObject* copy(PyObject*, PyObject* args) {
  Descriptor *destination, *source;
  if (!parse_twins(args, &destination, &source)) return nullptr;
  without_gil([&] { copy_elements(destination->tensor, source->tensor); });
  Py_RETURN_NONE;
}

// These two give whether every integer fits, or None for dtypes that they leave to NumPy.
PyObject* cast(PyObject*, PyObject* args) {
  Descriptor *destination, *source;
  if (!parse_twins(args, &destination, &source, false)) return nullptr;
  if (!can_cast(source->tensor.dtype, destination->tensor.dtype)) Py_RETURN_NONE;
  bool all_fit = false;
  without_gil([&] { all_fit = cast_elements(destination->tensor, source->tensor); });
  return PyBool_FromLong(all_fit);
}

PyObject* fits(PyObject*, PyObject* args) {
  Descriptor* source;
  DLDataType dtype;
  if (!PyArg_ParseTuple(args, "O&O&", parse_view, &source, parse_dtype, &dtype)) return nullptr;
  if (!source->tensor.on_host() || !can_cast(source->tensor.dtype, dtype)) Py_RETURN_NONE;
  bool all_fit = false;
  without_gil([&] { all_fit = elements_fit(source->tensor, dtype); });
  return PyBool_FromLong(all_fit);
}

PyObject* same(PyObject*, PyObject* args) {
  Descriptor *a, *b;
  if (!parse_twins(args, &a, &b)) return nullptr;
  bool equal = false;
  without_gil([&] { equal = same_elements(a->tensor, b->tensor); });
  return PyBool_FromLong(equal);
}

PyMethodDef functions[] = {
    {"describe", describe, METH_VARARGS, nullptr},
    {"from_address", from_address, METH_VARARGS, nullptr},
    {"from_capsule", from_capsule, METH_O, nullptr},
    {"from_table", from_table, METH_O, nullptr},
    {"add_immutable_library", add_immutable_library, METH_O, nullptr},
    {"has_table", has_table, METH_O, nullptr},
    {"allocate", allocate, METH_VARARGS, nullptr},
    {"copy", copy, METH_VARARGS, nullptr},
    {"cast", cast, METH_VARARGS, nullptr},
    {"fits", fits, METH_VARARGS, nullptr},
    {"same", same, METH_VARARGS, nullptr},
    {},
};

}  // namespace

bool add_view_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
