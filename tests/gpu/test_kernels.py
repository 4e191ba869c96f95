"""What dlhub compiles for a GPU gives the CPU's values. It needs TVM, but no other framework."""

import functools
import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import dlhub
from oracle import elementwise
from support import kernels, loops
from support.nests import Nest

pytestmark = pytest.mark.gpu


def on_gpu(kernel, *arrays, **named):
    return kernel(*dlhub.convert(arrays, "tvm", device="cuda"), to="numpy", **named)


def whole_numbers(dtype, *shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def for_cuda(kernel, *arrays):
    return kernel.script(*dlhub.convert(arrays, "tvm", device="cuda"))


@pytest.mark.parametrize("case", loops.CASES)
def test_loops_that_are_no_plain_stages(case):
    function, arrays, expected = loops.CASES[case]
    out = dlhub.convert(np.zeros_like(expected), "tvm", device="cuda")
    on_gpu(dlhub.kernel(function, outputs=[len(arrays)]), *arrays, out)
    assert_array_equal(dlhub.convert(out, "numpy"), expected, strict=True)


@pytest.mark.parametrize(("case", "serial"), [("scan", ["t"]), ("scatter", ["i"])])
def test_only_the_loops_whose_iterations_depend_on_each_other_stay_serial(case, serial):
    function, arrays, expected = loops.CASES[case]
    script = for_cuda(dlhub.kernel(function, outputs=[len(arrays)]), *arrays, expected)
    assert re.findall(r"for (\w+) in range\([nm]\)", script.partition("blockIdx")[2]) == serial


@pytest.mark.parametrize("seed", range(int(os.environ.get("DLHUB_TEST_GPU_NESTS", 3))))
def test_a_random_program_gives_the_cpus_values(seed):
    nest = Nest(random.Random(seed), points=20_000)
    kernel = dlhub.kernel(nest.function, schedule=False)
    for arrays in (nest.arguments() for _ in range(3)):
        if all(array.size for array in arrays):
            assert_array_equal(
                *(y.astype(float) for y in (on_gpu(kernel, *arrays), kernel(*arrays)))
            )


@pytest.mark.parametrize("seed", range(int(os.environ.get("DLHUB_TEST_GPU_KERNELS", 6))))
def test_a_random_expression_gives_numpys_bits(seed):
    print(program := elementwise.Program(seed))
    program.check(on_gpu(program.kernel(), *program.arrays))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["max", "min", "argmax"])
def test_an_extreme_keeps_a_nan_and_an_infinity(name, axis, dtype):
    x = whole_numbers(dtype, 5, 300)
    x[0], x[1], x[2, 170], x[3, 0] = -np.inf, np.inf, np.nan, np.nan
    x = x if axis else x.T.copy()
    extreme = dlhub.kernel(lambda x: getattr(topi, name)(x, axis))
    assert_array_equal(on_gpu(extreme, x), getattr(x, name)(axis))


def test_a_reduction_over_nothing_gives_the_identity():
    a, b = np.ones((3, 0), np.float32), np.ones((0, 4), np.float32)
    assert_array_equal(on_gpu(dlhub.kernel(kernels.matmul()), a, b), a @ b)
    peaks = dlhub.kernel(lambda x: topi.max(x, 1), "x: T[n, m]")
    assert on_gpu(peaks, a).tolist() == [-np.inf] * 3


def test_only_a_sum_of_products_is_padded_with_zeros():
    def shortest(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], k))

    a, b = whole_numbers(np.float32, 9, 7) + 4, whole_numbers(np.float32, 7, 11) + 4
    assert_array_equal(on_gpu(dlhub.kernel(shortest), a, b), (a[:, :, None] + b).min(1))


def test_a_long_sum_in_one_thread_stays_accurate():
    total = kernels.script("""
@T.prim_func(s_tir=True)
def total(x: T.Buffer((60000,), "float32"), y: T.Buffer((1,), "float32")):
    y[0] = 0.0
    for i in range(60000):
        if x[i] > 0.0:  # so that the loop runs as written
            y[0] = y[0] + x[i]
""")
    x = np.full(60_000, 0.1, np.float32)
    for kernel in (dlhub.kernel(total), dlhub.kernel(lambda x: topi.sum(x))):
        assert_allclose(on_gpu(kernel, x), x.sum(dtype=float), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_threads_share_a_rows_reductions(dtype):
    x = te.placeholder((kernels.size("n"), kernels.size("m")), np.dtype(dtype).name, "x")
    y = topi.nn.softmax(x if np.dtype(dtype).itemsize > 2 else x.astype("float32"))
    kernel, values = dlhub.kernel(kernels.named("softmax", [x, y])), whole_numbers(dtype, 3, 700)
    assert_allclose(on_gpu(kernel, values), kernel(values), rtol=1e-5)


def test_sizes_are_checked_on_the_host():
    x = te.placeholder((kernels.size("n"),), name="x")
    head = dlhub.kernel(kernels.named("head", [x, te.compute((4,), lambda i: x[i * 2], "y")]))
    assert on_gpu(head, np.arange(7, dtype=np.float32)).tolist() == [0, 2, 4, 6]
    with pytest.raises(dlhub.ArgumentError, match="from 0 to below n, the length of x"):
        on_gpu(head, np.arange(6, dtype=np.float32))


def test_nothing_is_launched_over_an_empty_array():
    function, _, _ = loops.CASES["scatter"]
    totals = on_gpu(dlhub.kernel(function), np.ones((0, 3), np.float32), np.ones(0, np.int32))
    assert_array_equal(totals, np.zeros((5, 3)))
    x = te.placeholder((kernels.size("n"),), name="x")
    pair = kernels.named(
        "pair", [x, te.compute(x.shape, lambda i: x[i]), te.compute((), lambda: 7)]
    )
    assert on_gpu(dlhub.kernel(pair), np.ones(0, np.float32))[1] == 7


UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf exp exp10 exp2 floor log log10 log1p
    log2 nearbyint round rsqrt sigmoid sin sinh sqrt tan tanh trunc"""
BINARY = "atan2 copysign fmod hypot max min"


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2), ("float32", 1e-6)]
)
def test_every_math_function(dtype, tolerance):
    x = te.placeholder((2,), dtype, "x")
    terms = [getattr(tirx, name)(x[0]) for name in UNARY.split()] + [tirx.acosh(x[1])]
    terms += [getattr(tirx, name)(x[1], x[0]) for name in BINARY.split()]
    terms += [] if dtype == "bfloat16" else [tirx.pow(x[1], x[0])]  # TVM can't write that one

    def term(i):
        return functools.reduce(
            lambda rest, each: tirx.if_then_else(i == each[0], each[1], rest),
            enumerate(terms),
            x[0],
        )

    kernel = dlhub.kernel(kernels.named("math", [x, te.compute((len(terms),), term, "y")]))
    values = np.array([0.3, 1.7], dtype)
    assert_allclose(on_gpu(kernel, values).astype(float), kernel(values).astype(float), tolerance)


def test_subnormals_are_kept():
    tiny = np.float32([1e-40, -1e-44, 1e-38])
    assert_array_equal(on_gpu(dlhub.kernel(kernels.add()), tiny, tiny), tiny + tiny)


def test_a_models_cumsum_does_not_count_on_a_warps_lockstep():
    shape = (3, 1300)
    values = whole_numbers(np.float32, *shape)
    assert_array_equal(on_gpu(dlhub.model(kernels.cumsum_model(shape)), values), values.cumsum(1))


@dlhub.kernel(signature="x: T[*s, d], w: T[d], eps: float32 = 1e-5")
def rms_norm(x, w, eps):
    r = te.reduce_axis((0, x.shape[-1]))
    total = te.compute(x.shape[:-1], lambda *i: te.sum(x[(*i, r)] * x[(*i, r)], r))
    scale = lambda i: te.rsqrt(total[i[:-1]] / x.shape[-1] + eps.astype(x.dtype))  # noqa: E731
    return te.compute(x.shape, lambda *i: x[i] * scale(i) * w[i[-1]])


@pytest.mark.parametrize(("dtype", "shape"), [(np.float32, (2, 3, 40)), (np.float64, (5, 9))])
def test_a_generic_kernel_is_traced_for_the_gpu(dtype, shape):
    x, w = whole_numbers(dtype, *shape), whole_numbers(dtype, shape[-1])
    assert_allclose(
        on_gpu(rms_norm, x, w, eps=0.5), rms_norm(x, w, eps=0.5), rtol=1e-5, strict=True
    )
