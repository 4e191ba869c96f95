// A model's compiled function, joined to its weights and to the memory that its calls reuse.
#pragma once

#include "python.h"

namespace dlhub {

bool add_model_functions(PyObject* module);

}  // namespace dlhub
