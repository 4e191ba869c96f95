"""`jit` gives NumPy's values, shapes and dtypes."""

import functools
import os

import ml_dtypes
import numpy as np
import pytest

import dlhub
from dlhub import xp
from jit.against_numpy import assert_like_numpy, in_numpy, in_one_kernel, picked
from jit.cases import ARRAYS, FAMILIES
from jit.functions import FUNCTIONS, SAMPLE

# `make test-values` runs them all.
IS_WHOLE = "DLHUB_TEST_FUNCTIONS" in os.environ
SLOW = () if IS_WHOLE else ("samples", "statistics", "blocks")


@functools.cache
def results_of(family):
    return in_one_kernel(FAMILIES[family], ARRAYS)


@pytest.mark.parametrize(
    ("family", "position"),
    [(name, i) for name, own in FAMILIES.items() if name not in SLOW for i in range(len(own))],
)
def test_an_expression_is_numpys(family, position):
    assert_like_numpy(results_of(family)[position], in_numpy(FAMILIES[family][position], ARRAYS))


@pytest.mark.parametrize("function", FUNCTIONS if IS_WHOLE else SAMPLE)
def test_a_whole_function_is_numpys(function):
    assert_like_numpy(dlhub.jit(function)(*picked(function, ARRAYS)), in_numpy(function, ARRAYS))


def test_one_variant_serves_every_size():
    def function(v):
        inner = v[1:-1]
        curve = v[2:] - 2 * inner + v[:-2]
        return curve, v[::-2], inner[1:] - inner[:-1], np.roll(v, 3), v.sum() / v.size, v.argsort()

    kernel = dlhub.jit(function)
    for n in (2, 3, 9, 70):
        v = np.sin(np.arange(n, dtype="float32"))
        assert_like_numpy(kernel(v), function(v))
        assert kernel.specialize(v) is kernel.specialize(np.ones(5, "float32"))


def test_an_identity_matrix_has_any_size():
    kernel = dlhub.jit(lambda v: np.eye(v.shape[0]))
    for n in (3, 13):
        assert_like_numpy(kernel(np.ones(n)), np.eye(n))


def test_a_half_type_is_computed_in_float32_and_rounded_at_casts_and_outputs():
    x = np.array([1, 256], ml_dtypes.bfloat16)
    kept, cast = dlhub.jit(lambda x: (x + 1.0 - x, (x + 1).astype(x.dtype) - x))(x)
    assert (kept.dtype, kept.tolist(), cast.tolist()) == (x.dtype, [1, 1], [1, 0])


def looped(step, carry, xs, reverse=False):
    ys = []
    for x in list(zip(*xs, strict=True))[:: -1 if reverse else 1]:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys[:: -1 if reverse else 1])


def test_a_scan_is_the_loop_that_it_stands_for():
    def function(scan, x, w):
        def selective(h, inputs):
            h = np.exp(-abs(inputs[0]))[:, None] * h + inputs[0][:, None] * w
            return h, (h * w).sum(-1)

        def recurrent(carry, inputs):
            h, count = carry
            return (np.tanh(h @ w.T @ w + inputs[0] @ w), count + 1), h.max() * count

        return (
            scan(selective, np.zeros_like(w), (x,)),
            scan(recurrent, (w[0], np.float32(0)), (x,), reverse=True),
            scan(lambda total, row: (total + row[0], total + row[1]), 0.0, (x, x * 2)),
        )

    kernel, w = dlhub.jit(functools.partial(function, xp.scan)), ARRAYS["w"]
    for x in (ARRAYS["x"], np.tile(ARRAYS["y"], (2, 1))):
        assert_like_numpy(kernel(x, w), function(looped, x, w))
        assert kernel.specialize(x, w) is kernel.specialize(ARRAYS["x"], w)


def test_stop_gradient_keeps_every_bit():
    random = np.random.default_rng(0)
    arrays = [np.frombuffer(random.bytes(80_000), dtype) for dtype in ("float32", "float64")]
    arrays = [np.append(x, np.array([0.0, -0.0, np.inf, 1e-45, 5e-324], x.dtype)) for x in arrays]
    results = dlhub.jit(lambda a, b: (xp.stop_gradient(a), xp.stop_gradient(b)))(*arrays)
    for result, x in zip(results, arrays, strict=True):
        assert result[x == x].tobytes() == x[x == x].tobytes()
        assert np.isnan(result[x != x]).all()
