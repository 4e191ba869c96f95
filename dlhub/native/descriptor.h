// The native half of dlhub.View: a Tensor and whatever keeps its memory alive.
#pragma once

#include "python.h"
#include "tensor.h"

namespace dlhub {

struct Descriptor {
  PyVarObject head;
  Tensor tensor;
  PyObject* owner;
  PyObject* framework;    // that it came from, or None
  PyObject* stream;       // on CUDA, where its values are ready; else None
  PyObject* write_alias;  // the array through which that framework is told of a write, or None
  PyObject* pool_array;   // the array that dlhub took from that framework's pool for it, or null
  bool unclaimed;         // `owner` is a capsule that has only been looked at

  // Consumes the capsule, if there is one. False with an error.
  bool claim();
};

extern PyTypeObject* descriptor_type;

inline Descriptor* as_descriptor(PyObject* object) {
  return Py_TYPE(object) == hooks.view_class ? reinterpret_cast<Descriptor*>(object) : nullptr;
}

// A View. `owner` is borrowed.
PyObject* make_view(const Tensor& tensor, PyObject* owner);

// Converters for PyArg_ParseTuple's "O&".
int parse_view(PyObject* object, void* descriptor);
int parse_needs(PyObject* object, void* needs);
int parse_dtype(PyObject* object, void* dtype);

bool add_descriptor_type(PyObject* module);
bool add_view_functions(PyObject* module);
bool add_exchange_table(PyObject* module);

}  // namespace dlhub
