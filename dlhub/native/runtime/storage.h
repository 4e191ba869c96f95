// Keeps a Relax VM's memory from one call to the next, and no longer than the VM.
#pragma once

#include "python.h"

namespace dlhub {

bool add_storage_functions(PyObject* module);

}  // namespace dlhub
