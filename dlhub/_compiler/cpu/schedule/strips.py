"""Loops that run in order, such as scans and scatters, in lanes across their independent axes.

The steps around such a loop join it, a strip at a time. What passes between them then takes only a
strip's memory, stays in the cache, and is laid out along the lanes.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from dlhub._compiler.cpu.schedule import lanes, slices
from dlhub._compiler.cpu.schedule.checks import with_checks_first
from dlhub._compiler.cpu.schedule.inlining import with_operands_inlined
from dlhub._compiler.cpu.schedule.processor import MIN_LANES, Processor
from dlhub._compiler.cpu.schedule.searches import as_reductions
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


class _Group(NamedTuple):
    """The steps from `first` to before `end`, as a slice, and the buffers that only they use."""

    whole: Slice
    first: int
    end: int
    private: set[Buffer]


def with_strips(given: Sequence[Step], temporaries: set[Buffer], cpu: Processor) -> list[Step]:
    """The steps, with each such loop and the neighbours that can join it as one `Scheduled`."""
    if all(isinstance(step, Stage) for step in given):
        return list(given)
    steps = [part for step in with_checks_first(given) for part in as_reductions(step)]
    steps = with_operands_inlined(steps, temporaries)
    at = 0
    while at < len(steps):
        best = None
        for seed in _seeds(steps[at]):
            group = _grown(seed, steps, at, temporaries)
            # With an axis fewer, a step that reduces along it may join, and take the results.
            is_closed = steps[at].writes & temporaries <= group.private
            best = group if best is None or is_closed else best
            if is_closed:
                break
        if best:
            nest = lanes.in_lanes(best.whole.owning(best.private).coalesced(), cpu)
            steps[best.first : best.end], at = [Scheduled(nest)], best.first
        at += 1
    return steps


def _seeds(step: Step) -> Iterator[Slice]:
    """A loop that runs in order, sliced along all its independent axes, and along all but one."""
    if isinstance(step, Stage) or (nest := slices.as_loops(step)) is None:
        return
    whole = slices.shared_axes(nest)
    is_ragged = loads_in([loop.extent for loop in find(nest, tirx.For)])
    if not whole.axes or not _depth(whole.body) or (is_ragged and whole.axes[1:]):
        return  # ragged.py makes plain reductions of the last kind
    scatters = loads_in([store.indices for store in find(nest, tirx.BufferStore)])
    fewer = slices.along(nest, whole.axes[:-1]) if whole.axes[1:] else ()
    for each in itertools.chain([whole], itertools.islice(fewer, 1)):
        is_shallow = scatters or _depth(each.body) <= _MAX_DEPTH
        is_long = not each.coalesced().axes[-1].is_under(MIN_LANES)
        if is_shallow and is_long and lanes.run_in_step(each):
            yield each


def _grown(whole: Slice, steps: Sequence[Step], at: int, temporaries: set[Buffer]) -> _Group:
    first, end, depth = at, at + 1, _depth(whole.body)
    while end < len(steps) and (both := _joined(whole, steps[end], depth, is_first=False)):
        whole, end = both, end + 1
    while first and (both := _joined(whole, steps[first - 1], depth, is_first=True)):
        whole, first = both, first - 1
    elsewhere = (each.reads | each.writes for each in (*steps[:first], *steps[end:]))
    return _Group(whole, first, end, temporaries.difference(*elsewhere))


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
