// Casting host arrays among the common dtypes, with NumPy's rounding. It repacks in the same pass.
#pragma once

#include "tensor.h"

namespace dlhub {

// False for a cast to a lower kind, and for the rarer dtypes, which are left to NumPy.
bool can_cast(DLDataType from, DLDataType to);

// These need no GIL. They return whether every integer fits; if not, `destination` holds garbage.
// The arrays have one shape, in any two layouts, and don't overlap.
bool cast_elements(const Tensor& destination, const Tensor& source);
bool elements_fit(const Tensor& source, DLDataType dtype);

}  // namespace dlhub
