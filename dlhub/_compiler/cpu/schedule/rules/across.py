"""Rows that a vector can't run along: it takes one element from each of several rows instead.

A row may be too short, or its terms may have to keep their order. Where only the call tells how
long the rows are, the kernel has these loops beside those of the general rule.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import tirx

from dlhub._compiler.analysis.linear import step_of
from dlhub._compiler.arithmetic import sums
from dlhub._compiler.cpu.schedule import lanes
from dlhub._compiler.cpu.schedule.branches import outermost_reads
from dlhub._compiler.cpu.schedule.operands import copied
from dlhub._compiler.cpu.schedule.processor import Processor
from dlhub._compiler.cpu.schedule.slices import Slice
from dlhub._compiler.ir.stages import Axis, Stage, joint_extent
from dlhub._compiler.ir.writing import at_one_point, local_buffer, looped
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import (
    conjuncts,
    constant,
    distinct,
    index,
    loads_in,
    replaced,
    same,
    simplified,
    substituted,
    uses,
)
from dlhub._compiler.tir.nodes import dtype_of, is_float
from dlhub._compiler.transforms.rows import RowGroup, is_scattered, may_reorder, row_of

_SHORT = 16
_SHORT_WINDOWED = 32  # most of such a row's vectors meet an edge
_MAX_TOTALS = 9  # that one slice keeps at once


def schedule(stage: Stage, cpu: Processor, general: Callable[[], Stmt]) -> Stmt:
    """These loops where they are faster, and `general` elsewhere."""
    if not stage.axes or stage.guards or cpu.lanes(stage) == 1:
        return general()
    loads, row, last = distinct(loads_in(stage.expressions)), row_of(stage), stage.axes[-1]
    windows = [load for load in loads if stage.is_window(load)]
    gathers = [x for x in loads if is_scattered(x, last)] if stage.reduction else []
    if gathers and not (row and may_reorder(stage) and cpu.lanes_along(stage, row) > 1):
        for axis in reversed(stage.axes[:-1]):  # its terms may lie along another of its axes
            if all(step_of(load, axis.var) == 1 for load in gathers):
                outer = (other for other in stage.axes[:-1] if other is not axis)
                whole = Slice((*outer, axis), _loops(replace(stage, axes=(last,))))
                if not axis.is_under(cpu.bits // 32) and lanes.run_in_step(whole):
                    return lanes.in_lanes(whole, cpu)
        if not windows and any(_lies_along(load, stage.reduced) for load in gathers):
            whole = Slice(stage.axes, _loops(replace(stage, axes=())))
            if not last.is_under(cpu.bits // 32):
                return _where(tirx.const(True, "bool"), whole, cpu, general)
    if not stage.reduction and (shared := _sharing_places(stage, loads)):
        outer = (axis for axis in stage.axes if axis is not shared)
        whole = Slice(tuple(outer), _loops(replace(stage, axes=(shared,))))
        return _where(tirx.const(True, "bool"), whole, cpu, general)
    row = row or last
    if not windows and not all(_lies_along(x, [row]) for x in loads if uses(x, row.var)):
        return general()
    crossed = [axis for axis in stage.axes if axis is not row]
    while crossed and (crossed[-1].is_under(cpu.bits // 32) or _slides(crossed[-1], windows)):
        crossed.pop()
    is_short = _is_short(row, stage, _SHORT_WINDOWED if windows else _SHORT, cpu)
    if not crossed or constant(is_short) == 0:
        return general()
    own = replace(stage, axes=stage.axes[len(crossed) :])
    if not windows:
        return _where(is_short, Slice(tuple(crossed), _loops(own)), cpu, general)
    has_points = (axis.extent > 0 for axis in (*own.axes, *own.reduced))
    whole = Slice(tuple(crossed), _from_copies(own, crossed[-1]))
    return _where(simplified(tirx.all(is_short, *has_points)), whole, cpu, general)


def schedule_group(group: RowGroup, cpu: Processor, general: Callable[[], Stmt]) -> Stmt:
    """The same for stages that run a row at a time."""
    sizes = distinct(joint_extent((*stage.axes, *stage.reduced)) for stage in group.stages)
    is_short = simplified(tirx.all(*(size < _SHORT for size in sizes)))
    if constant(is_short) == 0 or any(stage.guards for stage in group.stages):
        return general()
    body = tirx.stmt_seq(*map(tirx.AllocBuffer, group.buffers), *map(_loops, group.stages))
    return _where(is_short, Slice(group.axes, body), cpu, general)


def _where(is_short: Expr, whole: Slice, cpu: Processor, general: Callable[[], Stmt]) -> Stmt:
    if whole.axes[-1].is_under(cpu.bits // 32) or not lanes.run_in_step(whole):
        return general()
    if constant(is_short) == 1:
        return lanes.across_rows(whole, cpu)
    if not cpu.threads:  # it is a part of something larger, which isn't worth a second version
        return general()
    has_rows = whole.axes[-1].extent >= cpu.bits // 32
    return tirx.IfThenElse(
        tirx.And(is_short, has_rows),
        lanes.across_enough_rows(_bounded(whole, is_short), cpu),
        general(),
    )


def _bounded(whole: Slice, is_short: Expr) -> Slice:
    """It with a bound in sight on each short loop, so that no sum gets the code for a long one."""
    short = [test.a for test in conjuncts(is_short) if isinstance(test, tirx.LT)]

    def bounded(loop: Stmt) -> Stmt:
        if not any(same(loop.extent, size) for size in short):
            return loop
        return looped([Axis(loop.loop_var, tirx.min(loop.extent, sums.SHORT))], loop.body)

    return replace(whole, body=tvm_ffi.structural_map(whole.body, (tirx.For, bounded)))


def _sharing_places(stage: Stage, loads: Sequence[Expr]) -> Axis | None:
    """An axis all along which it samples at the same places, which it computes from floats.

    With that axis innermost, LLVM computes each vector of places once.
    """
    computed = [i for load in loads for i in load.indices if any(map(is_float, loads_in(i)))]
    if not uses(computed, stage.axes[-1].var):
        return None
    shared = (axis for axis in reversed(stage.axes) if not uses(computed, axis.var))
    return next((axis for axis in shared if not axis.is_under(2)), None)


def _is_short(row: Axis, stage: Stage, limit: int, cpu: Processor) -> Expr:
    """Whole vectors along a row of the output are as fast as can be."""
    is_whole = row in stage.axes and (constant(row.extent) or 1) % cpu.lanes(stage) == 0
    return simplified(row.extent < (0 if is_whole and limit == _SHORT else limit))


def _lies_along(load: Expr, axes: Sequence[Axis]) -> bool:
    return any(load.indices[-1].same_as(axis.var) for axis in axes) if load.indices else False


def _slides(axis: Axis, windows: Sequence[Expr]) -> bool:
    """Whether a window moves with it."""
    positions = (i for load in windows for i in load.indices if not i.same_as(axis.var))
    return any(uses(position, axis.var) for position in positions)


def _loops(stage: Stage) -> Stmt:
    """A stage as plain loops. A few outputs take each term together, and share its work."""
    reduction, count = stage.reduction, constant(simplified(joint_extent(stage.axes)))
    if not reduction or not count or count > _MAX_TOTALS:
        return looped(stage.axes, at_one_point(stage))
    allocations, starts, updates, ends = [], [], [], []
    for point in itertools.product(*(range(int(axis.extent)) for axis in stage.axes)):
        total = local_buffer("total", dtype_of(reduction.accumulator), 1)
        values = {axis.var: index(i) for axis, i in zip(stage.axes, point, strict=True)}
        values[reduction.accumulator] = total[index(0)]
        initial, update, value, element = substituted(
            [reduction.initial, reduction.update, stage.value, stage.element], values
        )
        allocations.append(tirx.AllocBuffer(total))
        starts.append(tirx.BufferStore(total, initial, [index(0)]))
        updates.append(tirx.BufferStore(total, update, [index(0)]))
        ends.append(tirx.BufferStore(stage.buffer, value, element.indices))
    terms = looped(reduction.axes, tirx.stmt_seq(*updates))
    return tirx.stmt_seq(*allocations, *starts, terms, *ends)


def _from_copies(stage: Stage, point: Axis) -> Stmt:
    """A window reads each element many times, so a slice's operands are gathered only once."""
    inner, copies, changes = [*stage.axes, *stage.reduced], list[Stmt](), []
    for operand in distinct(outermost_reads(stage.reduction.update if stage.reduction else [])):
        if uses(operand, point.var) and (found := copied(operand, inner)):
            copies += [tirx.AllocBuffer(found[0].buffer), _loops(found[0])]
            changes.append((operand, found[1]))
    return tirx.stmt_seq(*copies, _loops(stage.with_values(lambda x: replaced(x, changes))))
