"""Computes a stage where its result is used, in place of storing it, where that saves work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from tvm import ir, tirx

from dlhub._compiler.cpu.schedule.operands import Contraction
from dlhub._compiler.cpu.schedule.processor import functions_in
from dlhub._compiler.ir.stages import Stage
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.indices import (
    constant,
    distinct,
    loads_in,
    substituted,
    uses,
    with_loads,
)
from dlhub._compiler.tir.nodes import buffers_in, dtype_of, find

Step: TypeAlias = Stage | Stmt
"""A stage, or a statement that runs as it is written."""

_MAX_NODES = 1000  # a chain of squares doubles in size at each link
_MAX_REPEATED_LOADS = 16


def fused(steps: Sequence[Step], temporaries: set[Buffer]) -> list[Step]:
    """`steps` without those of the `temporaries` that are better computed where they are read."""
    kept = list(steps)
    touched = [Touched(step) for step in steps]
    for at, producer in enumerate(kept):
        if not isinstance(producer, Stage) or producer.buffer not in temporaries:
            continue
        buffer = producer.buffer
        readers = [i for i, other in enumerate(touched) if buffer in other.read]
        if not readers or readers[0] <= at or not _is_plainly_indexed(producer):
            continue
        if sum(buffer in other.written for other in touched) > 1:
            continue
        if any(touched[at].read & other.written for other in touched[at : readers[-1] + 1]):
            continue
        consumers = [kept[i] for i in readers]
        if all(isinstance(step, Stage) for step in consumers) and _pays(producer, consumers):
            for i in readers:
                kept[i] = _inlined(producer, kept[i])
                touched[i] = Touched(kept[i])
            kept[at], touched[at] = None, Touched(None)
    return [step for step in kept if step is not None]


class Touched:
    """The buffers that a step may read and write."""

    def __init__(self, step: Step) -> None:
        if isinstance(step, Stage):
            self.read, self.written = step.reads(), {step.buffer}
        else:
            self.read = self.written = set(buffers_in(step))
            if not find(step, ir.Call):  # so nothing has a buffer's address
                self.written = {store.buffer for store in find(step, tirx.BufferStore)}


def _is_plainly_indexed(stage: Stage) -> bool:
    moving = [position for position in stage.indices if constant(position) is None]
    is_whole = all(
        constant(size) == 1
        for position, size in zip(stage.indices, stage.buffer.ty.shape, strict=True)
        if constant(position) is not None
    )
    return (
        is_whole and len(moving) == len(stage.axes) and set(moving) == {a.var for a in stage.axes}
    )


def _pays(producer: Stage, consumers: Sequence[Stage]) -> bool:
    loads = [loads_in(consumer.expressions, producer.buffer) for consumer in consumers]
    places = [distinct(own) for own in loads]
    is_once = len(places) == 1 == len(places[0]) and _is_read_once(places[0][0], consumers[0])
    if producer.fold:
        is_direct = all(isinstance(i, ir.Var | tirx.IntImm) for i in places[0][0].indices)
        return is_once and is_direct and not consumers[0].fold
    size = len(find(producer.value, ir.Expr))
    if any(len(own) > 1 and size * len(own) > _MAX_NODES for own in loads):
        return False
    if is_once or not _has_work(producer.value):
        return True
    if any(
        any(map(consumer.is_window, own)) and Contraction.of(consumer.in_groups())
        for consumer, own in zip(consumers, places, strict=True)
    ):
        return False  # its inner loop must do nothing but load
    repeated = sum(map(len, places)) * len(distinct(loads_in(producer.value)))
    return repeated <= _MAX_REPEATED_LOADS and not _is_costly(producer.value)


def _is_read_once(load: Expr, consumer: Stage) -> bool:
    """Whether each point of `consumer` reads an element of its own."""
    is_repeated = consumer.fold and loads_in(consumer.fold.update, load.source)
    axes = consumer.axes + (consumer.fold.axes if consumer.fold and is_repeated else ())
    return all(uses(load, axis.var) for axis in axes) and not consumer.is_window(load)


def _has_work(value: Expr) -> bool:
    return not isinstance(value, ir.TensorLoad | ir.Var | tirx.IntImm | tirx.FloatImm)


def _is_costly(value: Expr) -> bool:
    divides = any("float" in dtype_of(node) for node in find(value, tirx.Div))
    return divides or bool(functions_in([value]))


def _inlined(producer: Stage, consumer: Stage) -> Stage:
    def at(load: Expr) -> Stage:
        pairs = zip(producer.indices, load.indices, strict=True)
        values = {var: position for var, position in pairs if isinstance(var, ir.Var)}
        return producer.with_values(lambda node: substituted(node, values))

    if producer.fold:
        consumer = replace(consumer, fold=at(loads_in(consumer.value, producer.buffer)[0]).fold)
    return consumer.with_values(
        lambda node: with_loads(node, producer.buffer, lambda load: at(load).value)
    )
