"""A PrimFunc never reaches outside an array, divides by zero or wraps an index around."""

import functools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import s_tir, te, tirx, topi

import dlhub
from dlhub._compiler.tir.nodes import buffers_in, find
from dlhub._compiler.transforms import checks
from support import kernels

PROLOGUE = """
@T.prim_func(s_tir=True)
def f(a: T.handle, b: T.handle, c: T.handle):
    n, m = T.int32(), T.int32()
    x = T.match_buffer(a, (n,), "int32")
    y = T.match_buffer(b, (m,), "int32")
    z = T.match_buffer(c, (n,), "int32")
"""


def script(body):
    return kernels.script(PROLOGUE + "".join(f"    {line}\n" for line in body.splitlines()))


def run(kernel, x, y):
    z = np.full(len(x), -7, np.int32)
    kernel(np.int32(x), np.int32(y), z)
    return z.tolist()


def vectors(*names, dtype="float32"):
    return [te.placeholder((te.var(size),), dtype, name) for name, size in names]


def test_a_shorter_array_is_refused_with_the_sizes():
    x, y = vectors("xm", "yn")
    add = dlhub.kernel(kernels.named("add", [x, y, te.compute(x.shape, lambda i: x[i] + y[i])]))
    for kernel in (add, pickle.loads(pickle.dumps(add))):
        assert kernel(np.ones(3, "f"), np.ones(5, "f")).tolist() == [2, 2, 2]
        out = np.zeros(5, "f")
        with pytest.raises(dlhub.ArgumentError, match=r"below 3, the length of y .*\(m=5, n=3\)"):
            kernel(np.ones(5, "f"), np.ones(3, "f"), out=out)
        assert not out.any()


# The body; then x and y that it takes, and z; then x and y that it must refuse.
# fmt: off
CASES = {
    "fixed slice": ("""
for i in range(2):
  z[i] = y[i + 1]""", [0, 0], [1, 2, 3], [2, 3], [0, 0], [1, 2]),
    "last of none": ("""
z[0] = y[m - 1]""", [0], [4, 5], [5], [0], []),
    "store": ("""
for i in range(m):
  z[i] = y[i]""", [0, 0], [4], [4, -7], [0], [1, 2]),
    "guarded": ("""
for i in range(n):
  if i % 2 == 0:
    z[i] = y[i]""", [0, 0], [4], [4, -7], [0] * 3, [4, 5]),
    "guarded by data": ("""
for i in range(n):
  if x[i] > 0:
    z[i] = y[i]""", [1, 0], [4], [4, -7], [0, 1], [4]),
    "triangle": ("""
for i in range(n):
  for j in range(i):
    z[i] = y[j]""", [0, 0], [4], [-7, 4], [0] * 3, [4]),
    "stepped": ("""
for i in T.serial(0, n, step=2):
  z[i] = y[i]""", [0, 0], [4], [4, -7], [0] * 3, [4, 5]),
    "named": ("""
for i in range(n):
  k = 2 * i
  z[i] = y[k]""", [0, 0], [4, 5, 6], [4, 6], [0, 0], [4, 5]),
    "vector": ("""
z[T.ramp(0, 1, 4)] = y[T.ramp(0, 1, 4)]""", [0] * 4, [1] * 4, [1] * 4, [0] * 4, [1] * 3),
    "view": ("""
v = T.decl_buffer((n, 2), 'int32', data=y.data)
for i in range(n):
  z[i] = v[i, 1]""", [0], [4, 5], [5], [0, 0], [4, 5, 6]),
    "matched": ("""
with T.sblock('b'):
  r = T.match_buffer(y[1:3], (2,), 'int32', offset_factor=1)
  z[0] = r[1]""", [0], [4, 5, 6], [6], [0], [4, 5]),
    "scratch": ("""
t = T.alloc_buffer((2,), 'int32')
for i in range(n):
  t[i] = 3
for i in range(n):
  z[i] = t[i]""", [0, 0], [], [3, 3], [0] * 3, []),
    "break": ("""
for i in range(n):
  if x[i] == 0:
    break
  z[i] = y[i]""", [1, 0, 1], [4], [4, -7, -7], [1, 1], [4]),
    "size as divisor": ("""
for i in range(n):
  z[i] = i % m""", [0] * 3, [0, 0], [0, 1, 0], [0], []),
    "gather": ("""
for i in range(n):
  z[i] = y[x[i]]""", [1, 0], [4, 5], [5, 4], [0, 2], [4, 5]),
    "negative": ("""
for i in T.parallel(n):
  z[i] = y[x[i]]""", [1], [4, 5], [5], [-1], [4, 5]),
    "nested": ("""
for i in range(n):
  z[i] = y[y[x[i]]]""", [0], [1, 5], [5], [10**9], [1, 5]),
    "scatter": ("""
for i in range(m):
  z[y[i]] = i""", [0, 0], [1], [-7, 0], [0, 0], [2]),
    "segments": ("""
for i in range(n):
  for j in range(x[i]):
    z[i] = y[j]""", [2, 0], [4, 5], [5, -7], [3], [4, 5]),
    "own index": ("""
for i in range(n):
  z[i] = x[i] + 1
  z[i] = y[z[i]]""", [0], [4, 5], [5], [1], [4, 5]),
    "earlier index": ("""
for i in range(n):
  z[i] = x[i] + 1
for i in range(n):
  z[i] = y[z[i]]""", [0], [4, 5], [5], [1], [4, 5]),
    "search": ("""
k = 0
while y[k] != 0:
  k = k + 1
z[0] = k""", [0], [3, 0], [1], [0], [3, 3]),
    "and": ("""
k = 0
while k < m and y[k] != 0:
  k = k + 1
z[0] = y[k - 1]""", [0], [3, 4], [4], [0], []),
    "divisor": ("""
for i in range(n):
  z[i] = x[i] // y[i]""", [7, -(2**31)], [2, -1], [3, -(2**31)], [1], [0]),
    "remainder": ("""
for i in range(n):
  z[i] = x[i] % y[i]""", [7, -(2**31)], [2, -1], [1, 0], [1], [0]),
    "selected": ("""
for i in range(n):
  z[i] = T.Select(y[i] != 0, x[i] // y[i], 9)""", [6, 6], [0, 3], [9, 2], [1], []),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_only_a_call_that_would_go_wrong_is_refused(case):
    body, x, y, z, *wrong = CASES[case]
    kernel = dlhub.kernel(script(body))
    assert run(kernel, x, y) == z
    with pytest.raises(dlhub.ArgumentError, match=r"an index must be|divisor must not be 0"):
        run(kernel, *wrong)
    assert run(kernel, x, y) == z


def tiled(function):
    schedule = s_tir.Schedule(function)
    block = schedule.get_child_blocks(schedule.get_sblock("root"))[-1]
    schedule.split(schedule.get_loops(block)[0], [None, 8])
    return schedule.mod["main"]


def test_common_operators_need_no_check():
    image = te.placeholder((kernels.size("n"), 2, kernels.size("h"), 9))
    weights = te.placeholder((3, 2, 3, 3))
    convolution = te.create_prim_func([image, weights, topi.nn.conv2d(image, weights, 1, 1, 1)])
    joined = te.create_prim_func([image, topi.concatenate([image, image], 2)])
    for function in (kernels.matmul(), tiled(kernels.matmul()), convolution, joined):
        assert checks.checked("f", function) == (function, [])


def test_a_lookup_is_checked_once_for_each_index():
    ids = te.placeholder((kernels.size("n"),), "int64", "ids")
    table = te.placeholder((kernels.size("rows"), kernels.size("d")))
    rows = te.compute((ids.shape[0], table.shape[1]), lambda i, j: table[ids[i], j])
    function = te.create_prim_func([ids, table, rows])
    same, (check,) = checks.checked("f", function)
    assert same.same_as(function)
    assert (len(find(check, tirx.For)), [b.name for b in buffers_in(check)]) == (1, ["ids"])


def test_an_index_that_an_earlier_stage_computes_is_checked():
    x, table = vectors("xn", "tm")
    places = te.compute(x.shape, lambda i: (x[i] * 2).astype("int32"))
    picked = te.compute(x.shape, lambda i: table[places[i]])
    kernel = dlhub.kernel(te.create_prim_func([x, table, picked]))
    assert kernel(np.float32([1, 0.5]), np.float32([4, 5, 6])).tolist() == [6, 5]
    with pytest.raises(dlhub.ArgumentError, match="below 3, the length of t along axis 0, got 4"):
        kernel(np.float32([1, 2]), np.float32([4, 5, 6]))


def test_a_scalar_index_is_checked_however_large():
    kernel = dlhub.kernel(
        kernels.script("""
@T.prim_func(s_tir=True)
def f(x: T.Buffer((T.int64(9),), "float32"), step: T.int64, y: T.Buffer((T.int64(5),), "float32")):
    for i in range(T.int64(5)):
        y[i] = x[i * step]
""")
    )
    x = np.arange(9, dtype="f")
    assert kernel(x, 2).tolist() == [0, 2, 4, 6, 8]
    for step in (3, -1, 2**62):
        with pytest.raises(dlhub.ArgumentError, match=f"step={step}"):
            kernel(x, step)


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(n):\n  z[i] = y[i * m // n]",
        "for i in range(n):\n  k = i * m // n\n  z[i] = y[k]",
        "for i in range(n):\n  z[i] = y[T.min(i * m // n, m - 1)]",
        "for i in range(n):\n  z[i] = y[T.int32(T.float64(i * m) / T.float64(n))]",
        "for i in range(n):\n  z[i] = y[T.if_then_else(i < n, i * m // n, 0)]",
    ],
)
def test_an_int32_index_does_not_wrap_around(body):
    y = np.arange(100_000, dtype=np.int32)
    assert run(dlhub.kernel(script(body)), y[:50_000], y) == y[::2].tolist()


def test_what_does_not_fit_in_int32_is_refused():
    (x,) = vectors("xn")
    pairs = te.compute((x.shape[0],) * 2, lambda i, j: x[i] * x[j], "pairs")
    kernel = dlhub.kernel(te.create_prim_func([x, topi.sum(pairs, 1)]))
    assert kernel(np.ones(3, "f")).tolist() == [3, 3, 3]
    with pytest.raises(dlhub.ArgumentError, match=r"size of pairs must fit in an int32.*n=65536"):
        kernel(np.ones(65_536, "f"))
    for body in (
        "for i in range(n * m):\n  z[0] = i",
        "for i in range(n):\n  k = i * m\n  z[i] = y[k // n]",
    ):
        with pytest.raises(dlhub.ArgumentError, match="must fit in an int32"):
            run(dlhub.kernel(script(body)), *[np.zeros(65_536)] * 2)


def test_a_fused_reduction_over_nothing_is_refused():
    x = te.placeholder((te.var("n"), te.var("m")), name="x")
    schedule = s_tir.Schedule(te.create_prim_func([x, topi.sum(x, 1)]))
    schedule.fuse(*schedule.get_loops(schedule.get_sblock("x_red")))
    kernel, sums = dlhub.kernel(schedule.mod), np.zeros(3, "f")
    kernel(np.ones((3, 2), "f"), sums)
    assert sums.tolist() == [2, 2, 2]
    with pytest.raises(dlhub.ArgumentError, match="must not be empty along axis 1"):
        kernel(np.ones((3, 0), "f"), sums)


class Strict(list):
    def __getitem__(self, index):
        if index < 0:
            raise IndexError(index)
        return super().__getitem__(index)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_call_is_refused_just_where_python_would_raise(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    index = pick("i + j", "i - j", "2 * i + j", "m - 1 - i", "(i + j) // 2", "i * j", "j % (m - 1)",
                 "i * m // n", "x[i] + j", "(i - 1) * (j - 1)", "i // (j - 1)")  # fmt: skip
    body = (
        f"for i in range({pick('n', '1, n', 'n - 1', 'n // 2')}):\n"
        f"  for j in range({pick('2', 'm', 'i', 'i, m', 'x[i]')}):\n"
        f"    if {pick('j < 9', 'i < m', 'i + j < m', 'j <= i', 'i != j', 'x[i] > j or j < 1')}:\n"
        f"      z[i] = y[{index}]\n"
    )
    kernel = dlhub.kernel(script(body))
    for n, m in np.ndindex(5, 5):
        x, y, z = [(3 * i + m) % 4 for i in range(n)], list(range(m)), [-7] * n
        try:
            exec(body, {"x": x, "y": Strict(y), "z": z, "n": n, "m": m})
        except (IndexError, ZeroDivisionError):
            with pytest.raises(dlhub.ArgumentError):
                run(kernel, x, y)
        else:
            assert run(kernel, x, y) == z, body


@pytest.mark.parametrize(("count", "is_static"), [(250, True), (20, False)])
def test_a_concatenation_of_many_inputs(count, is_static):
    arrays = [np.full(i % 3 + is_static, i, "f") for i in range(count)]
    sizes = [len(x) if is_static else te.var(f"n{i}") for i, x in enumerate(arrays)]
    parts = [te.placeholder((size,), name=f"x{i}") for i, size in enumerate(sizes)]
    kernel = dlhub.kernel(te.create_prim_func([*parts, topi.concatenate(parts)]))
    assert kernel(*arrays).tolist() == np.concatenate(arrays).tolist()


def test_a_chain_of_choices_in_no_order_keeps_its_meaning():
    bounds = [(7 * k) % 20 for k in range(20)]

    def first_bound_above(i):
        choices = reversed(list(enumerate(bounds)))
        return functools.reduce(lambda rest, c: te.if_then_else(i < c[1], c[0], rest), choices, -1)

    kernel = dlhub.kernel(te.create_prim_func([te.compute((20,), first_bound_above)]))
    expected = [next((k for k, bound in enumerate(bounds) if i < bound), -1) for i in range(20)]
    assert kernel(to="numpy").tolist() == expected


def test_an_expression_too_deep_to_check_is_refused():
    (x,) = vectors("xn")

    def element(i):
        return functools.reduce(lambda v, k: te.if_then_else(x[i] > k, x[i], v), range(500), x[i])

    with pytest.raises(dlhub.Error, match=r"nested too deeply.*several stages"):
        dlhub.kernel(te.create_prim_func([x, te.compute(x.shape, element)]))
