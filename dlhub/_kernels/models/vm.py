"""A Relax executable as one function that any thread may call. This needs only TVM's runtime."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from dlhub._base.aliases import PackedFunction, RuntimeModule
from dlhub._base.devices import CPU, Device, encode_device
from dlhub._base.errors import Error, OutOfMemoryError
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._base.locks import lock_that_delays_fork
from dlhub._cuda.launch import running_model, starting_model
from dlhub._kernels.models.bounds import check_bound

_PLAIN_ALLOCATOR = 1
_ALLOCATORS = ("vm.builtin.alloc_storage", "vm.builtin.alloc_shape_heap")
# TVM's allocators raise its general error, so only the words tell: C++'s, and then CUDA's.
_NO_MEMORY = ("bad_alloc", "out of memory", "out_of_memory", "memoryallocation")

_starting = lock_that_delays_fork()  # a VM that starts takes a lock of TVM's


def vm_function(
    name: str,
    executable: RuntimeModule,
    entry: str,
    device: Device,
    bounds: Sequence[dict[str, Any]],
) -> PackedFunction:
    """The executable's `entry` on `device`, as a packed function that keeps its own VMs.

    `bounds` are the ranges of sizes that it was exported for. The VM doesn't check them.
    """

    def new_machine() -> PackedFunction:
        try:
            machine = executable["vm_load_executable"]()
            machine.import_module(_own_built_ins())
            devices = dict.fromkeys((device, CPU))  # shapes are computed on the host
            machine["vm_initialization"](
                *(number for d in devices for number in (*encode_device(d), _PLAIN_ALLOCATOR))
            )
        except (RuntimeError, MemoryError) as error:
            raise (OutOfMemoryError if _is_out_of_memory(error) else Error)(
                f"{name} can't start on {device}: {error}. Import what registers the functions "
                "that it calls, or free some memory"
            ) from error
        return _native.keeping_storage(machine[entry])

    # A VM runs one call at a time. Those on the CPU share the weights, so each thread may have one;
    # each on a GPU would copy them, and its calls only queue work, so there they take turns.
    with _starting if device == CPU else starting_model(name, device):
        idle = [new_machine()]

    def call(*args: Any) -> Any:
        for bound in bounds:
            check_bound(name, bound, args[bound["position"]].shape[bound["axis"]])
        try:
            return run(*args)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, Error) or not _is_out_of_memory(error):
                raise
            raise _out_of_memory(name, device, error) from error

    def run(*args: Any) -> Any:
        if device != CPU:
            with running_model(name, device):
                return idle[0](*args)
        try:
            machine = idle.pop()
        except IndexError:
            with _starting:
                machine = new_machine()
        try:
            return machine(*args)
        finally:
            idle.append(machine)

    return ffi().convert(call)


@functools.cache
def _own_built_ins() -> RuntimeModule:
    """A VM looks for a function in its imports first. See native/runtime/storage.cpp."""
    addresses = _native.storage_allocators(*map(ffi().get_global_func, _ALLOCATORS))
    for name, address in zip(_ALLOCATORS, addresses, strict=True):
        symbol = f"__tvm_ffi_dlhub.{name}".encode()
        ffi().LIB.TVMFFIEnvModRegisterSystemLibSymbol(symbol, ctypes.c_void_p(address))
    return ffi().system_lib("dlhub.")


def _is_out_of_memory(error: Exception) -> bool:
    report = str(error).lower()
    return isinstance(error, MemoryError) or any(words in report for words in _NO_MEMORY)


def _out_of_memory(name: str, device: Device, cause: Exception) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{name}: its intermediate arrays and results do not fit in memory on {device} "
        f"({str(cause).strip()}). Pass smaller arrays, or free some memory"
    )
