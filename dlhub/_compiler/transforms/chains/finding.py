"""`Chain`: the stages around arrays that have an element for each pair of a row and a column."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from dlhub._compiler.ir.contraction import Contraction
from dlhub._compiler.ir.nests import Opaque
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import are_equal, loads_in, uses
from dlhub._compiler.transforms.rows import may_reorder

_MAX_PASSES = 4

Loops = tuple[Axis | None, ...]
"""A stage's own axis for each of a chain's rows, and then for its column if it has one."""


class Item(Protocol):
    """A step of a program, or a pass of a chain that has been found already."""

    @property
    def reads(self) -> set[Buffer]: ...

    @property
    def writes(self) -> set[Buffer]: ...


@dataclass(frozen=True)
class Chain:
    """Stages that all have the axes `rows`, as independent axes or as reduced ones.

    Only they use the `wide` buffers, which have a dimension for each of the rows' axes and one for
    the `column`. A stage that needs a total over all rows has to wait for a later pass over them,
    which computes again what it needs of the wide buffers.
    """

    rows: tuple[Axis, ...]
    column: Axis
    wide: dict[Buffer, tuple[int, ...]]  # the dimension of each of those axes
    passes: list[list[Stage]]

    @property
    def stages(self) -> list[Stage]:
        return list(dict.fromkeys(itertools.chain(*self.passes)))

    def accumulates(self, stage: Stage) -> bool:
        """Whether `stage` reduces across rows, so that each tile has only a part of its terms."""
        return any(axis in stage.reduced for axis in self.rows)


@dataclass(frozen=True)
class Found:
    """A chain, with the steps to run before each of its passes and those to run after the last."""

    chain: Chain
    others: list[list[Item]]


def chain_from(seed: Stage, steps: Sequence[Item], temporaries: set[Buffer]) -> Found | None:
    """The chain around what `seed` computes. If it can run either way, the one with less to add."""
    if seed.buffer not in temporaries or (pair := _outer_pair(seed)) is None:
        return None
    batch = [
        a for a in seed.axes[: seed.axes.index(pair[1])] if a not in pair and not a.is_under(2)
    ]
    for outer in (batch, []) if batch else ([],):
        tries = (_Search(seed, (*outer, *each), steps, temporaries) for each in (pair, pair[::-1]))
        if found := list(filter(None, (each.result() for each in tries))):
            return min(found, key=lambda each: _cost(each.chain))
    return None


def _cost(chain: Chain) -> tuple[int, bool]:
    return len(chain.passes), any(map(chain.accumulates, chain.stages))


def _outer_pair(stage: Stage) -> tuple[Axis, Axis] | None:
    """Its last two axes of which each has an operand that lacks the other, as in a product."""
    loads = loads_in(stage.reduction.update if stage.reduction else stage.value)
    if any(map(stage.is_window, loads)):
        return None

    def has_own(axis: Axis, other: Axis) -> bool:
        return any(uses(load, axis.var) and not uses(load, other.var) for load in loads)

    axes = [axis for axis in reversed(stage.axes) if not axis.is_under(2)]
    pairs = itertools.combinations(axes, 2)
    return next(((b, a) for a, b in pairs if has_own(a, b) and has_own(b, a)), None)


class _Search:
    """Follows some axes of a seed through the program. The last of them is the column."""

    def __init__(
        self, seed: Stage, axes: tuple[Axis, ...], steps: Sequence[Item], temporaries: set[Buffer]
    ) -> None:
        self._axes, self._steps, self._temporaries = axes, steps, temporaries
        self._loops: dict[Item, Loops] = {seed: axes}
        self._wide: dict[Buffer, tuple[int, ...]] = {}
        self._users: dict[Buffer, list[Item]] = defaultdict(list)
        for step in steps:
            for buffer in step.reads | step.writes:
                self._users[buffer].append(step)

    def result(self) -> Found | None:
        if not self._spread():
            return None
        places = [at for at, step in enumerate(self._steps) if step in self._loops]
        first, end = places[0], places[-1] + 1
        span = self._steps[first:end]
        self._add_stages_between(span)
        members = [step for step in span if isinstance(step, Stage) and step in self._loops]
        if not self._is_sound(members, span) or not self._saves_memory(members):
            return None
        numbers = self._pass_numbers(span)
        results = [stage for stage in members if stage.buffer not in self._wide]
        if (count := 1 + max(numbers[stage] for stage in results)) > _MAX_PASSES:
            return None
        others: list[list[Item]] = [[*self._steps[:first]], *([] for _ in range(count))]
        for step in span:
            if step not in self._loops:
                others[min(numbers[step], count)].append(step)
        others[-1] += self._steps[end:]
        renamed = {stage: self._on_shared_axes(stage) for stage in members}
        passes = [
            [renamed[s] for s in self._needed([r for r in results if numbers[r] == n], members)]
            for n in range(count)
        ]
        return Found(Chain(self._axes[:-1], self._axes[-1], self._wide, passes), others)

    def _spread(self) -> bool:
        """Find the wide buffers and all that use them. False if one of those needs other rows."""
        waiting = [stage for stage in self._loops if isinstance(stage, Stage)]
        while waiting:
            stage = waiting.pop()
            for access in (stage.element, *stage.loads):
                buffer, dimensions = access.source, _dimensions(access, self._loops[stage])
                if buffer in self._wide or buffer not in self._temporaries or dimensions is None:
                    continue
                self._wide[buffer] = dimensions
                for user in self._users[buffer]:
                    if not isinstance(user, Stage):
                        return False
                    if user not in self._loops:
                        if (loops := self._loops_of(user, buffer, dimensions)) is None:
                            return False
                        self._loops[user] = loops
                        waiting.append(user)
        return bool(self._wide)

    def _loops_of(self, stage: Stage, buffer: Buffer, dimensions: Sequence[int]) -> Loops | None:
        """Its axes that run along those `dimensions` of `buffer`, if each row's has one."""
        own = {axis.var: axis for axis in (*stage.axes, *stage.reduced)}

        def along(position: Expr, shared: Axis) -> Axis | None:
            axis = own.get(position)
            return axis if axis and are_equal(axis.extent, shared.extent) else None

        found = [
            tuple(along(access.indices[d], a) for d, a in zip(dimensions, self._axes, strict=False))
            for access in _accesses(stage, buffer)
        ]
        best = min(found, key=lambda loops: loops.count(None), default=(None,))
        best = (*best, None)[: len(self._axes)]
        return best if None not in best[:-1] and len(set(best)) == len(self._axes) else None

    def _add_stages_between(self, span: Sequence[Item]) -> None:
        """Take in those that lead a row at a time from one stage of the chain to another."""
        narrow: dict[Buffer, tuple[int, ...]] = {}
        added: list[Stage] = []
        for stage in (step for step in span if isinstance(step, Stage)):
            if stage not in self._loops and _outer_pair(stage) is None:
                sources = [x.source for x in stage.loads if x.source in narrow]
                loops = self._loops_of(stage, sources[0], narrow[sources[0]]) if sources else None
                if loops and _dimensions(stage.element, loops[:-1]):
                    self._loops[stage] = loops
                    added.append(stage)
            rows = self._loops.get(stage, ())[:-1]
            if stage.buffer not in self._wide and (dimensions := _dimensions(stage.element, rows)):
                narrow[stage.buffer] = dimensions
        for stage in reversed(added):
            if not any(u in self._loops for u in self._users[stage.buffer] if u is not stage):
                del self._loops[stage]

    def _is_sound(self, members: Sequence[Stage], span: Sequence[Item]) -> bool:
        """Whether each may run late, twice and in parts, and needs only its own wide rows."""
        for stage in members:
            axes, rows = (*stage.axes, *stage.reduced), self._loops[stage][:-1]
            extents = [axis.extent for axis in axes]
            later = span[span.index(stage) :]
            writers = [user for user in self._users[stage.buffer] if stage.buffer in user.writes]
            if (
                stage.in_place
                or stage.guards
                or loads_in(extents)
                or uses(extents, *(axis.var for axis in axes))
                or len(writers) > 1
                or any(stage.reads & other.writes for other in later)
                or (any(axis in stage.reduced for axis in rows) and not may_reorder(stage))
                or any(
                    _dimensions(access, rows) != self._wide[buffer][:-1]
                    for buffer in self._wide
                    for access in _accesses(stage, buffer)
                )
            ):
                return False
        return self._wide.keys() <= {stage.buffer for stage in members}

    def _saves_memory(self, members: Sequence[Stage]) -> bool:
        """Whether it leaves behind nothing that has an element for each row and column."""
        results = [stage for stage in members if stage.buffer not in self._wide]
        for stage in results:
            kept = [axis in stage.axes for axis in self._loops[stage]]
            if all(kept[-2:] if stage.buffer in self._temporaries else kept):
                return False
        return any(stage.reduction for stage in results)

    def _pass_numbers(self, span: Sequence[Item]) -> dict[Item, int]:
        """The first pass that each step can run in, or else just before."""
        numbers: dict[Item, int] = {}
        for step in span:
            numbers[step] = max(
                (
                    number + (earlier in self._loops and not self._stays_in_row(earlier, step))
                    for earlier, number in numbers.items()
                    if _must_precede(earlier, step)
                ),
                default=0,
            )
        return numbers

    def _stays_in_row(self, writer: Item, reader: Item) -> bool:
        """Whether each row of `reader` needs only the same row of `writer`."""
        if not isinstance(writer, Stage) or not isinstance(reader, Stage):
            return False
        written = _dimensions(writer.element, self._loops[writer][:-1])
        return reader in self._loops and all(
            written and _dimensions(load, self._loops[reader][:-1]) == written
            for load in _accesses(reader, writer.buffer)
        )

    def _needed(self, results: Sequence[Stage], members: Sequence[Stage]) -> list[Stage]:
        """`results`, and what computes the wide buffers for them, in order."""
        needed, read = [], set[Buffer]()
        for stage in reversed(members):
            if stage in results or (stage.buffer in self._wide and stage.buffer in read):
                needed.append(stage)
                read |= stage.reads
        return _by_kind(needed[::-1])

    def _on_shared_axes(self, stage: Stage) -> Stage:
        shared = {own: a for own, a in zip(self._loops[stage], self._axes, strict=True) if own}
        return on_axes(stage, shared).substituted({own.var: a.var for own, a in shared.items()})


def on_axes(stage: Stage, axes: dict[Axis, Axis]) -> Stage:
    """`stage` with other axes for some of its own. Its expressions stay as they are."""

    def changed(old: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(axes.get(axis, axis) for axis in old)

    reduction = stage.reduction and replace(stage.reduction, axes=changed(stage.reduced))
    return replace(stage, axes=changed(stage.axes), reduction=reduction)


def _by_kind(stages: Sequence[Stage]) -> list[Stage]:
    """Each product as early as it can be, so that the stages between products are neighbours.

    Of those, the ones that only a product reads come last.
    """
    levels: dict[Stage, int] = {}
    for stage in stages:
        level = max((n for other, n in levels.items() if other.buffer in stage.reads), default=0)
        levels[stage] = level + (level + (Contraction.of(stage) is None)) % 2
    read = {(buffer, levels[stage]) for stage in stages for buffer in stage.reads}
    return sorted(stages, key=lambda s: (levels[s], (s.buffer, levels[s]) not in read))


def _accesses(stage: Stage, buffer: Buffer) -> Iterator[Expr]:
    if stage.buffer.same_as(buffer):
        yield stage.element
    yield from (load for load in stage.loads if load.source.same_as(buffer))


def _dimensions(access: Expr, loops: Loops) -> tuple[int, ...] | None:
    """The dimension that each of `loops` is the whole index of, if each is that of just one."""
    found = [
        [d for d, position in enumerate(access.indices) if axis and position.same_as(axis.var)]
        for axis in loops
    ]
    return tuple(own[0] for own in found) if all(len(own) == 1 for own in found) else None


def _must_precede(earlier: Item, later: Item) -> bool:
    """An opaque step may be a check, which all that follows it relies on."""
    meets = earlier.writes & (later.reads | later.writes) or earlier.reads & later.writes
    return bool(meets) or isinstance(earlier, Opaque)
