"""Names for the types that can't be spelled, since they belong to whichever framework is in use."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
"""An array of any framework, or a DLPack capsule."""
Nested: TypeAlias = Any
"""An array, or containers that hold arrays among other values."""
Argument: TypeAlias = Any
"""Whatever a caller passes to a kernel or a bridged function."""
Result: TypeAlias = Any
"""Whatever one of those returns."""
FrameworkLike: TypeAlias = Any
"""A framework's name, its module, or one of its arrays."""
DeviceLike: TypeAlias = Any
"""A device's name, a `Device`, or a framework's device object."""
DTypeLike: TypeAlias = Any
"""A dtype's name, a `DType`, or any framework's dtype."""
Place: TypeAlias = Any
"""A framework's own device object, where that says more than a `Device`; else None."""
StreamLike: TypeAlias = Any
"""A CUDA stream's handle, or an object with `__cuda_stream__`."""
Gradient: TypeAlias = Any
"""An array of the differentiating framework, or None where there is no gradient."""
Context: TypeAlias = Any
"""What a framework hands to a rule of ours: torch's `ctx`, or JAX's lowering context."""
Extent: TypeAlias = Any
"""A size: an int, or a tracer's symbolic integer."""
PackedFunction: TypeAlias = Any
"""A `tvm_ffi.Function`."""
RuntimeModule: TypeAlias = Any
"""A `tvm_ffi.Module`, or TVM's subclass of it."""
