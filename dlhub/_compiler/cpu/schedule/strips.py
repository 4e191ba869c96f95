"""Loops that run in order, such as scans and scatters, in lanes across their independent axes.

The steps around such a loop join it, a strip at a time. What passes between them then takes only a
strip's memory, stays in the cache, and is laid out along the lanes.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from dlhub._compiler.analysis.dependences import is_transparent
from dlhub._compiler.arithmetic.sealing import functions_in
from dlhub._compiler.cpu.schedule import lanes, slices
from dlhub._compiler.cpu.schedule.processor import MIN_LANES, Processor
from dlhub._compiler.cpu.schedule.searches import as_reductions
from dlhub._compiler.cpu.schedule.slices import Slice
from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.nests import Opaque, Step
from dlhub._compiler.ir.stages import Stage
from dlhub._compiler.tir.aliases import Buffer, Stmt
from dlhub._compiler.tir.expressions import distinct, index, loads_in, replaced, same, substituted
from dlhub._compiler.tir.nodes import find

_MAX_DEPTH = 2  # more loops than this hold a product or a window, whose own rules do better


class Scheduled(Opaque):
    """A statement that has its schedule already."""


def with_strips(steps: Sequence[Step], temporaries: set[Buffer], cpu: Processor) -> list[Step]:
    """`steps`, with each such loop and the neighbours that can join it as one `Scheduled` step."""
    done, rest = list[Step](), [part for step in steps for part in as_reductions(step)]
    while rest:
        step = rest.pop(0)
        if isinstance(step, Stage):
            done.append(step)
            continue
        while done and (fused := _with_operand(step, done[-1], temporaries, [*done[:-1], *rest])):
            step, _ = fused, done.pop()
        if (whole := _seed(step)) is None:
            done.append(step)
            continue
        depth = _depth(whole.body)
        while rest and (both := _joined(whole, rest[0], depth, is_first=False)):
            whole, _ = both, rest.pop(0)
        while done and (both := _joined(whole, done[-1], depth, is_first=True)):
            whole, _ = both, done.pop()
        private = temporaries.difference(*(each.reads | each.writes for each in (*done, *rest)))
        done.append(Scheduled(lanes.in_lanes(whole.owning(private), cpu)))
    return done


def _with_operand(
    step: Opaque, producer: Step, temporaries: set[Buffer], others: Sequence[Step]
) -> Opaque | None:
    """`step`, computing a cheap map for itself, if it alone reads that, and each element once."""
    if not isinstance(producer, Stage) or producer.reduction or producer.buffer not in temporaries:
        return None
    nest, buffer = step.statement, producer.buffer
    if any(buffer in other.reads | other.writes for other in others) or not is_transparent(nest):
        return None
    if step.writes & (producer.reads | producer.writes) or producer.writes & producer.reads:
        return None
    if functions_in(producer.value):
        return None
    loads, points = distinct(loads_in(nest, buffer)), [axis.var for axis in producer.axes]
    loops = {loop.loop_var for loop in find(nest, tirx.For)}
    if (
        len(loads) != 1
        or set(loads[0].indices) != loops
        or not same(list(producer.indices), points)
    ):
        return None
    value = substituted(
        producer.value, dict(zip(points, map(index, loads[0].indices), strict=True))
    )
    return Opaque(replaced(nest, [(loads[0], value)]))


def _seed(step: Opaque) -> Slice | None:
    if (nest := slices.as_loops(step)) is None:
        return None
    whole = slices.shared_axes(nest)
    axes, body = list(whole.axes), whole.body
    if axes[1:] and axes[-1].is_under(MIN_LANES):  # such as an image's channels
        axes[-2:] = axes[-1], axes[-2]
    if not axes or axes[-1].is_under(MIN_LANES) or not (depth := _depth(body)):
        return None
    whole = replace(whole, axes=tuple(axes))
    if loads_in([loop.extent for loop in find(body, tirx.For)]) and axes[1:]:
        return None  # for each row it is a plain reduction: see ragged.py
    scatters = loads_in([store.indices for store in find(body, tirx.BufferStore)])
    return whole if (depth <= _MAX_DEPTH or scatters) and lanes.run_in_step(whole) else None


def _joined(whole: Slice, step: Step, depth: int, *, is_first: bool) -> Slice | None:
    if isinstance(step, Scheduled) or (isinstance(step, Stage) and Contraction.of(step)):
        return None
    nest = slices.as_loops(step)
    for own in slices.along(nest, whole.axes) if nest else ():
        both = own.then(whole) if is_first else whole.then(own)
        if both and _depth(own.body) <= min(depth, _MAX_DEPTH) and lanes.run_in_step(own):
            return both
    return None


def _depth(body: Stmt) -> int:
    """How deep its loops are nested."""
    return max((1 + _depth(loop.body) for loop in find(body, tirx.For)), default=0)
