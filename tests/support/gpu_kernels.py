"""The kernels of the GPU tests and benchmarks, compiled here or taken from the offline bundle."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np

import dlhub
from dlhub._cuda import driver
from dlhub._kernels.kernel import core_of

DTYPES = ("bool", "uint8", "int32", "float16", "bfloat16", "float32", "float64")

TWO_LAYERS = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32) / 4

AXPY = """
@T.prim_func(s_tir=True)
def axpy(alpha: T.float32, x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for i in T.thread_binding(n, "blockIdx.x"):
        y[i] = y[i] + alpha * x[i]
"""


def _plain():
    from . import kernels

    functions = {f"copy_{dtype}": kernels.identity(dtype, 2) for dtype in DTYPES}
    functions |= {"add": kernels.add(), "axpy": kernels.script(AXPY)}
    functions["matmul_float16"] = kernels.matmul("float16", "float32")
    functions["matmul_int8"] = kernels.matmul("int8", "int32")
    return {name: dlhub.kernel(function) for name, function in functions.items()}


def _derived():
    from tvm import te, topi

    from . import kernels, models

    @dlhub.kernel(signature="table: T[n, d], ids: int32[m]")
    def gather(table, ids):
        return te.compute((ids.shape[0], table.shape[1]), lambda i, j: table[ids[i], j])

    @dlhub.kernel(signature="x: T[*s, d], w: T[d]")
    def weighted_softmax(x, w):
        return topi.nn.softmax(x) * w

    @dlhub.kernel(signature="x: T[n, m]")
    def centred(x):
        means = topi.sum(x, 0) / x.shape[0].astype(x.dtype)
        return topi.transpose(x - means) / topi.sum(topi.abs(x))

    grid, row = np.ones((2, 3), np.float32), np.ones(3, np.float32)
    return {
        "gather": gather.specialize(grid, np.zeros(2, np.int32)),
        "weighted_softmax": weighted_softmax.specialize(grid, row),
        "centred": centred.specialize(grid),
        "two_layers": models.dense(*TWO_LAYERS),
        "cumsum": dlhub.model(kernels.cumsum_model((3, 1300))),
    }


# Each needs the compiler, which the bundle's machine lacks.
GROUPS = {"plain": _plain, "derived": _derived}


def save(path, group, architecture):
    options = {"gradients": True} if group == "derived" else {}
    dlhub.save(path, GROUPS[group](), target=f"cuda:{architecture}", **options)


def bundled(group):
    """The bundle's library for this GPU, or None outside the bundle."""
    if not (folder := os.environ.get("DLHUB_GPU_KERNELS")):
        return None
    paths = Path(folder).glob(f"{group}-sm_*.so")
    if not (saved := {int(path.stem.rpartition("_")[2]): path for path in paths}):
        raise FileNotFoundError(f"{folder} has no library for {group}")
    newest = int(driver.architecture(0).removeprefix("sm_"))
    return dlhub.load(saved[max((each for each in saved if each <= newest), default=min(saved))])


@functools.cache
def library(group="plain"):
    if (found := bundled(group)) is not None:
        return found
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "kernels.so"), group, driver.architecture(0))
        return dlhub.load(path)


def bare_function(kernel):
    """What tvm_ffi alone would call."""
    return core_of(kernel).build_for(dlhub.Device("cuda")).function
