"""Scatters against NumPy, with atomics and in the deterministic order."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from gpu.test_kernels import for_cuda, on_gpu, whole_numbers
from gpu.test_scans import assert_gradients_are_torchs
from numpy.testing import assert_array_equal

import dlhub
from dlhub import xp
from support import kernels
from support.sampling import sampled

pytestmark = pytest.mark.gpu

# Updates and elements: a few of each, many updates of a few, too many for shared memory, and none.
SIZES = [(50, 7), (2500, 5), (300, 5000), (0, 4)]

UPDATE = """
@T.prim_func
def update(y_handle: T.handle, ids_handle: T.handle, x_handle: T.handle):
    n, m = T.int64(), T.int64()
    y = T.match_buffer(y_handle, (m,), "{0}")
    ids, x = T.match_buffer(ids_handle, (n,), "int64"), T.match_buffer(x_handle, (n,), "{0}")
    for i in range(n):
        y[ids[i]] = {1}
"""


def places(count, length):
    return np.random.default_rng(count).integers(0, length, count)


@contextlib.contextmanager
def deterministic():
    dlhub.convert(torch.ones(1), "numpy")  # which loads torch's adapter
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("dtype", "update", "ufunc"),
    sampled(
        [
            ("int64", "y[ids[i]] - x[i]", np.subtract),
            ("float64", "T.max(y[ids[i]], x[i])", np.maximum),
            ("float32", "y[ids[i]] + x[i]", np.add),
            ("int32", "T.min(x[i], y[ids[i]])", np.minimum),
        ],
        2,
    ),
)
def test_updates_are_combined_atomically(dtype, update, ufunc):
    kernel = dlhub.kernel(kernels.script(UPDATE.format(dtype, update)))
    for count, length in SIZES:
        expected, x = whole_numbers(dtype, length), whole_numbers(dtype, count)
        if "float" in dtype:
            x[:1], expected[-1] = np.nan, -np.nan
        y, ids, terms = dlhub.convert([expected, places(count, length), x], "tvm", device="cuda")
        kernel(y, ids, terms)
        with np.errstate(invalid="ignore"):
            ufunc.at(expected, places(count, length), x)
        assert_array_equal(dlhub.convert(y, "numpy"), expected)
    assert "atomic" in kernel.script(y, ids, terms)


def test_of_several_stores_to_one_element_the_last_stays():
    def assigned(y, ids, x):
        y = y.copy()
        y[ids] = x
        return y

    kernel = dlhub.jit(assigned)
    for count, length in SIZES:
        arrays = whole_numbers("f", length, 3), places(count, length), whole_numbers("f", count, 3)
        assert_array_equal(on_gpu(kernel, *arrays), assigned(*arrays))
    assert "atomic" in for_cuda(kernel, *arrays)


@pytest.fixture(scope="module")
def segment_sum():
    return dlhub.jit(lambda x, ids: xp.segment_sum(x, ids, 5))


@pytest.mark.parametrize("is_saved", sampled([False, True]))
def test_a_sum_is_taken_in_order_while_torch_is_deterministic(segment_sum, is_saved):
    x, ids = np.random.default_rng(0).standard_normal((2000, 2), np.float32), places(2000, 5)
    np.add.at(expected := np.zeros((5, 2), np.float32), ids, x)
    if is_saved:
        segment_sum = segment_sum.specialize(*dlhub.convert([x, ids], "tvm", device="cuda"))
        on_gpu(segment_sum, x, ids)
        segment_sum = pickle.loads(pickle.dumps(segment_sum))
    with deterministic():
        assert_array_equal(on_gpu(segment_sum, x, ids), expected)
    found = on_gpu(segment_sum, x, ids)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert (found != expected).any()  # the blocks' own totals were added up


@pytest.mark.parametrize("count", [10, 2000])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_a_bad_segment_is_reported(segment_sum, mode, count):
    ids = places(count, 5)
    ids[3] = 5
    with mode(), pytest.raises(dlhub.ArgumentError, match=r"below 5.*got 5"):
        on_gpu(segment_sum, np.ones((count, 2), np.float32), ids)


def test_the_gradient_of_a_gather_adds_atomically():
    kernel = dlhub.jit(lambda table, ids: table[ids] * 2)
    for count, length in SIZES[:3]:
        arrays = whole_numbers(np.float32, length, 6), places(count, length) - 1
        assert_gradients_are_torchs(kernel, lambda table, ids: table[ids] * 2, *arrays)
    assert "atomic" in kernel.script(*dlhub.convert(arrays, "tvm", device="cuda"), gradient=True)
