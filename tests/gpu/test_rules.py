"""Each of the GPU's schedule rules against NumPy, at sizes on both sides of its choices."""

import ml_dtypes
import numpy as np
import pytest
from gpu.test_kernels import for_cuda, on_gpu, whole_numbers
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import dlhub
from dlhub._arrays.view import redescribe
from support.guarded import guarded

pytestmark = pytest.mark.gpu

# Short, middling and long rows, then few that are long enough to be cut in parts, then nothing.
SHAPES = [(70, 3), (9, 33), (2, 2100), (2, 17000), (3, 0), (0, 5)]


def launches(kernel, *arrays):
    return for_cuda(kernel, *arrays).count('thread="blockIdx.x"')


def fixed(function, *shapes):
    inputs = [te.placeholder(shape) for shape in shapes]
    return dlhub.kernel(te.create_prim_func([*inputs, function(*inputs)]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, ml_dtypes.bfloat16, np.float64])
def test_a_row_sum_counts_on_no_lockstep(dtype):
    kernel = dlhub.kernel(lambda x: topi.sum(x, 1), "x: T[n, m]")
    for shape in SHAPES:
        x = whole_numbers(dtype, *shape)
        assert_array_equal(on_gpu(kernel, x), x.astype(np.int64).sum(1).astype(dtype), strict=True)


@pytest.mark.parametrize("axis", [0, None])
def test_columns_and_whole_arrays_are_reduced_in_parts(axis):
    kernel = dlhub.kernel(lambda x: topi.max(x, axis) - topi.sum(x * x, axis), "x: T[n, m]")
    for shape in [(3, 5), (200, 7), (130, 130)]:
        x = whole_numbers(np.float32, *shape)
        assert_array_equal(on_gpu(kernel, x), x.max(axis) - (x * x).sum(axis))


def test_a_maximum_of_integers_starts_from_the_lowest():
    x = whole_numbers(np.int32, 5, 40) - 9
    assert_array_equal(on_gpu(dlhub.kernel(lambda x: topi.max(x, 1)), x), x.max(1))


def test_a_softmax_runs_a_row_at_a_time():
    kernel = dlhub.kernel(lambda x: topi.nn.softmax(x), "x: T[n, m]")
    for shape in SHAPES[:4]:
        powers = np.exp(x := whole_numbers(np.float32, *shape))
        assert_allclose(on_gpu(kernel, x), powers / powers.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "shape", "count"),
    [
        (lambda x: topi.nn.softmax(x), (64, 512), 1),
        (lambda x: x / topi.sqrt(topi.sum(x * x, 1, keepdims=True)), (64, 512), 1),
        (lambda x: topi.sum(x) / 3000.0, (3000,), 1),
        (lambda x: topi.sum((x - 1.0) * (x - 1.0)), (1000, 1000), 2),
    ],
)
def test_few_launches(function, shape, count):
    assert launches(fixed(function, shape), np.zeros(shape, np.float32)) == count


def test_a_product_with_any_combiner_takes_tiles():
    @dlhub.kernel(signature="a: T[s, n, k], b: T[k, m]")
    def shortest(a, b):
        k = te.reduce_axis((0, b.shape[0]))
        return te.compute(
            (*a.shape[:2], b.shape[1]), lambda s, i, j: te.min(a[s, i, k] + b[k, j], k)
        )

    for s, n, k, m in [(2, 35, 19, 70), (1, 2, 40, 9), (1, 9, 0, 9)]:
        a, b = whole_numbers(np.float32, s, n, k) + 9, whole_numbers(np.float32, k, m)
        assert_array_equal(on_gpu(shortest, a, b), (a[..., None] + b).min(2, initial=np.inf))
    assert "shared" in for_cuda(shortest, a, b)


def test_a_padded_convolution_and_then_a_stencil():
    def layers(x, w):
        y = topi.nn.conv2d(x, w, 1, 1, 1)
        return te.compute((2, 10, 6, 6), lambda n, c, i, j: y[n, c, i, j + 1] - y[n, c, i, j])

    x, w = whole_numbers(np.float32, 2, 3, 6, 7), whole_numbers(np.float32, 10, 3, 3, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.diff(np.einsum("ncijpq,ocpq->noij", windows, w))
    assert_array_equal(on_gpu(fixed(layers, x.shape, w.shape), x, w), expected)


def test_a_guard_inside_a_select_still_guards():
    @dlhub.kernel
    def shifted(x):
        n = x.shape[0]
        padded = te.compute((n + 1,), lambda i: te.if_then_else(i < n, x[i], 0.0))
        return te.compute((n + 1,), lambda i: tirx.Select(i < n, padded[i], 7.0))

    x = np.float32([1, 2, 3])
    assert on_gpu(shifted, x).tolist() == [1, 2, 3, 7]
    assert shifted(guarded(x, at_end=True)).tolist() == [1, 2, 3, 7]


def test_strided_arrays_keep_their_axes_apart():
    kernel = dlhub.kernel(lambda x: x * 2.0 - topi.sum(x), "x: T[n, m]", strided=True)
    x = whole_numbers(np.float32, 6, 10)
    whole = dlhub.view(dlhub.convert(x, "tvm", device="cuda"))
    part = redescribe(whole, shape=(6, 5), strides=(10, 2))
    assert_array_equal(
        dlhub.convert(kernel(part, to="tvm", copy=False), "numpy"), x[:, ::2] * 2 - x[:, ::2].sum()
    )
