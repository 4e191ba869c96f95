"""tvm_ffi, imported on first use since that imports torch, and connected to the native core."""

import functools
from types import ModuleType

from dlhub._base.errors import ArgumentError, Error, OutOfMemoryError
from dlhub._base.extension import _native
from dlhub._base.interrupts import carry_interrupts

REFUSAL = "dlhub.ArgumentError"  # the kind of error with which generated code refuses a call
OUT_OF_MEMORY = "dlhub.OutOfMemoryError"


@functools.cache
def ffi() -> ModuleType:
    """The `tvm_ffi` module, ready for use."""
    import tvm_ffi

    _native.connect_ffi(
        tvm_ffi.LIB._handle,
        tvm_ffi.Function.__from_extern_c__,
        tvm_ffi.core.CObject,
        tvm_ffi.core.CContainerBase,
    )
    tvm_ffi.register_error(REFUSAL, ArgumentError)
    tvm_ffi.register_error("dlhub.Error", Error)
    tvm_ffi.register_error(OUT_OF_MEMORY, OutOfMemoryError)
    carry_interrupts(tvm_ffi.core)
    module: ModuleType = tvm_ffi
    return module
