"""Runs the stages around a reduction a row at a time, so that each finds the row in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from dlhub._compiler.cpu.schedule.rules.reduction import row_of
from dlhub._compiler.ir.coalescing import coalesced
from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.nests import Step
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import are_equal, index, loads_in, uses, with_accesses
from dlhub._compiler.tir.nodes import dtype_of


@dataclass(frozen=True)
class RowGroup:
    """Stages that run one after another at each point of `axes`, with `buffers` of their own."""

    axes: tuple[Axis, ...]
    stages: list[Stage]
    buffers: list[Buffer]


def grouped(steps: Sequence[Step], temporaries: set[Buffer]) -> list[Step | RowGroup]:
    """`steps`, with each reduction along rows joined by the neighbours that keep to those rows."""
    done: list[Step | RowGroup] = []
    free = at = 0  # the first step that is in no group yet, and the one in hand
    while at < len(steps):
        first, end, seed = at, at + 1, steps[at]
        axes = seed.axes if isinstance(seed, Stage) and row_of(coalesced(seed)) else ()
        if axes:
            while end < len(steps) and _by_row(steps[first : end + 1], axes):
                end += 1
            while first > free and _by_row(steps[first - 1 : end], axes):
                first -= 1
        if end - first > 1:
            elsewhere = (*steps[:first], *steps[end:])
            private = temporaries.difference(*(other.reads | other.writes for other in elsewhere))
            done += [*steps[free:first], _group(steps[first:end], axes, private)]
            free = end
        at = end
    return [*done, *steps[free:]]


def _by_row(steps: Sequence[Step], axes: tuple[Axis, ...]) -> list[Stage]:
    """What each step does for one row, if no row needs what another writes. Else nothing."""
    stages = []
    for step in steps:
        if not isinstance(step, Stage) or len(step.axes) < len(axes) or Contraction.of(step):
            return []
        pairs = list(zip(step.axes, axes, strict=False))
        if not all(are_equal(own.extent, shared.extent) for own, shared in pairs):
            return []
        stage = step.substituted({own.var: shared.var for own, shared in pairs})
        stages.append(replace(stage, axes=step.axes[len(axes) :]))
    for stage in stages:
        accesses = [other.element for other in stages if other.buffer.same_as(stage.buffer)]
        accesses += loads_in([other.expressions for other in stages], stage.buffer)
        places = {_row_dimensions(access, axes) for access in accesses}
        if len(places) > 1 or None in places:
            return []
    return stages


def _row_dimensions(access: Expr, axes: tuple[Axis, ...]) -> tuple[int, ...] | None:
    """Which dimension each of `axes` indexes, if each is one index and no part of another."""
    found = [[d for d, i in enumerate(access.indices) if uses(i, axis.var)] for axis in axes]
    is_plain = all(
        len(own) == 1 and access.indices[own[0]].same_as(axis.var)
        for own, axis in zip(found, axes, strict=True)
    )
    return tuple(own[0] for own in found) if is_plain else None


def _group(steps: Sequence[Step], axes: tuple[Axis, ...], private: set[Buffer]) -> RowGroup:
    stages, rows = _by_row(steps, axes), {}
    for stage in stages:
        if stage.buffer in private:
            dropped = _row_dimensions(stage.element, axes) or ()
            kept = [d for d in range(len(stage.indices)) if d not in dropped]
            shape = [stage.buffer.ty.shape[d] for d in kept] or [index(1)]
            row = tirx.decl_buffer(shape, dtype_of(stage.buffer), stage.buffer.name)
            rows[stage.buffer] = row, kept

    def in_row(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
        if buffer not in rows:
            return buffer, indices
        row, kept = rows[buffer]
        return row, [indices[d] for d in kept] or [index(0)]

    stages = [stage.mapped(lambda node: with_accesses(node, in_row)) for stage in stages]
    return RowGroup(axes, stages, [row for row, _ in rows.values()])
