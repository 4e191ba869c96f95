"""Kernels whose loops are no plain stages, each with its arguments and what NumPy makes of them."""

import numpy as np
import tvm
from tvm import te, topi
from tvm.script import tirx as T

from .kernels import named, size

NUMBERS = np.random.default_rng(0)
GRID = NUMBERS.integers(-9, 9, (7, 300)).astype(np.float32)
PLACES = NUMBERS.integers(0, 5, 300).astype(np.int32)


def cumsum(axis):
    x = te.placeholder((size("n"), size("m")), name="x")
    return named("cumsum", [x, topi.cumsum(x, axis)])


@T.prim_func(s_tir=True)
def running_total(a: T.handle, b: T.handle):
    n, m = T.int32(), T.int32()
    x, y = T.match_buffer(a, (n, m), "float32"), T.match_buffer(b, (n, m), "float32")
    for t, j in T.grid(n, m):
        with T.sblock("step"):
            vt, vj = T.axis.remap("SS", [t, j])  # though each row needs the last
            y[vt, vj] = T.if_then_else(vt > 0, y[T.max(vt - 1, 0), vj], 0.0) + x[vt, vj]


@T.prim_func(s_tir=True)
def scatter_rows(a: T.handle, b: T.handle, c: T.handle):
    n, m = T.int64(), T.int64()
    x, places = T.match_buffer(a, (n, m), "float32"), T.match_buffer(b, (n,), "int32")
    y = T.match_buffer(c, (5, m), "float32")
    for i, j in T.grid(5, m):
        with T.sblock("zero"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[vi, vj] = 0.0
    for i, j in T.grid(n, m):
        with T.sblock("add"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[places[vi], vj] += x[vi, vj]


@T.prim_func
def histogram(a: T.handle, counts: T.Buffer((5,), "int32")):
    n = T.int32()
    places = T.match_buffer(a, (n,), "int32")
    for i in range(5):
        counts[i] = 0
    for i in range(n):
        counts[places[i]] += 1


@T.prim_func
def second_half_less_its_total(a: T.handle, b: T.handle):
    n = T.int32()
    x, y = T.match_buffer(a, (n,), "int32"), T.match_buffer(b, (n,), "int32")
    half: T.int32 = n // 2
    for i in range(half):
        y[i] = x[i]
    total: T.int32 = 0
    for i in range(half, n):
        total += x[i]
    for i in range(half, n):
        y[i] = x[i] - total


@T.prim_func
def sorted_rows(a: T.handle, b: T.handle):
    n, m = T.int32(), T.int32()
    x, y = T.match_buffer(a, (n, m), "float32"), T.match_buffer(b, (n, m), "float32")
    for i in T.parallel(n):
        row = T.alloc_buffer((m,), "float32")
        for j in range(m):
            place: T.int32 = j
            while place > 0:
                if row[place - 1] <= x[i, j]:
                    break
                row[place] = row[place - 1]
                place -= 1
            row[place] = x[i, j]
        for j in range(m):
            y[i, j] = row[j]


@T.prim_func(s_tir=True)
def through_a_view(x: T.Buffer((7, 300), "float32"), y: T.Buffer((7, 300), "float32")):
    source = T.decl_buffer((2100,), "float32", data=x.data)
    result = T.decl_buffer((2100,), "float32", data=y.data)
    for i in range(525):
        for j in T.vectorized(4):
            result[i * 4 + j] = source[i * 4 + j] + 1.0


def scheduled_for_a_cpu():
    x = te.placeholder((size("n"), size("m")), name="x")
    schedule = tvm.s_tir.Schedule(
        named("squares", [x, te.compute(x.shape, lambda *i: x[i] * x[i], "y")])
    )
    rows, columns = schedule.get_loops(schedule.get_sblock("y"))
    schedule.parallel(rows)
    schedule.vectorize(schedule.split(columns, [None, 8])[1])
    return schedule.mod["main"]


def _scattered():
    totals = np.zeros((5, 7), np.float32)
    np.add.at(totals, PLACES, GRID.T)
    return totals


CASES = {
    "cumsum-down": (cumsum(0), [GRID], GRID.cumsum(0)),
    "cumsum-across": (cumsum(1), [GRID], GRID.cumsum(1)),
    "scan": (running_total, [GRID.T], GRID.T.cumsum(0)),
    "scatter": (scatter_rows, [GRID.T, PLACES], _scattered()),
    "histogram": (histogram, [PLACES], np.bincount(PLACES).astype(np.int32)),
    "variables": (
        second_half_less_its_total,
        [PLACES],
        np.concatenate([PLACES[:150], PLACES[150:] - PLACES[150:].sum(dtype=np.int32)]),
    ),
    "sort": (sorted_rows, [GRID[:, :40]], np.sort(GRID[:, :40])),
    "view": (through_a_view, [GRID], GRID + 1),
    "cpu-schedule": (scheduled_for_a_cpu(), [GRID], GRID * GRID),
}
