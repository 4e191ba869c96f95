"""Stages that can run together a row at a time, because no row needs what another writes.

    total[j] = sum(x[k, j] for k)          for each j:  total[j] = sum(x[k, j] for k)
    y[i, j] = x[i, j] / total[j]     ->                 y[i, j] = x[i, j] / total[j] for each i

A row is a point of any axes that the stages share, so it may be a column in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.stages import Axis, Stage, joint_extent
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import are_equal, constant, uses

_Other = TypeVar("_Other")
_MAX_EXCESS = 4  # times the work of the row's own reduction


@dataclass(frozen=True)
class Group:
    """`stages` run one after another at each point of the axes of `seed`."""

    seed: Stage
    stages: list[Stage]
    whole: list[Stage]  # the same stages, each over all rows


def grouped(
    steps: Sequence[Stage | _Other], is_seed: Callable[[Stage], bool]
) -> list[Stage | Group | _Other]:
    """`steps`, with each seed, which is a reduction, joined by neighbours that keep to its rows."""
    done: list[Stage | Group | _Other] = []
    free = at = 0  # the first step that is in no group yet, and the one in hand
    while at < len(steps):
        first, end, seed, group = at, at + 1, steps[at], None
        if isinstance(seed, Stage) and is_seed(seed) and not Contraction.of(seed):
            while end < len(steps) and (larger := _group(seed, steps[first : end + 1])):
                group, end = larger, end + 1
            while first > free and (larger := _group(seed, steps[first - 1 : end])):
                group, first = larger, first - 1
        if group:
            done += [*steps[free:first], group]
            free = end
        at = end
    return [*done, *steps[free:]]


def _group(seed: Stage, steps: Sequence[object]) -> Group | None:
    whole = [step for step in steps if isinstance(step, Stage) and not step.in_place]
    if len(whole) < len(steps) or any(map(Contraction.of, whole)):
        return None
    stages = by_row(whole, seed, seed.axes)
    length = joint_extent(seed.reduced)
    most = _MAX_EXCESS * (constant(length) or 1)

    def suits_team(stage: Stage) -> bool:
        work = joint_extent((*stage.axes, *stage.reduced))
        return 0 < (constant(work) or 0) <= most or are_equal(work, length)

    return Group(seed, stages, whole) if stages and all(map(suits_team, stages)) else None


def by_row(stages: Sequence[Stage], seed: Stage, axes: Sequence[Axis]) -> list[Stage] | None:
    """What each stage does at one point of `axes`, which are some of those of `seed`.

    None unless the points are independent.
    """
    rows = list(stages)
    for axis in axes:
        own = _along(stages, seed, axis)
        if own is None or not all(each in row.axes for each, row in zip(own, rows, strict=True)):
            return None
        pairs = zip(rows, own, strict=True)
        others = [a.var for row, each in pairs for a in (*row.axes, *row.reduced) if a is not each]
        if uses(others, axis.var):  # stages may share a variable, and use it differently
            return None
        rows = [
            replace(row, axes=tuple(a for a in row.axes if a is not each)).substituted(
                {each.var: axis.var}
            )
            for row, each in zip(rows, own, strict=True)
        ]
    for buffer in {row.buffer for row in rows}:
        accesses = [x for row in rows for x in _accesses(row) if x.source.same_as(buffer)]
        places = {tuple(_dimension(x, axis) for axis in axes) for x in accesses}
        if len(places) > 1 or None in places.pop():
            return None
    return rows


def _along(stages: Sequence[Stage], seed: Stage, axis: Axis) -> list[Axis] | None:
    """The axis of each stage that is tied to `axis`, by indexing a dimension that it does."""
    found, tied = {seed: axis}, set[tuple[Buffer, int]]()
    for _ in stages:
        tied |= {each for stage, own in found.items() for each in _dimensions(stage, own)}
        for stage in stages:
            ties = (a for a in stage.axes if tied & _dimensions(stage, a))
            if stage not in found and (own := next(ties, None)):
                found[stage] = own
        if len(found) == len(stages):
            axes = [found[stage] for stage in stages]
            return axes if all(are_equal(a.extent, axis.extent) for a in axes) else None
    return None


def _accesses(stage: Stage) -> list[Expr]:
    return [stage.element, *stage.loads]


def _dimensions(stage: Stage, axis: Axis) -> set[tuple[Buffer, int]]:
    return {(x.source, d) for x in _accesses(stage) if (d := _dimension(x, axis)) is not None}


def _dimension(access: Expr, axis: Axis) -> int | None:
    """The one whose index is the variable of `axis` itself, if no other index uses that."""
    using = [d for d, position in enumerate(access.indices) if uses(position, axis.var)]
    return using[0] if len(using) == 1 and access.indices[using[0]].same_as(axis.var) else None
