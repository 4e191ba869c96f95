"""Launches at the edges of what CUDA allows. It needs TVM, but no other framework."""

import numpy as np
import pytest
from gpu.test_kernels import on_gpu
from numpy.testing import assert_array_equal
from tvm import te, tirx

import dlhub
from support import kernels

pytestmark = pytest.mark.gpu

REVERSE = """
@T.prim_func(s_tir=True)
def reverse(x_handle: T.handle, y_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y = T.match_buffer(y_handle, (n,), "float32")
    for block in T.thread_binding(1, "blockIdx.x"):
        for thread in T.thread_binding(1, "threadIdx.x"):
            held = T.alloc_buffer((n,), "float32", scope="shared.dyn")
            for i in range(n):
                held[i] = x[i]
            for i in range(n):
                y[i] = held[n - 1 - i]
"""

GRID = """
@T.prim_func(s_tir=True)
def grid(x_handle: T.handle, y_handle: T.handle):
    n, m = T.int32(), T.int32()
    x = T.match_buffer(x_handle, (n, m), "int32")
    y = T.match_buffer(y_handle, (n, m), "int32")
    for i in T.thread_binding(n, "blockIdx.z"):
        for j in T.thread_binding(m, "blockIdx.y"):
            y[i, j] = x[i, j] + i - j
"""


def test_dynamic_shared_memory_grows_to_the_cards_limit():
    reverse = dlhub.kernel(kernels.script(REVERSE))
    for kibibytes in (4, 64, 8):
        x = np.arange(kibibytes * 256, dtype=np.float32)
        assert_array_equal(on_gpu(reverse, x), x[::-1])
    with pytest.raises(
        dlhub.ArgumentError, match=r"needs 1048576 bytes of shared memory, and cuda"
    ):
        on_gpu(reverse, np.zeros(1 << 18, np.float32))


@pytest.mark.parametrize("shape", [(3, 4), (2, 65536), (65537, 1)])
def test_a_grid_may_be_longer_than_cuda_allows_along_y_and_z(shape):
    x, (i, j) = np.full(shape, 5, np.int32), np.indices(shape)
    assert_array_equal(on_gpu(dlhub.kernel(kernels.script(GRID)), x), x + i - j)


@pytest.mark.parametrize(
    "names", [("min", "max", "x"), ("blockIdx", "int", "expf"), ("NULL", "half", "größe")]
)
def test_a_users_names_stay_out_of_cudas(names):
    low, high = (te.var(name, "float32") for name in names[:2])
    x = te.placeholder((kernels.size("float"),), name=names[2])
    y = te.compute(x.shape, lambda i: tirx.min(tirx.max(tirx.exp(x[i]), low), high), "fmaxf")
    clip = dlhub.kernel(kernels.named("2clip", [x, low, high, y]))
    (values,) = dlhub.convert([np.float32([-9, 0, 9])], "tvm", device="cuda")
    assert clip(values, 0.5, 2.0, to="numpy").tolist() == [0.5, 1, 2]
