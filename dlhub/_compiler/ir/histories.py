"""A recurrence as stages over all its steps at once, which is the form that has a derivative.

    for t in range(n):              before[t] = after[t - 1] if t >= 1 else h
        h = h * a[t] + x[t]   ->    now[t] = before[t] * a[t] + x[t]
        y[t] = h                    y[t] = now[t]
                                    after[t] = now[t]

Each buffer that carries a value from step to step gets a history, with the step as its first axis.
`after` is read before it is written. So these stages are equations and not a program, until a
`Recurrence` has put those that depend on each other back inside one loop.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.analysis.dependences import separating_loops
from dlhub._compiler.analysis.linear import at, coefficients
from dlhub._compiler.analysis.polynomials import polynomial
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.ir.combiners import combination
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.ir.stores import Groups, Resolver, UnreadableError, places_of
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import (
    constant,
    distinct,
    index,
    loads_in,
    replaced,
    uses,
    with_accesses,
)
from dlhub._compiler.tir.nodes import dtype_of, is_float
from dlhub._compiler.tir.scopes import Scope


def with_histories(groups: Groups, names: Resolver, ranges: Ranges) -> tuple[Groups, list[Buffer]]:
    """The same stores with no recurrence of floats, and the buffers that are read ahead."""
    done, ahead = list[list[Stage]](), list[Buffer]()
    stores = [*itertools.chain(*groups)]
    loops = dict.fromkeys(axis for store in stores for axis in store.axes)
    steps = [loop for loop in loops if any(map(is_float, _carried(loop, stores, ranges)))]

    def step_of(group: list[Stage]) -> list[Axis]:
        return [axis for axis in group[0].axes if axis in steps]

    for around, run in itertools.groupby(groups, step_of):
        if not around:
            done += run
            continue
        step, inside = around[-1], [store for group in run for store in _one_by_one(group)]
        outer = inside[0].axes[: inside[0].axes.index(step)]
        if any(_carried(loop, stores, ranges) for loop in outer):
            raise UnreadableError("it is a recurrence inside another")
        carried = _carried(step, inside, ranges)
        written = dict.fromkeys(store.buffer for store in inside)
        read = {buffer for s in inside for buffer in s.reads if not buffer.same_as(s.buffer)}
        histories = [
            _History(b, step, inside, names, ranges) for b in written if b in carried | read
        ]
        for history in histories:
            inside = [store.mapped(history.applied) for store in inside]
        first = [stage for history in histories for stage in history.first]
        last = [stage for history in histories for stage in history.last()]
        done += ([stage] for stage in (*first, *inside, *last))
        ahead += (history.after for history in histories)
    return done, ahead


def _carried(loop: Axis, stores: list[Stage], ranges: Ranges) -> set[Buffer]:
    """The buffers that pass from one iteration to another, other than as a plain reduction."""
    inside, found = [store for store in stores if loop in store.axes], set()
    for buffer in {store.buffer for store in inside}:
        places = [place for store in inside for place in places_of(store, buffer)]
        first, *others = (store for store in inside if buffer in store.reads | store.writes)
        # A loop of one iteration separates anything, even if it reads where no step writes.
        positions = distinct(i for indices, _ in places for i in indices if uses(i, loop.var))
        looks_back = constant(loop.extent) == 1 and len(positions) > 1
        is_apart = loop.var in separating_loops(places, ranges) and not looks_back
        if not is_apart and (others or not _accumulates(first)):
            found.add(buffer)
    return found


def _accumulates(store: Stage) -> bool:
    total = ir.Var("total", dtype_of(store.buffer))
    update = replaced(store.value, [(store.element, total)])
    return not uses([update, store.conditions], store.buffer) and bool(combination(update, total))


def _one_by_one(group: list[Stage]) -> list[Stage]:
    """Stores that are made at once, as their values and then the stores of those."""
    if not group[1:]:
        return group
    values = [replace(Stage.holding("next", s.value, s.axes), guards=s.guards) for s in group]
    return [*values, *(replace(s, value=v.element) for s, v in zip(group, values, strict=True))]


class _History:
    """What one buffer holds at each step: all of it, or the part that the step writes."""

    def __init__(
        self, buffer: Buffer, step: Axis, stores: list[Stage], names: Resolver, ranges: Ranges
    ) -> None:
        self._buffer, self._step = buffer, step
        self._loops = {axis.var for store in stores for axis in store.axes}
        self._shape = [*map(names.index, buffer.ty.shape)]
        indices = next(store for store in stores if store.buffer.same_as(buffer)).indices
        # The axis along which the steps write, if they do, and where one step writes on it.
        self._along = next((d for d, each in enumerate(indices) if uses(each, step.var)), None)
        self._place = index(0) if self._along is None else indices[self._along]
        is_counted = ranges.proves(step.extent >= 0, Scope())
        self._sizes = [step.extent if is_counted else tirx.max(step.extent, 0)]
        self._sizes += [size for d, size in enumerate(self._shape) if d != self._along]
        self._now, self.after = self._new(""), self._new("_after")
        self._by_delay = {0: self._now}
        self.first = [self._earlier(self._now, 1 if self._along is None else 0)]
        if any(self._delay(s.indices) for s in stores if s.buffer.same_as(buffer)):
            raise UnreadableError(f"one iteration writes what another does of {buffer.name}")

    def applied(self, root: Expr) -> Expr:
        """`root` with its accesses to the buffer going to the history."""

        def place(buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]]:
            # What a later step will write is still in the buffer itself.
            if not buffer.same_as(self._buffer) or (delay := self._delay(indices)) < 0:
                return buffer, indices
            if delay not in self._by_delay:
                self._by_delay[delay] = self._new("_before")
                self.first.append(self._earlier(self._by_delay[delay], delay))
            rest = [each for d, each in enumerate(indices) if d != self._along]
            return self._by_delay[delay], [self._step.var, *rest]

        for load in loads_in(root, self._buffer):  # inside TVM, a refusal would lose its class
            self._delay(load.indices)
        return with_accesses(root, place)

    def last(self) -> Iterator[Stage]:
        """The stages that end each step, and that leave the buffer as the loop would."""
        axes = step, *rest = self._axes()
        value = self._now[tuple(axis.var for axis in axes)]
        yield Stage(self.after, tuple(value.indices), value, axes)
        indices, is_inside = self._in_buffer(axes, 0)
        if self._along is None:
            value = self._now[(step.extent - 1, *indices)]
            yield Stage(self._buffer, indices, value, tuple(rest)).where(step.extent > 0)
        else:
            yield Stage(self._buffer, indices, value, axes).where(is_inside)

    def _delay(self, indices: Sequence[Expr]) -> int:
        """How many steps ago the element was written."""
        if self._along is None:
            return 0
        own, gap = polynomial(self._place), polynomial(self._place - indices[self._along])
        stride = (coefficients(own, [self._step.var]) or {}).get(self._step.var)
        others = uses(at(own, self._step.var, index(0)).expression, *self._loops)
        if stride is None or stride not in (1, -1) or gap.atoms or others or loads_in(self._place):
            raise UnreadableError(f"it reads {self._buffer.name} no fixed number of steps back")
        return gap.constant * stride.constant

    def _earlier(self, history: Buffer, delay: int) -> Stage:
        """The stage that fills `history` with what was there `delay` steps before each."""
        axes = step, *rest = self._axes()
        indices, is_inside = self._in_buffer(axes, delay)
        held = tirx.BufferLoad(self._buffer, list(indices))
        value = tirx.if_then_else(is_inside, held, tirx.const(0, dtype_of(held)))
        if delay:
            past = self.after[(step.var - delay, *(axis.var for axis in rest))]
            value = tirx.if_then_else(step.var >= delay, past, value)
        return Stage(history, tuple(axis.var for axis in axes), value, axes)

    def _in_buffer(self, axes: tuple[Axis, ...], delay: int) -> tuple[tuple[Expr, ...], Expr]:
        """Where a point of a history lies in the buffer, and whether that is inside it."""
        step, *indices = (axis.var for axis in axes)
        if self._along is None:
            return tuple(indices), tirx.const(True, "bool")
        place = at(polynomial(self._place), self._step.var, step - delay).expression
        indices.insert(self._along, place)
        return tuple(indices), tirx.And(place >= 0, place < self._shape[self._along])

    def _axes(self) -> tuple[Axis, ...]:
        return tuple(Axis.new("i" if d else "step", size) for d, size in enumerate(self._sizes))

    def _new(self, suffix: str) -> Buffer:
        return tirx.decl_buffer(self._sizes, dtype_of(self._buffer), self._buffer.name + suffix)
