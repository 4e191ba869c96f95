#include "launch.h"

#include "cuda.h"

namespace dlhub {

PyObject* kernel_launcher(PyObject*, PyObject*) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(dlhub_launch_kernel));
}

}  // namespace dlhub
