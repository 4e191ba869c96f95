"""Reductions start from their identities, may be empty or ragged, and stay accurate when long."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close
from tvm import s_tir, te, topi

import dlhub
from support import kernels

INF, NAN = np.inf, np.nan
ROWS = [[-INF] * 4, [INF] * 4, [0, NAN, 1, NAN], [NAN, 5, -INF, 1], [1, 3, 3, -INF], [2, 2, 2, 2]]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_and_their_places(kernel, axis, dtype):
    x = np.tile(np.array(ROWS), (1, 9))
    x = x if axis else x.T.copy()
    names = ("max", "min", "argmax", "argmin")
    results = kernel(lambda x: [getattr(topi, name)(x, axis) for name in names])(x.astype(dtype))
    assert_array_equal(
        [y.astype(float) for y in results], [getattr(x, name)(axis) for name in names]
    )


def test_a_primfunc_from_te_gets_the_same():
    x = te.placeholder((kernels.size("n"), kernels.size("m")))
    last = topi.argmax(x, 1, select_last_index=True)
    function, rows = (
        te.create_prim_func([x, topi.max(x, 1), topi.argmin(x), last]),
        np.float32(ROWS),
    )
    expected = [rows.max(1), rows.argmin(), 3 - rows[:, ::-1].argmax(1)]
    for got, wanted in zip(dlhub.kernel(function)(rows), expected, strict=True):
        assert_array_equal(got, wanted)
    schedule = s_tir.Schedule(te.create_prim_func([x, topi.max(x, 1)]))
    block = schedule.get_sblock("placeholder_red")
    schedule.decompose_reduction(block, schedule.get_loops(block)[1])
    assert_array_equal(dlhub.kernel(schedule.mod)(rows), rows.max(1))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64"])
def test_a_search_among_an_integer_types_extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[low] * 3, [high] * 3, [low, 1, 1]], dtype)
    results = dlhub.kernel(lambda x: (topi.argmax(x, 1), topi.argmin(x, 1)))(x)
    assert_array_equal(results, [x.argmax(1), x.argmin(1)])


def test_a_max_pools_padding_never_wins():
    pool = dlhub.kernel(lambda x: topi.nn.pool2d(x, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), "max"))
    assert (pool(np.full((2, 3, 4, 5), -INF, np.float32)) == -INF).all()


def from_second(x, reducer):
    r = te.reduce_axis((1, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: reducer(x[i, r], r))


@pytest.mark.parametrize("signature", [None, "x: T[n, m]", "x: T[3, 1]"])
def test_a_reduction_over_nothing_gives_the_identity(kernel, signature):
    reduce = kernel(lambda x: [from_second(x, f) for f in (te.sum, te.max, te.min)], signature)
    given = tuple(np.full(3, 77.0) for _ in range(3))
    assert_array_equal(reduce(np.ones((3, 1)), out=given), [[0] * 3, [-INF] * 3, [INF] * 3])


@pytest.mark.parametrize("signature", ["x: T[n, m]", "x: T[3, 0]"])
def test_a_search_among_nothing_is_refused(signature):
    with pytest.raises(dlhub.ArgumentError, match=r"at least 1|empty"):
        dlhub.kernel(lambda x: topi.argmax(x, 1), signature)(np.ones((3, 0)))


def test_bounds_may_come_from_an_array_or_from_the_row(kernel):
    def segments(x, starts):
        def over(reducer, bounds):
            def element(i):
                r = te.reduce_axis(bounds(i))
                return reducer(x[r], r)

            return te.compute((starts.shape[0] - 1,), element)

        own = lambda i: (starts[i], starts[i + 1])  # noqa: E731
        return over(te.sum, own), over(te.max, own), over(te.sum, lambda i: (0, i))

    x, starts = np.float16([1, 2, 3, 4, 5]), np.int32([0, 2, 2, 5])
    assert_array_equal(kernel(segments)(x, starts), [[3, 0, 12], [2, -INF, 5], [0, 1, 3]])
    with pytest.raises(dlhub.ArgumentError, match="an index must be"):
        kernel(segments)(x, np.int32([0, 2, 2, 6]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3_000_000,), 0),
        ((2, 2_000_000), 1),
        ((7, 30_001), 1),
        ((1_000_000, 3), 0),
        ((100_000, 40), 0),
        ((300_000, 2, 5), (0, 2)),
    ],
)
def test_a_long_sum_is_within_ten_times_torchs_error(kernel, shape, axis, dtype):
    x = torch.full(shape, 0.1, dtype=dtype)
    total = kernel(lambda x: topi.sum(x, axis))(x)
    exact = np.longdouble(x.flatten()[0].item()) * (x.numel() // total.numel())
    ours, torchs = (
        abs(y.numpy().astype(np.longdouble) - exact).max() / exact for y in (total, x.sum(axis))
    )
    assert ours <= 10 * max(torchs, torch.finfo(dtype).eps)


def test_a_long_sum_keeps_an_infinity_and_a_nan(kernel):
    x = np.ones((4, 20_000), np.float32)
    x[0, 5], x[1, 9000], x[2, 5], x[2, 19_000] = INF, -INF, INF, -INF
    assert_array_equal(kernel(lambda x: topi.sum(x, 1))(x), [INF, -INF, NAN, 20_000])


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (8, 16)])
def test_a_long_product_is_within_ten_times_torchs_error(rows, columns):
    a, b = torch.full((rows, 400_000), 0.1), torch.full((400_000, columns), 0.3)
    exact = a.double() @ b.double()
    ours, torchs = (
        (y - exact).abs().max() / exact.max() for y in (dlhub.kernel(kernels.matmul())(a, b), a @ b)
    )
    assert ours <= 10 * max(torchs, torch.finfo(torch.float32).eps)


def test_a_running_sum_that_is_read_on_the_way_keeps_its_order():
    running = kernels.script("""
@T.prim_func(s_tir=True)
def running(x: T.Buffer((5000,), "float32"), y: T.Buffer((5000,), "float32")):
    total = T.alloc_buffer((1,), "float32")
    total[0] = T.float32(0)
    for i in range(5000):
        total[0] = total[0] + x[i]
        y[i] = total[0]
""")
    x = np.full(5000, 0.1, np.float32)
    assert_array_equal(dlhub.kernel(running)(x), np.cumsum(x))


@pytest.mark.parametrize("formula", ["ik,jk->ij", "ij,ij->i", "ij,kj->"])
def test_einsum(formula):
    a = torch.arange(6.0).view(2, 3)
    product = dlhub.kernel(lambda a, b: topi.einsum(formula, a, b), "a: T[m, k], b: T[m, k]")
    assert_close(product(a, a + 1), torch.einsum(formula, a, a + 1))


def matmul(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


@pytest.mark.parametrize("function", [matmul, topi.matmul])
@pytest.mark.parametrize(
    ("first", "second"), [((2, 3), (4, 5)), ((2, 1), (4, 5)), ((2, 4), (3, 5))]
)
def test_a_product_of_axes_that_differ_is_refused(function, first, second):
    with pytest.raises(dlhub.ArgumentError, match=r"axis 1 of a and axis 0 of b|axis 0 of b and"):
        dlhub.kernel(lambda a, b: function(a, b))(np.ones(first), np.ones(second))


def test_a_part_of_a_longer_array_may_still_be_read():
    a, b = np.ones((2, 3)), np.arange(20.0).reshape(4, 5)
    assert_array_equal(dlhub.kernel(matmul, "a: T[m, k], b: T[l, n]")(a, b), a @ b[:3])
    plus_table = dlhub.kernel(
        lambda x, table: te.compute(x.shape, lambda i, j: x[i, j] + table[i, j])
    )
    assert_array_equal(plus_table(a, b), a + b[:2, :3])
