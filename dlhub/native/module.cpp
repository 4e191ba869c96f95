// The extension module, dlhub._native. Its types are in _native.pyi.
#include "converter.h"
#include "cuda.h"
#include "descriptor.h"
#include "device/device.h"
#include "ffi.h"
#include "launcher.h"
#include "route.h"
#include "runtime/models.h"
#include "runtime/runtime.h"
#include "runtime/storage.h"

namespace dlhub {
namespace {

PyObject* connect(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "O!OOO", &PyType_Type, &hooks.view_class, &hooks.exchange_error,
                        &hooks.decode_dtype, &hooks.decode_device)) {
    return nullptr;
  }
  Py_INCREF(args);  // keeps all four for good
  Py_RETURN_NONE;
}

PyObject* close(PyObject*, PyObject*) {
  close_loans();
  Py_RETURN_NONE;
}

PyObject* set_profiling(PyObject*, PyObject* is_on) {
  hooks.is_profiling = is_on == Py_True;
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"connect", connect, METH_VARARGS, nullptr},
    {"set_profiling", set_profiling, METH_O, nullptr},
    {"close", close, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dlhub._native", nullptr, -1, functions};

}  // namespace
}  // namespace dlhub

PyMODINIT_FUNC PyInit__native() {
  using namespace dlhub;
  Ref module(PyModule_Create(&definition));
  for (auto add : {add_descriptor_type,  add_view_functions,    add_exchange_table,
                   add_route_functions,  add_producer_routes,   add_convert_functions,
                   add_bridge_functions, add_ffi_functions,     add_launcher_functions,
                   add_kernel_type,      add_cuda_functions,    add_numpy_route,
                   add_torch_route,      add_jax_route,         add_tvm_route,
                   add_xla_dispatch,     add_runtime_functions, add_storage_functions,
                   add_model_functions,  add_device_functions}) {
    if (!module || !add(module.get())) return nullptr;
  }
  return module.release();
}
