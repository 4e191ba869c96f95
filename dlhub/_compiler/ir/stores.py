"""The first step of reading: a statement's stores, each with all its loops and no names.

Each loop becomes an `Axis` from 0, each name is replaced by its value, and indices are widened
to 64 bits. A store is then a `Stage` in form only, since its points may depend on each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.linear import coefficients, extremes
from dlhub._compiler.analysis.polynomials import polynomial
from dlhub._compiler.ir.stages import Axis, Stage, extents_of
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.dtypes import INDEX_TYPES, lanes_of
from dlhub._compiler.tir.expressions import (
    COMPARISONS,
    INDEX,
    cast,
    conjuncts,
    constant,
    loads_in,
    rewritten,
    same,
    simplified,
    source_of,
    uses,
    wide,
)
from dlhub._compiler.tir.nodes import (
    assigned_once,
    children,
    dtype_of,
    find,
    is_buffer,
    is_pure,
    operation,
    variables_in,
    with_children,
)
from dlhub._compiler.tir.scopes import (
    Else,
    Frame,
    Guard,
    Init,
    Let,
    Loop,
    Scope,
    operands,
    statements,
)

_KNOWN = (tirx.SeqStmt, tirx.For, tirx.IfThenElse, tirx.Bind, tirx.BufferStore, tirx.AllocBuffer)
_EXPOSING = ("address_of", "buffer_data")
_MAX_NODES = 10_000  # a chain of names may double in size at each link

Groups: TypeAlias = list[list[Stage]]
"""Stores in order, with those that are made at once together."""
_Around: TypeAlias = tuple[tuple[Axis, ...], tuple[Guard, ...]]


class UnreadableError(Exception):
    """A statement is no sequence of stages."""

    def __init__(self, reason: str, culprit: Stmt = None) -> None:
        super().__init__(reason)
        self.reason, self.culprit = reason, culprit


class Resolver:
    """The value of each of the author's variables. That of an index is kept in 64 bits."""

    def __init__(self, values: Mapping[Expr, Expr] | None = None) -> None:
        self.values = dict(values or {})

    def resolved(self, root: Expr) -> Expr:
        return rewritten(root, self._replacement)

    def index(self, root: Expr) -> Expr:
        """The same as an int64, with all its arithmetic done so."""
        return self.resolved(wide(root))

    def define(self, variable: Expr, value: Expr) -> None:
        is_plain = isinstance(value, ir.Var) or not loads_in(self.resolved(value))
        is_index = dtype_of(value) in INDEX_TYPES and is_plain
        self.values[variable] = self.index(value) if is_index else self.resolved(value)
        if len(find(self.values[variable], ir.Expr)) > _MAX_NODES:
            raise UnreadableError(f"{variable.name} stands for too large an expression")

    def _replacement(self, node: Expr) -> Expr | None:
        if isinstance(node, tirx.Cast) and dtype_of(node) == INDEX:
            if dtype_of(node.value) in INDEX_TYPES and source_of(node.value) in self.values:
                return cast(self.values[source_of(node.value)], INDEX)
        elif isinstance(node, ir.Var | ir.TensorLoad) and source_of(node) in self.values:
            return cast(self.values[source_of(node)], dtype_of(node))
        elif isinstance(node, tirx.Let):
            self.define(node.var, node.value)
            return self.resolved(node.body)
        elif operation(node) == "likely":
            return self.resolved(node.args[0])
        # Tiles reach past a size before they are cut to it, so indices must have room to spare.
        is_test = isinstance(node, COMPARISONS) and dtype_of(node.a) in INDEX_TYPES
        if isinstance(node, ir.TensorLoad) or (is_test and not find(node, ir.TensorLoad, ir.Call)):
            return with_children(node, [*map(self.index, children(node))])
        return None


class Stores:
    """The stores of a statement, in order, in groups that are made at once.

    te names the new values of a reduction of several, and then stores them all. Any other store
    is a group by itself.
    """

    def __init__(self, statement: Stmt, names: Resolver, *, ragged: bool = False) -> None:
        """With `ragged`, a loop's bounds may come from arrays that the statement only reads."""
        self._written = {s.buffer for s in find(statement, tirx.BufferStore)} if ragged else None
        self.groups: Groups = []
        self.allocated: dict[Buffer, tuple[Axis, ...]] = {}  # and the loops around each
        self.is_tuned = False
        self.names = Resolver(names.values)
        self._frames: dict[Frame, _Around] = {}
        self._firsts: dict[Frame, int] = {}  # the first group inside each frame
        self._once = assigned_once(statement)
        self._open: Scope | None = None  # the scope of a group that may have more stores
        for node, scope in statements(
            tvm_ffi.structural_map(statement, (tirx.IfThenElse, _merged))
        ):
            try:
                self._visit(node, scope)
            except UnreadableError as error:
                raise UnreadableError(error.reason, node) from None

    def _visit(self, node: Stmt, scope: Scope) -> None:
        _check_plain(node)
        if isinstance(node, tirx.For):
            self.is_tuned |= node.kind != tirx.ForKind.SERIAL or bool(node.annotations)
        self.is_tuned |= isinstance(node, tirx.AssertStmt | tirx.AttrStmt)
        if isinstance(node, tirx.AllocBuffer):
            self.allocated[node.buffer] = self._around(scope)[0]
        elif isinstance(node, s_tir.SBlock):
            self.allocated |= dict.fromkeys(node.alloc_buffers, self._around(scope)[0])
        elif isinstance(node, tirx.BufferStore):
            self._store(node, scope)

    def _store(self, node: Stmt, scope: Scope) -> None:
        axes, guards = self._around(scope)
        if node.buffer in self._once and not self._is_data(node.value):
            return
        is_named = isinstance(node.value, ir.Var)
        if not (is_named and self._open and self._open.frames == scope.frames):
            self.groups.append([])
        self._open = scope if is_named else None
        self._check_fresh(node, scope)
        indices = tuple(map(self.names.index, node.indices))
        value = self.names.resolved(node.value)
        lost = {a.var for frame in scope.frames for a in self._frames[frame][0] if a not in axes}
        if lost and uses([indices, value], *lost):
            raise UnreadableError("one of its loops runs over both its results and its terms")
        self.groups[-1].append(Stage(node.buffer, indices, value, axes, None, guards, None, node))

    def _check_fresh(self, store: Stmt, scope: Scope) -> None:
        """A stage evaluates its names and conditions itself, so what they read must not change."""
        needed = variables_in(operands(store))
        for position, frame in reversed(list(enumerate(scope.frames))):
            if isinstance(frame, Guard):
                reason, parts = "its branches change what its condition reads", [frame.condition]
            elif isinstance(frame, Let) and frame.var in needed and frame.var in self.names.values:
                reason, parts = f"what {frame.var.name} was read from has changed", [frame.value]
            else:
                continue
            needed |= variables_in(parts)
            if sources := {load.source for load in loads_in(parts)} - self.names.values.keys():
                first = self._firsts[frame.other if isinstance(frame, Else) else frame]
                since = [each for group in self.groups[first:-1] for each in group]
                loops = [s for s, at in scope.anchors if at > position and isinstance(s, tirx.For)]
                if any(s.buffer in sources for s in (*since, *find(loops, tirx.BufferStore))):
                    raise UnreadableError(reason)

    def _around(self, scope: Scope) -> _Around:
        axes, guards = tuple[Axis, ...](), tuple[Guard, ...]()
        for frame in scope.frames:
            if frame not in self._frames:
                self._frames[frame] = self._read(frame, axes, scope)
                self._firsts[frame] = len(self.groups)
                self._firsts.setdefault(getattr(frame, "other", frame), len(self.groups))
            axes, guards = axes + self._frames[frame][0], guards + self._frames[frame][1]
            if isinstance(frame, Init):  # it runs once, before the reduction's loops
                terms = variables_in([self.names.resolved(axis.var) for axis in frame.axes])
                terms.intersection_update(axis.var for axis in axes)
                axes = tuple(axis for axis in axes if axis.var not in terms)
                guards = tuple(guard for guard in guards if not uses(guard.condition, *terms))
        return axes, guards

    def _read(self, frame: Frame, outer: tuple[Axis, ...], scope: Scope) -> _Around:
        """The axes and the guards that a frame adds."""
        if isinstance(frame, Loop):
            return self._loop(frame, outer)
        if isinstance(frame, Guard):
            return (), tuple(map(Guard, conjuncts(self.names.resolved(frame.condition))))
        # A buffer that holds data stays one, so that its value is computed once.
        if isinstance(frame, Let) and not (is_buffer(frame.var) and self._is_data(frame.value)):
            value = frame.value
            # A schedule may bind a block's int32 axis to an int64 loop.
            is_loop = isinstance(value, tirx.Cast) and isinstance(
                scope.definition(value.value), Loop
            )
            is_axis = is_loop and dtype_of(value) in INDEX_TYPES
            self.names.define(frame.var, value.value if is_axis else value)
        return (), ()

    def _is_data(self, value: Expr) -> bool:
        return dtype_of(value) not in INDEX_TYPES or bool(loads_in(self.names.resolved(value)))

    def _loop(self, loop: Loop, outer: tuple[Axis, ...]) -> _Around:
        start, extent = self.names.index(loop.start), self.names.index(loop.extent)
        axis = Axis.new(loop.var.name, extent)
        if loop.step is not None and constant(loop.step) != 1:
            step = self.names.index(loop.step)
            axis = replace(axis, extent=simplified((extent + step - 1) // step))
            self.names.values[loop.var] = start + axis.var * step
        else:
            self.names.values[loop.var] = start + axis.var
        if self._written is not None and (bounds := loads_in([start, axis.extent])):
            if uses(bounds, *self._written):
                raise UnreadableError("it changes the bounds of its own loop")
            return (axis,), ()
        length, extents = polynomial(axis.extent), extents_of(outer)
        steps = None if loads_in([start, axis.extent]) else coefficients(length, extents)
        if steps is None or any(step.atoms for step in steps.values()):
            raise UnreadableError("the length of the loop is not fixed by the sizes")
        if not uses(axis.extent, *extents) or not (ends := extremes(length, extents)):
            return (axis,), ()
        # A triangle is a box with a guard.
        box = replace(axis, extent=simplified(ends[1].expression))
        return (box,), (Guard(axis.var < axis.extent),)


def places_of(store: Stage, buffer: Buffer) -> list[tuple[Sequence[Expr], Scope]]:
    """Where a store reads and writes `buffer`."""
    found = [load.indices for load in (store.element, *store.loads) if load.source.same_as(buffer)]
    return [(indices, Scope(store.axes)) for indices in found]


def _merged(branch: Stmt) -> Stmt:
    """A branch as one store, if it writes the same element whichever way it goes."""
    then, other = branch.then_case, branch.else_case
    if not isinstance(then, tirx.BufferStore) or not isinstance(other, tirx.BufferStore):
        return branch
    if not same([then.buffer, then.indices], [other.buffer, other.indices]):
        return branch
    value = tirx.if_then_else(branch.condition, then.value, other.value)
    return tirx.BufferStore(then.buffer, value, then.indices)


def _check_plain(node: Stmt) -> None:
    """Refuse a statement that does more itself than loads, arithmetic and a store."""
    if isinstance(node, s_tir.SBlock):
        if node.match_buffers:
            raise UnreadableError(f"the block {node.name_hint} gives a buffer another name")
        return
    is_hint = isinstance(node, tirx.AttrStmt) and node.attr_key.startswith("pragma_")
    is_idle = isinstance(node, tirx.Evaluate) and constant(node.value) is not None
    if is_hint or is_idle or isinstance(node, tirx.AssertStmt | tirx.AllocBuffer):
        return
    if not isinstance(node, (*_KNOWN, s_tir.SBlockRealize)):
        raise UnreadableError("it is neither a loop, a branch nor a store")
    parts = operands(node)
    if not is_pure(parts) or any(operation(call) in _EXPOSING for call in find(parts, ir.Call)):
        raise UnreadableError("it calls a function that may do anything")
    values = find(parts, ir.TensorLoad, tirx.Ramp, tirx.Broadcast, tirx.Shuffle)
    if any(lanes_of(dtype_of(value)) != 1 for value in values):
        raise UnreadableError("it computes on vectors")
