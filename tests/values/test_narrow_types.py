"""Half types, float8 and types of under 8 bits. ml_dtypes gives each expected value."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close
from tvm import te, topi

import dlhub
from support import kernels
from support.comparison import exported
from support.kernels import each

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HALVES = ["float16", "bfloat16"]
KINDS = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
FLOAT8 = [f"float8_{kind}" for kind in KINDS.split()]


def every(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def assert_same_numbers(got, expected):
    assert got.dtype == expected.dtype
    got, expected = got.astype(float), expected.astype(float)
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", HALVES + FLOAT8)
def test_every_number_is_read_right(dtype):
    widen = dlhub.kernel(lambda x: x.astype("float32"))
    assert_same_numbers(widen(every(dtype)), every(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", HALVES + FLOAT8)
def test_a_cast_rounds_at_and_around_every_tie(dtype):
    known = np.unique(every(dtype).astype(float))
    known = np.append(known[np.isfinite(known)], [np.inf, 0])
    beyond = 2 * known[-3] - known[-4]
    ties = np.concatenate([(known[:-3] + known[1:-2]) / 2, [(known[-3] + beyond) / 2, beyond]])
    values = np.concatenate([known, ties, [np.nan, 1e-45, 3e38]]).astype(np.float32)
    values = np.concatenate([values, *(np.nextafter(values, end) for end in (0, np.inf))])
    values = np.concatenate([values, -values])
    there, back = dlhub.kernel(lambda x: (y := x.astype(dtype), y.astype("float32")))(values)
    assert_same_numbers(there, values.astype(dtype))
    assert_same_numbers(back, values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "digits"), [("float16", 11), ("bfloat16", 8), ("float8_e5m2", 3)]
)
def test_a_float64_is_rounded_once(kernel, dtype, digits):
    step = 2.0 ** (1 - digits)
    values = 1 + np.array([step / 2 + 2.0**-40, 1.5 * step - 2.0**-40, step / 2])
    assert kernel(lambda x: x.astype(dtype))(values).astype(float).tolist() == [
        1 + step,
        1 + step,
        1,
    ]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_generic_kernel_rounds_at_each_cast_and_nowhere_else(kernel, dtype):
    def results(x, counts):
        return [
            each(lambda x: (x + 4096.0) - 4096.0)(x),
            each(lambda x: (x + x * x).astype(dtype) - x * x)(x),
            (x * x).astype(dtype) - x * x,
            each(lambda x, count: count.astype(dtype) - count)(x, counts),
            each(lambda x: x * 0 + te.const(0.1, "float32").astype(dtype))(x).astype("float32")
            * 1000,
        ]

    x, counts = np.linspace(1, 3, 40).astype(dtype), np.arange(3001, 3041, dtype=np.int32)
    wide, rounded = x.astype("f4"), lambda value: value.astype(dtype).astype("f4")
    expected = [(wide + 4096) - 4096, rounded(wide + wide * wide) - wide * wide]
    expected += [rounded(wide * wide) - wide * wide, rounded(counts) - counts]
    expected += [rounded(np.full(40, 0.1)) * 1000]
    for got, wanted in zip(kernel(results)(x, counts), expected, strict=True):
        assert_same_numbers(got, wanted.astype(got.dtype))


def test_a_size_is_not_rounded_to_the_half_type_that_it_joins():
    mean = dlhub.kernel(lambda x: topi.sum(x) / x.shape[0].astype(x.dtype))
    assert mean(np.full(100_000, 0.5, np.float16)) == 0.5


def test_two_half_types_meet_in_float32():
    x, y = torch.tensor([1e20]).bfloat16(), torch.tensor([0.5]).half()
    assert_close(dlhub.kernel(lambda x, y: x * y)(x, y), x * y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scans_and_searches_compute_in_float32_too(kernel, dtype):
    x = torch.full((5000, 2), 0.75, dtype=dtype)
    x[7, 1] = 300

    def results(x):
        return (
            topi.cumsum(x, 0),
            topi.sum(x * x, 0) / 5000,
            topi.argmax(x * x, 0),
            topi.cumprod(x, 1),
        )

    wide = x.float()
    expected = [wide.cumsum(0), (wide * wide).sum(0) / 5000, wide.argmax(0), wide.cumprod(1)]
    for got, wanted in zip(kernel(results)(x), expected, strict=True):
        assert_close(got, wanted.to(got.dtype))


def test_a_sort_takes_a_half_type_through_its_extern_call():
    x = np.random.default_rng(0).standard_normal(50).astype(np.float16)
    assert_array_equal(dlhub.kernel(lambda x: topi.sort(x + x) + x)(x), np.sort(x + x) + x)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_primfunc_rounds_each_operation_alone_and_under_vmap(dtype):
    function = kernels.script(f"""
@T.prim_func(s_tir=True)
def main(x: T.Buffer((40,), "{dtype}"), scale: T.{dtype}, y: T.Buffer((40,), "{dtype}")):
    for i in range(40):
        y[i] = (x[i] * x[i] + scale) - x[i] * x[i]
""")
    x = torch.linspace(1, 90, 80).view(2, 40).to(getattr(torch, dtype))
    expected = (x * x + 1.5) - x * x
    assert_close(dlhub.kernel(function)(x[1], 1.5), expected[1], rtol=0, atol=0)
    assert_close(torch.vmap(lambda x: dlhub.kernel(function)(x, 1.5))(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_primfuncs_reduction_block_sums_in_float32(kernel, dtype):
    a, b = (
        torch.full(shape, 0.75, dtype=getattr(torch, dtype)) for shape in [(9, 5000), (5000, 7)]
    )
    assert_close(kernel(kernels.matmul(dtype, dtype))(a, b), (a.float() @ b.float()).to(a.dtype))
    x = te.placeholder((9, kernels.size("n")), dtype)
    sums = te.create_prim_func([x, topi.sum(x, 1, keepdims=True) - x, topi.sum(x)])
    assert_close(kernel(sums)(a), (a.sum(1, keepdim=True) - a, a.sum()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_copies_with_steps(dtype):
    x = te.placeholder((kernels.size("n"), kernels.size("m")), dtype)
    n, m = x.shape
    copies = [
        te.compute((n, m // 2), lambda i, j: x[i, 2 * j]),
        te.compute((n, m), lambda i, j: x[i, m - 1 - j]),
        te.compute((m, n), lambda i, j: x[j, i]),
    ]
    values = (np.arange(37 * 70) % 15).astype(dtype).reshape(37, 70)
    results = dlhub.kernel(te.create_prim_func([x, *copies]))(values)
    for got, wanted in zip(results, [values[:, ::2], values[:, ::-1], values.T], strict=True):
        assert_same_numbers(got, wanted)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_a_model_rounds_as_eager_torch_does(dtype):
    x = torch.tensor([0, 2.0**-9, 0.3, 17, 300.7, -77.77, 1000, 1e6, torch.nan])
    weights = x.to(dtype)

    def function(x):
        low = x.to(dtype)
        halves = [] if dtype.itemsize == 1 else [(low * 3.3).floor(), low[::2].clone(), low == 300]
        return x - low.float(), weights.float() * x, *halves

    assert_close(
        dlhub.model(exported(lambda _, x: function(x), x))(x),
        function(x),
        rtol=0,
        atol=0,
        equal_nan=True,
    )


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "float4_e2m1fn", "float6_e2m3fn"])
def test_elements_of_under_eight_bits_are_refused(dtype):
    message = f"at least 8 bits, got {dtype}"
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.kernel(lambda x: x.astype(dtype))(np.ones(8, np.float32))
    x = te.placeholder((8,), dtype)
    with pytest.raises(dlhub.ArgumentError, match=message):
        dlhub.kernel(te.create_prim_func([x, topi.identity(x)]))
