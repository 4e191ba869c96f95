"""Puts a dataflow's steps in an order in which they can run, with a loop around each cycle."""

import graphlib
from collections import defaultdict
from collections.abc import Iterator

from dlhub._compiler.analysis.polynomials import polynomial, symbol
from dlhub._compiler.ir.nests import Recurrence, Step
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.transforms.gradients.dataflow import Dataflow
from dlhub._kernels.derivations import NotDerivableError


def in_running_order(flow: Dataflow, steps: list[Step]) -> list[Step | Recurrence]:
    if not flow.ahead:
        return list(steps)
    writers = defaultdict(list)
    for step in steps:
        for buffer in step.writes:
            writers[buffer].append(step)
    sources = {step: [w for buffer in step.reads for w in writers[buffer]] for step in steps}
    before = {step: set(_reachable(step, sources)) for step in steps}
    cycle_of = {
        step: tuple(s for s in steps if s is step or (s in before[step] and step in before[s]))
        for step in steps
    }
    order = graphlib.TopologicalSorter[tuple[Step, ...]]()
    for step, cycle in cycle_of.items():  # in the order written, so that each process agrees
        order.add(cycle, *(cycle_of[s] for s in steps if s in sources[step] and s not in cycle))
    return [
        _recurrence(flow, cycle) if _is_cycle(flow, cycle) else cycle[0]
        for cycle in order.static_order()
    ]


def _reachable(step: Step, sources: dict[Step, list[Step]]) -> Iterator[Step]:
    seen, pending = set[Step](), list(sources[step])
    while pending:
        if (found := pending.pop()) not in seen:
            seen.add(found)
            pending += sources[found]
            yield found


def _is_cycle(flow: Dataflow, steps: tuple[Step, ...]) -> bool:
    return bool(steps[1:] or steps[0].writes & steps[0].reads & flow.ahead)


def _recurrence(flow: Dataflow, cycle: tuple[Step, ...]) -> Recurrence:
    """Each stage's step is the axis by which it reads the history of another."""
    stages = list(map(flow.as_stage, cycle))
    written = {stage.buffer for stage in stages}
    dimensions = dict.fromkeys(written & flow.ahead, 0)
    axes, now, offsets = dict[Stage, Axis](), dict[Stage, list[Stage]](), set[int]()
    while unknown := [stage for stage in stages if stage not in axes]:
        stage, load = next((s, x) for s in unknown for x in s.loads if x.source in dimensions)
        axes[stage] = _step_in(stage, load.indices[dimensions[load.source]])[0]
        dimensions.setdefault(stage.buffer, stage.axes.index(axes[stage]))
    for stage in stages:
        now[stage] = []
        for load in (each for each in stage.loads if each.source in written):
            axis, offset = _step_in(stage, load.indices[dimensions[load.source]])
            if axis is not axes[stage] or stage.axes.index(axis) != dimensions[stage.buffer]:
                raise NotDerivableError("its recurrence runs along two axes")
            offsets.add(offset)
            now[stage] += [s for s in stages if s.buffer.same_as(load.source) and not offset]
    if min(offsets) < 0 < max(offsets):
        raise NotDerivableError("its recurrence runs both ways")
    ordered = tuple(graphlib.TopologicalSorter(now).static_order())
    return Recurrence(ordered, tuple(axes[stage] for stage in ordered), max(offsets) > 0)


def _step_in(stage: Stage, position: Expr) -> tuple[Axis, int]:
    """The axis of `stage` that an index follows, and how far ahead of it the index is."""
    form = polynomial(position)
    for axis in stage.axes if not stage.in_place else ():
        if not (offset := form - symbol(axis.var)).atoms:
            return axis, offset.constant
    raise NotDerivableError("one step of its recurrence needs all the others")
