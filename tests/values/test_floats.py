"""Floats follow IEEE 754, with no algebra. NumPy gives each expected value."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from tvm import relax, s_tir, te, tirx, topi

import dlhub
from support import kernels
from support.kernels import each

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e8, 1e-8, 1.3, np.inf, -np.inf, np.nan]
ALGEBRA = [
    lambda a, b: a - a,
    lambda a, b: a * 0,
    lambda a, b: 0.0 * a + b,
    lambda a, b: 0 / a,
    lambda a, b: a / 0.0,
    lambda a, b: a + 0,
    lambda a, b: a / a,
    lambda a, b: (a + b) - a,
    lambda a, b: b - ((a + b) - a),
    lambda a, b: (a + 12582912.0) - 12582912.0,
    lambda a, b: (a * 3.0) / 3.0,
    lambda a, b: a * b - a * b,
    lambda a, b: a * 1.3 + b * b,
]


def pairs(dtype):
    return [
        np.array(column, dtype)
        for column in zip(*itertools.product(SPECIAL, repeat=2), strict=True)
    ]


def assert_same_bits(results, expected):
    for position, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_array_equal(got, wanted, strict=True, err_msg=f"result {position}")
        assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operands", ["elements", "tensors"])
def test_no_algebra_is_done(kernel, operands, dtype):
    functions, (a, b) = ALGEBRA if operands == "tensors" else list(map(each, ALGEBRA)), pairs(dtype)
    results = kernel(lambda a, b: [function(a, b) for function in functions])(a, b)
    assert_same_bits(results, [function(a, b) for function in ALGEBRA])


def test_a_relax_module_gets_none_either():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((100,), "float32"))
    with builder.function("main", [x]):
        zero = relax.const(0.0, "float32")
        results = [x - x, x * zero, relax.op.nn.relu(x), relax.op.not_equal(x, x)]
        builder.emit_func_output(builder.emit(relax.Tuple(list(map(builder.emit, results)))))
    a, _ = pairs(np.float32)
    for got, wanted in zip(
        dlhub.model(builder.get())(a), [a - a, a * 0, np.maximum(a, 0), a != a], strict=True
    ):
        assert_array_equal(got, wanted)


def test_a_kahan_sum_keeps_its_compensation(kernel):
    total = kernel(
        kernels.script("""
@T.prim_func(s_tir=True)
def kahan(x_handle: T.handle, y: T.Buffer((2,), "float32")):
    n = T.int64()
    x = T.match_buffer(x_handle, (n,), "float32")
    y[0] = T.float32(0)
    y[1] = T.float32(0)
    for i in range(n):
        term = x[i] - y[1]
        grown = y[0] + term
        y[1] = (grown - y[0]) - term
        y[0] = grown
""")
    )
    values = np.float32([1e8, *[1] * 800])
    assert total(values)[0] == 1e8 + 800


def test_a_comparison_with_nan_is_false_but_for_not_equal(kernel):
    tests = [
        (lambda a, b: a == a, lambda a, b: a == a),
        (lambda a, b: a != a, lambda a, b: a != a),
        (lambda a, b: a != b, lambda a, b: a != b),
        (lambda a, b: a <= a, lambda a, b: a <= a),
        (lambda a, b: tirx.Not(a < b), lambda a, b: ~(a < b)),
        (lambda a, b: ~(a < b), lambda a, b: ~(a < b)),
        (lambda a, b: (a < b) ^ ~(a == a), lambda a, b: (a < b) ^ ~(a == a)),
        (lambda a, b: te.any(a < b, a >= b), lambda a, b: (a < b) | (a >= b)),
        (lambda a, b: a + 1 > a, lambda a, b: a + 1 > a),
        (lambda a, b: a.astype("bool"), lambda a, b: a.astype(bool)),
    ]
    a, b = pairs(np.float32)
    results = kernel(lambda a, b: [each(test)(a, b) for test, _ in tests])(a, b)
    assert_array_equal(results, [expected(a, b) for _, expected in tests])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_max_and_min_keep_a_nan_from_either_side(kernel, dtype):
    def extremes(a, b):
        ours = [te.max, te.min, lambda a, b: te.max(te.min(a, b), b), lambda a, b: te.min(0.0, a)]
        return [*(each(f)(a, b) for f in ours), topi.nn.relu(a), topi.clip(a, 0.0, 1.0)]

    a, b = (x.astype(dtype).astype(float) for x in pairs(np.float32))
    expected = [np.maximum(a, b), np.minimum(a, b), np.maximum(np.minimum(a, b), b)]
    expected += [np.minimum(0, a), np.maximum(a, 0), np.clip(a, 0, 1)]
    results = kernel(extremes)(a.astype(dtype), b.astype(dtype))
    assert_array_equal([y.astype(float) for y in results], expected)


def test_an_authors_schedule_keeps_the_rule():
    schedule = s_tir.Schedule(
        kernels.script("""
@T.prim_func(s_tir=True)
def main(a: T.Buffer((100,)), b: T.Buffer((100,)), y: T.Buffer((100,))):
    for i in range(100):
        with T.sblock("y"):
            v = T.axis.spatial(100, i)
            y[v] = T.max((a[v] + b[v]) - a[v], T.Mul(a[v], T.float32(0)))
""")
    )
    (loop,) = schedule.get_loops(schedule.get_sblock("y"))
    schedule.vectorize(schedule.split(loop, [None, 4])[1])
    a, b = pairs(np.float32)
    assert_array_equal(dlhub.kernel(schedule.mod)(a, b), np.maximum((a + b) - a, a * 0))


def test_padding_times_an_infinite_weight_is_nan(kernel):
    x, w = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3)
    w[0, 0, 0, 0] = torch.inf
    convolution = kernel(
        lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), "x: T[1, 1, 4, 4], w: T[1, 1, 3, 3]"
    )
    windows = torch.nn.functional.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
    assert_array_equal(convolution(x, w), (windows * w[0, 0]).sum((-1, -2)))


def test_a_value_that_is_computed_twice_compares_equal(kernel):
    def winners(x, w, b):
        scores = te.compute((b.shape[0], x.shape[0]), lambda i, j: x[j] * w[0] + b[i] * b[i])
        return topi.sum((scores == topi.max(scores, 1, keepdims=True)).astype("int32"), 1)

    x, w, b = (np.random.default_rng(n).standard_normal(n, np.float32) for n in (203, 2, 51))
    scores = x * w[0] + (b * b)[:, None]
    assert_array_equal(kernel(winners)(x, w, b), (scores == scores.max(1, keepdims=True)).sum(1))
