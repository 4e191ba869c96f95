"""Integer data wraps around at its width, and indices are exact or refused."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import dlhub
from support import kernels
from support.comparison import exported
from support.kernels import each

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WRAPPING = [
    lambda x: x * 4 // 4,
    lambda x: x * 6 % 3,
    lambda x: x + 1 > x,
    lambda x: (x + 100) // 2,
    lambda x: (x * x) % 7,
    lambda x: (1 - x) >> 1,
    lambda x: (x << 3) >> 3,
    lambda x: x >> x,
    lambda x: (x - 3).astype("float32"),
    lambda x: x.astype("int8") // 3,
]


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, 0, 1, 3, 70, high // 2 + 6, high - 1, high] * 5, dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_data_wraps_around(kernel, dtype):
    x = extremes(dtype)
    results = kernel(lambda x: [each(function)(x) for function in WRAPPING])(x)
    for got, function in zip(results, WRAPPING, strict=True):
        assert_array_equal(got, function(x), strict=True)


def test_it_wraps_under_vmap_and_inside_another_stages_index():
    def bucket(table, keys):
        hashed = each(lambda key: (key * 1103515245 + 12345) % 7)(keys)
        return te.compute(keys.shape, lambda i: table[hashed[i]] * (keys[i] + 1 > keys[i]))

    table, keys = torch.arange(1.0, 8), torch.from_numpy(extremes("int32"))
    expected = table[(keys * 1103515245 + 12345) % 7] * (keys + 1 > keys)
    assert_array_equal(dlhub.kernel(bucket)(table, keys), expected)
    mapped = torch.vmap(dlhub.kernel(bucket), (None, 0))(table, keys.view(5, 9))
    assert_array_equal(mapped, expected.view(5, 9))


def test_a_hash_of_a_loop_variable_wraps(kernel):
    noise = kernel(
        kernels.script("""
@T.prim_func(s_tir=True)
def noise(seed: T.int32, y: T.Buffer((50,), "int32")):
    for i in range(50):
        mixed = (i + seed) * 1103515245
        y[i] = mixed // 1103515245 + (mixed >> 16)
""")
    )
    mixed = (np.arange(50, dtype=np.int32) + 7) * 1103515245
    assert_array_equal(noise(7, to="numpy"), mixed // 1103515245 + (mixed >> 16))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_the_lowest_integer_over_minus_one_wraps(kernel, dtype):
    a = extremes(dtype)
    b = np.resize(np.array([-1, 3, -2, 1], dtype), len(a))
    results = kernel(
        lambda a, b: (each(lambda a, b: a // b)(a, b), each(lambda a, b: a % b)(a, b))
    )(a, b)
    assert_array_equal(results, [a // b, a % b])


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("uint8", "float32"), ("int16", "float32"), ("int32", "float64"), ("uint64", "float64")],
)
def test_a_slash_is_true_division(dtype, result):
    def quotients(x, y):
        return x / 255, topi.divide(x, y), 7 / y, each(lambda a, b: a / b)(x, y), each(te.sqrt)(y)

    x, y = extremes(dtype), np.resize(np.array([1, 2, 7], dtype), 45)
    expected = [x / 255, x / y, 7 / y, x / y, np.sqrt(y.astype(float))]
    for got, wanted in zip(dlhub.kernel(quotients)(x, y), expected, strict=True):
        assert_allclose(got, wanted.astype(result), rtol=1e-15, strict=True)


@pytest.mark.parametrize(
    ("first", "second"), [("int8", "uint8"), ("int32", "uint32"), ("int8", "uint16")]
)
def test_signed_and_unsigned_data_meet_in_a_type_that_holds_both(first, second):
    a, b = extremes(first), extremes(second)[::-1].copy()
    total, less = dlhub.kernel(lambda a, b: (a + b, each(lambda a, b: a < b)(a, b)))(a, b)
    assert_array_equal(total, a + b, strict=True)
    assert_array_equal(less, a < b)


def test_a_python_int_that_does_not_fit_widens_the_data():
    x = extremes("uint8")
    results = dlhub.kernel(lambda x: (x * 256, x + -1, each(lambda x: x > -1)(x)))(x)
    assert_array_equal(results, [x.astype(int) * 256, x.astype(int) - 1, x > -1])


def test_a_float_out_of_an_integers_range_gives_one_value(kernel):
    x = np.float32([np.nan, np.inf, -3e9, 3e9, -1.5, 300.7] * 7)
    wide, narrow = kernel(lambda x: (x.astype("int32"), x.astype("uint8")))(x)
    assert wide[:6].tolist() == [*[-(2**31)] * 4, -1, 300]
    assert narrow[:6].tolist() == [0, 0, 0, 0, 255, 44]
    assert_array_equal(wide, np.tile(wide[:6], 7))


@pytest.mark.parametrize("length", [8, 11, "n"])
def test_an_index_that_is_reversed_and_divided(kernel, length):
    forms = [
        lambda i, n, by=by, shift=shift, form=form: form(n - 1 - i + shift, by) % n
        for by, shift in itertools.product((2, 3, 5), (0, 4))
        for form in (lambda a, b: a // b, lambda a, b: a % b, lambda a, b: a // b + a % b)
    ]

    def gathers(x):
        return [
            te.compute(x.shape, (lambda f: lambda i: x[f(i, x.shape[0])])(form)) for form in forms
        ]

    x = np.arange(8.0 if length == 8 else 11.0)
    expected = [x[form(np.arange(len(x)), len(x))] for form in forms]
    assert_array_equal(kernel(gathers, f"x: T[{length}]")(x), expected)


def test_a_model_that_repeats_and_flips():
    def function(x):
        return x.repeat(3)[1:14].flip(0), x.repeat_interleave(5)[:13].flip(0)

    x = torch.arange(7.0)
    assert_array_equal(dlhub.model(exported(lambda _, x: function(x), x))(x), function(x))


@pytest.mark.parametrize(
    ("dtype", "index"),
    [
        ("uint64", 2**64 - 1),
        ("uint64", 2**63),
        ("uint64", 2**32),
        ("uint32", 2**32 - 1),
        ("int8", -1),
    ],
)
@pytest.mark.parametrize(
    "through", [lambda i: i, lambda i: i.astype("int64"), lambda i: i // 1 + 0]
)
def test_an_index_out_of_range_is_refused_whatever_its_type(kernel, through, dtype, index):
    gather = kernel(lambda table, ids: te.compute(ids.shape, lambda i: table[through(ids[i])]))
    table = np.float32([5, 6, 7])
    assert gather(table, np.array([2, 0], dtype)).tolist() == [7, 5]
    with pytest.raises(dlhub.ArgumentError, match="an index must be from 0 to below 3"):
        gather(table, np.array([0, index], dtype))


def test_an_index_that_is_made_from_a_nan_is_refused(kernel):
    lookup = kernel(lambda table, x: te.compute(x.shape, lambda i: table[x[i].astype("int32")]))
    with pytest.raises(dlhub.ArgumentError, match="an index must be"):
        lookup(np.ones(3), np.float32([1, np.nan]))


def test_a_divisor_of_zero_is_refused(kernel):
    with pytest.raises(dlhub.ArgumentError, match="divisor must not be 0"):
        kernel(topi.floor_divide)(np.int32([4, 5]), np.int32([2, 0]))


def test_a_loop_that_divides_under_a_condition_reads_only_its_arrays():
    """LLVM's vectorizer made a wild address of `r % m` here."""

    def peaks(x, y):
        r, m = te.reduce_axis((0, 9)), y.shape[0]

        def term(i):
            padded = te.if_then_else(te.all(r >= 1, r < 4, i < m), x[r - 1, i], 0.0)
            return (padded + y[r % m]) - padded

        return te.compute((4, 3), lambda i, j: te.max(term(i), r))

    x, y = np.arange(9.0).reshape(3, 3), np.array([1.0, 5, 2])
    assert_array_equal(dlhub.kernel(peaks, "x: T[3, m], y: T[m]")(x, y), np.full((4, 3), 5))
