"""Shows that picking an element from each row, and the gradient of that, keep to their rows.

Before:  rows[i] = i                           After:
         y[i] = z[rows[i], t[i]]                       y[i] = z[i, t[i]]
         g[i, j] = 0
         g[rows[i], t[i]] += dy[i]                     g[i, j] = 0 + dy[i] if j == t[i] else 0
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.ir.nests import Nest, Opaque, Step
from dlhub._compiler.ir.stages import Stage, StageKind
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.expressions import (
    INDEX,
    are_equal,
    constant,
    same,
    substituted,
    with_loads,
)
from dlhub._compiler.tir.nodes import dtype_of, find


def without_counting(statements: Sequence[Stmt], scratch: Collection[Buffer]) -> list[Stmt]:
    """`statements`, in which an element of `arange(n)` is its own index."""
    done = list(statements)
    for at in range(len(done)):  # a copy of one becomes one in turn
        if (found := _counting(done[at])) is None or found[0] not in scratch:
            continue
        buffer, dimension = found
        others = [*done[:at], *done[at + 1 :]]
        if not any(store.buffer.same_as(buffer) for store in find(others, tirx.BufferStore)):
            done[at + 1 :] = [_counted(later, buffer, dimension) for later in done[at + 1 :]]
    return [*map(_from_start, done)]


def _counting(statement: Stmt) -> tuple[Buffer, int] | None:
    """The buffer that it fills with the index along one dimension, and that dimension."""
    while isinstance(statement, tirx.For):
        statement = statement.body
    if not isinstance(statement, tirx.BufferStore) or dtype_of(statement.value) != INDEX:
        return None
    found = [d for d, position in enumerate(statement.indices) if position.same_as(statement.value)]
    return (statement.buffer, found[0]) if found else None


def _counted(statement: Stmt, buffer: Buffer, dimension: int) -> Stmt:
    return with_loads(statement, buffer, lambda load: load.indices[dimension].astype(INDEX))


def _from_start(statement: Stmt) -> Stmt:
    """An index counts from the end if it is negative, which a loop's never is."""
    counts = {loop.loop_var for loop in find(statement, tirx.For) if constant(loop.min) == 0}

    def chosen(choice: Expr) -> Expr:
        test = choice.condition
        is_never = isinstance(test, tirx.LT) and test.a in counts and constant(test.b) == 0
        return choice.false_value if is_never else choice

    return tvm_ffi.structural_map(statement, (tirx.Select, chosen))


def as_map(nest: Nest | Opaque, earlier: Sequence[Step]) -> tuple[Stage, Stage] | None:
    """If `nest` updates one element in each row of a constant: its filling, and a map for both."""
    if not isinstance(nest, Nest) or nest.is_tuned or nest.temporaries or len(nest.stages) != 1:
        return None
    (scatter,) = nest.stages
    if scatter.kind is not StageKind.SCATTER or not scatter.reduction or scatter.reduced:
        return None
    users = [step for step in earlier if scatter.buffer in step.reads | step.writes]
    fill = users[0] if len(users) == 1 else None
    if not isinstance(fill, Stage) or not isinstance(fill.value, tirx.FloatImm):
        return None
    if not same(list(fill.indices), [axis.var for axis in fill.axes]):
        return None
    own = {axis.var: axis for axis in scatter.axes}
    rows, tests = dict[Expr, Expr](), []
    for axis, position in zip(fill.axes, scatter.indices, strict=True):
        is_row = isinstance(position, ir.Var) and position in own and position not in rows
        if is_row and are_equal(own[position].extent, axis.extent):
            rows[position] = axis.var
        else:
            tests.append(tirx.EQ(axis.var, position))
    if not rows or len(rows) < len(own):
        return None
    value = substituted(scatter.reduction.update, {scatter.reduction.accumulator: fill.value})
    for condition in reversed([*scatter.conditions, *tests]):
        value = tirx.if_then_else(condition, value, fill.value)
    both = replace(fill, value=substituted(value, rows))
    return None if both.buffer in both.reads else (fill, both)
