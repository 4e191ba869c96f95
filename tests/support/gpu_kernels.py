"""The kernels of the GPU tests and benchmarks, compiled here or taken from the offline bundle."""

import functools
import os
import tempfile
from pathlib import Path

import dlhub
from dlhub._cuda import driver
from dlhub.kernels._kernel import core_of

DTYPES = ("bool", "uint8", "int32", "float16", "bfloat16", "float32", "float64")

AXPY = """
@T.prim_func(s_tir=True)
def axpy(alpha: T.float32, x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in T.thread_binding(n, "blockIdx.x"):
        y[i] = y[i] + alpha * x[i]
"""


def save(path, architecture):
    from . import kernels  # it needs the compiler, which the bundle's machine lacks

    functions = {f"copy_{dtype}": kernels.identity(dtype, 2) for dtype in DTYPES}
    functions |= {"add": kernels.add(), "axpy": kernels.script(AXPY)}
    members = {name: dlhub.kernel(function) for name, function in functions.items()}
    dlhub.save(path, members, target=f"cuda:{architecture}")


@functools.cache
def library():
    architecture = driver.architecture(0)
    if folder := os.environ.get("DLHUB_GPU_KERNELS"):
        saved = {int(path.stem.removeprefix("sm_")): path for path in Path(folder).glob("sm_*.so")}
        runnable = [number for number in saved if number <= int(architecture.removeprefix("sm_"))]
        return dlhub.load(saved[max(runnable, default=min(saved))])
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "kernels.so"), architecture)
        return dlhub.load(path)


def bare_function(kernel):
    """What tvm_ffi alone would call."""
    return core_of(kernel).build_for(dlhub.Device("cuda")).function
