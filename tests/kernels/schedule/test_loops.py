"""Hand-written loops: those that are independent get a schedule, and the rest keep their order."""

import textwrap

import numpy as np
import pytest

import dlhub
from support.kernels import script
from support.schedules import assert_as_written

FRAME = """
@T.prim_func{dialect}
def loops(x_handle: T.handle, at_handle: T.handle, y_handle: T.handle):
    m, n = T.int64(), T.int64()
    x = T.match_buffer(x_handle, (m, n), "float32")
    at = T.match_buffer(at_handle, (m,), "int32")
    y = T.match_buffer(y_handle, (m, n), "float32")
{body}
"""
CLEARED = "for i, j in T.grid(m, n):\n    y[i, j] = 0.0\n"
INDEPENDENT = {
    "elementwise": """
        for i, j in T.grid(m, n):
            y[i, j] = x[i, j] * 2.0""",
    "columns first": """
        for j, i in T.grid(n, m):
            y[i, j] = x[i, j] + 1.0""",
    "a branch": """
        for i, j in T.grid(m, n):
            if x[i, j] > 0.0:
                y[i, j] = x[i, j]
            else:
                y[i, j] = 3.0""",
    "a gather": """
        for i, j in T.grid(m, n):
            y[i, j] = x[at[i], j]""",
    "a local total": """
        for i in range(m):
            total = T.alloc_buffer((1,), "float32", scope="local")
            total[0] = 0.0
            for j in range(n):
                total[0] = total[0] + x[i, j]
            for j in range(n):
                y[i, j] = x[i, j] - total[0]""",
    "a named value": """
        for i, j in T.grid(m, n):
            twice = x[i, j] + x[i, j]
            y[i, j] = twice * twice""",
    "a product": """
        for i, j in T.grid(m, n):
            y[i, j] = 0.0
            for k in range(T.min(m, n)):
                y[i, j] = y[i, j] + x[i, k] * x[k, j]""",
    "a product with its terms in the middle": CLEARED
    + "for i, k, j in T.grid(m, T.min(m, n), n):\n    y[i, j] = y[i, j] + x[i, k] * x[k, j]",
}
DEPENDENT = {
    "a scan along rows": "for i, j in T.grid(m, n - 1):\n    y[i, j + 1] = y[i, j] + x[i, j]",
    "a scan down columns": "for i, j in T.grid(m - 1, n):\n    y[i + 1, j] = y[i, j] + x[i, j]",
    "a wavefront": "for i, j in T.grid(m - 1, n - 1):\n    y[i + 1, j] = y[i, j + 1] + x[i, j]",
    "a shift in place": "for i, j in T.grid(m - 1, n):\n    y[i, j] = y[i + 1, j] + x[i, j]",
    "a mirror in place": "for i, j in T.grid(m, n):\n    y[i, j] = y[i, n - 1 - j] + x[i, j]",
    "a scatter that adds": "for i, j in T.grid(m, n):\n    y[at[i], j] = y[at[i], j] + x[i, j]",
    "a scatter whose last write wins": "for i, j in T.grid(m, n):\n    y[at[i], j] = x[i, j]",
    "overlapping writes": "for i, j in T.grid(m, n):\n    y[0, (i + j) // (m + 1)] = x[i, j]",
    "halved places": "for i, j in T.grid(m, n):\n    y[i // 2, j // 2] = x[i, j]",
    "an ordered fold": "for i, j in T.grid(m, n):\n    y[i, 0] = x[i, j] - y[i, 0]",
    "only the last term": "for i, j in T.grid(m, n):\n    y[0, j] = x[i, j]",
    "a triangle": "for i in range(m):\n    for j in range(T.min(i, n)):\n        y[i, j] = x[i, j]",
    "some elements": "for i, j in T.grid(m, n):\n    if x[i, j] > 0.0:\n        y[i, j] = 5.0",
}
DIALECTS = ["(s_tir=True)", ""]


def kernels(body, dialect):
    source = FRAME.format(dialect=dialect, body=textwrap.indent(textwrap.dedent(body), "    "))
    signature = "x: f32[m, n], at: i32[m], out y: f32[m, n]"
    return [dlhub.kernel(script(source), signature, schedule=flag) for flag in (True, False)]


def compare(scheduled, written):
    numbers = np.random.default_rng(0)
    for m, n in [(1, 1), (3, 70), (67, 5), (300, 411)]:
        x = numbers.integers(-3, 4, (m, n)).astype(np.float32)
        assert_as_written(scheduled, written, [x, numbers.integers(m, size=m, dtype=np.int32)])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_loops_get_threads_and_vectors(name, dialect):
    scheduled, written = kernels(INDEPENDENT[name], dialect)
    compare(scheduled, written)
    for primitive in ("T.parallel", "T.vectorized"):
        assert primitive in scheduled.script()
        assert primitive not in written.script()


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", DEPENDENT)
def test_a_dependence_is_kept(name, dialect):
    compare(*kernels(CLEARED + DEPENDENT[name], dialect))
