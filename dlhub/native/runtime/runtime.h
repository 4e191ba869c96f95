// What generated code calls for threads and scratch memory, in place of TVM's runtime.
#pragma once

#include "python.h"

namespace dlhub {

bool add_runtime_functions(PyObject* module);

}  // namespace dlhub
