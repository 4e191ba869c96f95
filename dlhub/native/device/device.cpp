#include "device/device.h"

#include "device/table.h"
#include "ffi.h"

namespace dlhub {
namespace {

const DeviceFunction table[] = DLHUB_DEVICE_TABLE(fault_word);

PyObject* device_table(PyObject*, PyObject*) {
  return PyLong_FromVoidPtr(const_cast<DeviceFunction*>(table));
}

PyObject* raise_device_fault(PyObject*, PyObject* index) {
  const int device = PyLong_AsLong(index);
  if (!PyErr_Occurred() && take_device_fault(device)) raise_ffi_error();
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyMethodDef functions[] = {
    {"device_table", device_table, METH_NOARGS, nullptr},
    {"raise_device_fault", raise_device_fault, METH_O, nullptr},
    {},
};

}  // namespace

Arena::Arena() { open_arena(); }
Arena::Arena(void* block, int64_t size) : Arena() { place_arena(block, size); }
Arena::~Arena() { close_arena(); }
int64_t Arena::size() const { return arena.size; }

bool has_device_fault(int device) { return has_fault(device); }
bool take_device_fault(int device) { return raise_fault(device) != 0; }

bool add_device_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace dlhub
