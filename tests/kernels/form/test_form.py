"""Loops are read as the stages that they are, and written back to the same values."""

import textwrap

import numpy as np
import pytest
import torch
from tvm import te, topi

import dlhub
from dlhub._compiler.ir.nests import Nest, Opaque
from dlhub._compiler.ir.reading import outermost, read_nests
from dlhub._compiler.ir.writing import write_body
from dlhub._kernels.derivations import Mode, Request
from dlhub._kernels.kernel import core_of
from dlhub._transforms.derived import relative
from support.kernels import script

FRAME = """
@T.prim_func(s_tir=True)
def loops(x_handle: T.handle, at_handle: T.handle, y_handle: T.handle):
    m, n = T.int32(), T.int32()
    x = T.match_buffer(x_handle, (m, n), "float64")
    at = T.match_buffer(at_handle, (m,), "int32")
    y = T.match_buffer(y_handle, (m, n), "float64")
{}
"""
# Each body, and the kinds of its stages or the reason why it is opaque.
# fmt: off
CASES = {
    "a map": ("""
for j, i in T.grid(n, m):
  y[i, j] = x[at[i], j] * 2.0""", "map"),
    "fused and split loops": ("""
for f, g in T.grid((m * n + 3) // 4, 4):
  k = f * 4 + g
  if k < m * n:
    y[k // n, k % n] = x[k // n, k % n]""", "map"),
    "a local total": ("""
for i in range(m):
  total = T.float64(0)
  for j in range(n):
    total = total + x[i, j]
  for j in range(1, n):
    y[i, j] = x[i, j] - total""", "map reduction map"),
    "a start in the first iteration": ("""
for j, i in T.grid(n, m):
  if j == 0:
    y[i, 0] = x[i, 0]
  y[i, 0] = y[i, 0] * x[i, j]""", "map reduction"),
    "a row of scratch": ("""
row = T.alloc_buffer((n,), "float64")
for i in range(m):
  for j in range(n):
    row[j] = x[i, j] * x[i, j]
  for j in range(n):
    y[i, j] = row[n - 1 - j]""", "map map"),
    "a triangle": ("""
for i in range(m):
  for k in range(i):
    y[i, 0] = y[i, 0] + x[k, 0]""", "reduction"),
    "two values": ("""
best = T.alloc_buffer((m,), "float64")
rises = T.alloc_buffer((m,), "float64")
for i in range(m):
  best[i] = -9.0
  rises[i] = 0.0
for i, j in T.grid(m, n):
  high: T.let[T.float64] = T.max(best[i], x[i, j])
  count: T.let[T.float64] = rises[i] + T.float64(high > best[i])
  best[i] = high
  rises[i] = count
for i in range(m):
  y[i, 0] = rises[i] * best[i]""", "map map reduction reduction map"),
    "a scatter": ("""
for i, j in T.grid(m, n):
  y[at[i], j] = y[at[i], j] + x[i, j]""", "scatter"),
    "a scan": ("""
for i, j in T.grid(m, n - 1):
  y[i, j + 1] = y[i, j] * 0.5 + x[i, j]""", "scan"),
    "a carried value": ("""
last = T.alloc_buffer((1,), "float64")
last[0] = 0.0
for i in range(m):
  y[i, 0] = last[0]
  last[0] = x[i, 0]""", "map passes"),
    "a name for what changes": ("""
for i in range(m):
  first: T.let[T.float64] = y[i, 0]
  for j in range(n):
    y[i, 0] = y[i, 0] + first""", "changed"),
    "a condition that changes": ("""
for i in range(m):
  if y[i, 0] > 0.0:
    y[i, 0] = -1.0
  else:
    y[i, 1] = 7.0""", "condition"),
    "a search": ("""
for i in range(m):
  y[i, 0] = x[i, 0]
  while y[i, 0] > 1.0:
    y[i, 0] = y[i, 0] / 2.0""", "neither"),
}
# fmt: on


def function_of(body):
    return script(FRAME.format(textwrap.indent(body, "    ")))


def nests_of(function):
    statements, scratch = outermost(function.body)
    return list(read_nests(statements, scratch)), scratch


def rewritten(function):
    nests, scratch = nests_of(function)
    steps = [step for nest in nests for step in getattr(nest, "stages", [nest])]
    scratch += [buffer for nest in nests for buffer in getattr(nest, "temporaries", ())]
    return write_body(function, steps, scratch)


@pytest.mark.parametrize("name", CASES)
def test_a_nest_is_read_as_what_it_is_and_keeps_its_values(name):
    body, expected = CASES[name]
    function = function_of(body)
    found = [
        each
        for nest in nests_of(function)[0]
        for each in (
            [nest.reason] if isinstance(nest, Opaque) else [s.kind.name for s in nest.stages]
        )
    ]
    for actual, wanted in zip(found, expected.split(), strict=True):
        assert wanted in actual.lower()
    numbers = np.random.default_rng(0)
    x, y = numbers.integers(-4, 5, (2, 5, 3)).astype(float)
    results = [y.copy(), y.copy()]
    for each, result in zip((function, rewritten(function)), results, strict=True):
        signature = "x: f64[m, n], at: i32[m], inout y: f64[m, n]"
        dlhub.kernel(each, signature, schedule=False)(x, np.int32([4, 0, 4, 2, 1]), result)
    assert not np.array_equal(results[0], y)
    np.testing.assert_array_equal(*results)


def test_an_argmax_is_a_reduction_of_two_values_whose_maximum_stands_alone():
    x = te.placeholder((te.var("m"), 7))
    function = te.create_prim_func([x, topi.argmax(x, 1)])
    (search, _), _ = nests_of(function)
    assert isinstance(search, Nest)
    assert [len(stage.reduction.companions) for stage in search.stages if stage.reduction] == [1, 0]
    values = np.random.default_rng(0).standard_normal((5, 7), np.float32)
    assert dlhub.kernel(rewritten(function))(values).tolist() == values.argmax(1).tolist()


def test_a_gather_by_a_computed_index_has_a_gradient():
    @dlhub.kernel
    def best(scores, x):
        places = topi.argmax(scores, 1)
        return te.compute(places.shape, lambda i: x[i, places[i]] * scores[i, places[i]])

    def in_torch(scores, x):
        return (x * scores).gather(1, scores.argmax(1, keepdim=True))[:, 0]

    inputs = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    ours, theirs = (
        torch.func.vmap(torch.func.grad(lambda *a, f=f: f(*a).sum(), (0, 1)))(*inputs)
        for f in (best, in_torch)
    )
    torch.testing.assert_close(ours, theirs)


def test_an_opaque_statement_costs_only_its_own_schedule_and_gradient():
    kernel = dlhub.kernel(
        function_of("""
halvings = T.alloc_buffer((m,), "int32")
for i in range(m):
  halvings[i] = 0
  left = x[i, 0]
  while left > 1.0:
    left = left / 2.0
    halvings[i] = halvings[i] + 1
for i, j in T.grid(m, n):
  y[i, j] = x[i, j] * x[i, j] * T.float64(halvings[i] + at[i])""")
    )
    assert "T.vectorized" in kernel.script()
    x = torch.tensor([[8.0, 1], [2, 3]], dtype=torch.float64, requires_grad=True)
    kernel(x, torch.tensor([0, 1], dtype=torch.int32)).sum().backward()
    assert x.grad.tolist() == [[48, 6], [8, 12]]


def test_a_scan_is_mapped_in_one_call():
    signature = "x: f64[m, n], at: i32[m], out y: f64[m, n]"
    start = "\nfor i in range(m):\n  y[i, 0] = x[i, 0]"
    kernel = dlhub.kernel(function_of(start + CASES["a scan"][0]), signature)
    x, at = torch.arange(24.0).double().reshape(2, 3, 4), torch.zeros(3, dtype=torch.int32)
    assert relative(core_of(kernel), Request(Mode.BATCHED, (0,), (2,))).kernel is not None
    expected = torch.stack([kernel(each, at) for each in x])
    torch.testing.assert_close(torch.func.vmap(kernel, (0, None))(x, at), expected)
