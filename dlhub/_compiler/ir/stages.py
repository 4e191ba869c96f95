"""`Stage`: a loop nest as the rules see it, with its axes apart from what it computes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, sym, tirx

from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.indices import (
    INDEX,
    are_equal,
    by_offsets,
    constant,
    index,
    loads_in,
    offset_of,
    replaced,
    simplified,
    slope,
    substituted,
    uses,
)
from dlhub._compiler.tir.nodes import dtype_of, find


@dataclass(frozen=True, eq=False)
class Axis:
    """A 64-bit variable that runs from 0 up to `extent`."""

    var: Expr
    extent: Expr

    @staticmethod
    def new(name: str, extent: Expr | int) -> "Axis":
        return Axis(ir.Var(name, INDEX), index(extent) if isinstance(extent, int) else extent)

    def is_under(self, limit: int) -> bool:
        """Whether its extent is a constant below `limit`."""
        return (extent := constant(self.extent)) is not None and extent < limit

    @property
    def position(self) -> Expr:
        """Its variable, or 0 if that is the only value. Such an axis needs no loop."""
        return index(0) if constant(self.extent) == 1 else self.var

    def blocks(self, length: Expr) -> tuple["Axis", "Axis", Expr]:
        """An axis over blocks of at most `length`, one within a block, and their position."""
        analyzer, name = sym.Analyzer(), self.var.name
        outer = Axis.new(f"{name}_block", analyzer.simplify((self.extent + length - 1) // length))
        analyzer.bind(outer.var, ir.Range(index(0), outer.extent))
        left = self.extent - outer.position * length
        inner = Axis.new(name, analyzer.simplify(tirx.min(length, left)))
        return outer, inner, outer.position * length + inner.var

    def split(self, factor: int) -> tuple["Axis", "Axis", Expr]:
        """An outer axis, an inner one of `factor`, and their position, which may pass its end."""
        outer = Axis.new(self.var.name, simplified((self.extent + (factor - 1)) // factor))
        inner = Axis.new("lane", factor)
        return outer, inner, outer.var * factor + inner.var


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction: `total` starts as `start`, and becomes `update` at each point of `axes`."""

    axes: tuple[Axis, ...]
    total: Expr
    start: Expr
    update: Expr


@dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[indices] = value` at each point of `axes`. No point depends on another.

    The last axis is the one along which the buffer is laid out. With a `fold`, `value` is in
    terms of its total. Points where `guard` is false are left out.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    axes: tuple[Axis, ...]
    fold: Fold | None = None
    guard: Expr | None = None

    @staticmethod
    def holding(name: str, value: Expr, axes: Sequence[Axis]) -> "Stage":
        """A stage that stores `value` in a new buffer, with an element for each point of `axes`."""
        shape = [simplified(tirx.max(axis.extent, index(0))) for axis in axes]
        buffer = tirx.decl_buffer(shape, dtype_of(value), name)
        return Stage(buffer, tuple(axis.var for axis in axes), value, tuple(axes))

    @property
    def reduced(self) -> tuple[Axis, ...]:
        return self.fold.axes if self.fold else ()

    @property
    def expressions(self) -> list[Expr]:
        """All that it evaluates, but for its indices."""
        return [self.value, *((self.fold.start, self.fold.update) if self.fold else ())]

    @property
    def element(self) -> Expr:
        return tirx.BufferLoad(self.buffer, list(self.indices))

    def reads(self) -> set[Buffer]:
        return {load.source for load in loads_in(self.expressions)}

    def is_window(self, load: Expr) -> bool:
        """Whether neighbouring points read the same elements by `load`, as different terms."""
        own, terms = [a.var for a in self.axes], [a.var for a in self.reduced]
        return any(uses(position, *own) and uses(position, *terms) for position in load.indices)

    def through(self, totals: Buffer) -> tuple["Stage", "Stage"]:
        """A stage that folds into `totals`, and one that stores this one's value from there."""
        assert self.fold
        place = tuple(axis.var for axis in self.axes)
        folding = replace(self, buffer=totals, indices=place, value=self.fold.total)
        value = substituted(self.value, {self.fold.total: folding.element})
        return folding, replace(self, value=value, fold=None)

    def mapped(self, change: Callable[[IrNode], IrNode]) -> "Stage":
        """It with `change` applied to every expression, and to the element that it writes."""
        element = change(self.element)
        stage = self.with_values(change)
        return replace(stage, buffer=element.source, indices=tuple(element.indices))

    def with_values(self, change: Callable[[Expr], Expr]) -> "Stage":
        fold = self.fold
        if fold:
            fold = replace(fold, start=change(fold.start), update=change(fold.update))
        return replace(self, value=change(self.value), fold=fold)

    def substituted(self, values: Mapping[Expr, Expr]) -> "Stage":
        return self.mapped(lambda node: substituted(node, values))

    def in_groups(self) -> "Stage":
        """It with two axes for each that its terms divide into equal groups, as by `c // 8`."""
        for division in _divisions_into_groups(self.fold.update if self.fold else []):
            members = constant(division.b) or 0
            for at, axis in enumerate(self.axes):
                extent = constant(axis.extent) or 0
                if division.a.same_as(axis.var) and 1 < members < extent and not extent % members:
                    group, member, position = axis.split(members)
                    axes = (*self.axes[:at], group, member, *self.axes[at + 1 :])
                    stage = replace(self, axes=axes).substituted({axis.var: position})
                    changes = [(tirx.FloorDiv(position, division.b), group.var)]
                    changes += [(tirx.FloorMod(position, division.b), member.var)]
                    return stage.with_values(functools.partial(replaced, changes=changes))
        return self

    def coalesced(self) -> "Stage":
        """It with neighbouring axes made one where they can be. An index may then pass its size."""
        analyzer = self._analyzer()
        stage = self.mapped(lambda node: by_offsets(node, analyzer)).in_groups()
        everything = [stage.element, *stage.expressions]
        axes, dropped = _merged(stage.axes, everything)
        fold = stage.fold
        if fold:
            reduced, also_dropped = _merged(fold.axes, everything)
            fold, dropped = replace(fold, axes=reduced), dropped + also_dropped
        stage = replace(stage, axes=axes, fold=fold)
        return stage.substituted(dict.fromkeys(dropped, index(0)))

    def _analyzer(self) -> sym.Analyzer:
        analyzer = sym.Analyzer()
        for axis in (*self.axes, *self.reduced):
            analyzer.bind(axis.var, ir.Range(index(0), axis.extent))
        return analyzer


def runs_on(outer: Axis, inner: Axis, nodes: Sequence[IrNode]) -> bool:
    """Whether a step of `outer` is to `nodes` what a whole turn of `inner` is."""
    pair, outside_indices = (outer.var, inner.var), []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        outside_indices.append(node)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(list(nodes), ((ir.TensorLoad, ir.Var), visit), order="pre")
    for node in outside_indices:
        if isinstance(node, ir.Var):
            if node in set(pair):
                return False
        elif uses(node, *pair):
            far, near = (slope(offset_of(node.source, node.indices), var) for var in pair)
            if far is None or near is None or not are_equal(far, near * inner.extent):
                return False
    return True


def joint_extent(axes: Iterable[Axis]) -> Expr:
    """The number of points in `axes`. Two negative extents must not make a positive one."""
    count = index(1)
    for axis in axes:
        count = count * tirx.max(axis.extent, index(0))
    return count


def looped(axes: Iterable[Axis], body: Stmt, kind: int = tirx.ForKind.SERIAL) -> Stmt:
    for axis in reversed(list(axes)):
        if constant(axis.extent) == 1:
            body = substituted(body, {axis.var: index(0)})
        else:
            body = tirx.For(axis.var, index(0), axis.extent, kind, body)
    return body


def _divisions_into_groups(update: IrNode) -> Iterator[Expr]:
    """Those by which a whole group reads one element. A packed operand uses the remainder too."""
    for load in loads_in(update):
        for division in find(load, tirx.FloorDiv):
            rest = replaced(load, [(division, tirx.const(0, dtype_of(division)))])
            if isinstance(division.a, ir.Var) and not uses(rest, division.a):
                yield division


def _merged(axes: Sequence[Axis], nodes: Sequence[IrNode]) -> tuple[tuple[Axis, ...], list[Expr]]:
    """The axes that remain, and the variables of those that their inner neighbours took over."""
    runs = [[axis] for axis in axes[:1]]
    for outer, inner in itertools.pairwise(axes):
        if runs_on(outer, inner, nodes):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    merged = tuple(Axis(run[-1].var, joint_extent(run)) if run[1:] else run[0] for run in runs)
    return merged, [axis.var for run in runs for axis in run[:-1]]
