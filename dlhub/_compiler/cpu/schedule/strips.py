"""Loops that run in order, such as scans and scatters, in lanes across their independent axes.

The steps around such a loop join it, a strip at a time. What passes between them then takes only a
strip's memory, stays in the cache, and is laid out along the lanes.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from dlhub._compiler.cpu.schedule import lanes, slices
from dlhub._compiler.cpu.schedule.processor import MIN_LANES, Processor
from dlhub._compiler.cpu.schedule.slices import Slice
from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.nests import Opaque, Step
from dlhub._compiler.ir.stages import Stage
from dlhub._compiler.tir.aliases import Buffer, Stmt
from dlhub._compiler.tir.expressions import loads_in
from dlhub._compiler.tir.nodes import find

_MAX_DEPTH = 2  # more loops than this hold a product or a window, whose own rules do better


class Scheduled(Opaque):
    """A statement that has its schedule already."""


def with_strips(steps: Sequence[Step], temporaries: set[Buffer], cpu: Processor) -> list[Step]:
    """`steps`, with each such loop and the neighbours that can join it as one `Scheduled` step."""
    done, rest = list[Step](), list(steps)
    while rest:
        step = rest.pop(0)
        if isinstance(step, Stage | Scheduled) or (whole := _seed(step)) is None:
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
