"""The one walk over TIR: each statement, with the loops, conditions and names around it.

    for i in range(n):
        j = 2 * i
        if j < m:
            y[j] = x[i]

The store's scope has three frames: `Loop(i, n)`, `Let(j, 2 * i)` and `Guard(j < m)`. A block's
axes are names too, so nothing that reads scopes has to know blocks, threads or jumps.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.tir.aliases import Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import constant, index, source_of
from dlhub._compiler.tir.nodes import (
    assigned_once,
    dtype_of,
    find,
    is_reduced,
    operation,
    thread_of,
)

_JUMPS = {tirx.Break: "break_loop", tirx.Continue: "continue_loop", tirx.Return: "ret"}
_RETURNS = {"ret", "thread_return"}


@dataclass(frozen=True, eq=False)
class Loop:
    """`var` runs from `start`, and stays below `start + extent`."""

    var: Expr
    extent: Expr
    start: Expr = field(default_factory=lambda: index(0))
    step: Expr | None = None


@dataclass(frozen=True, eq=False)
class Guard:
    """A condition that holds."""

    condition: Expr
    protects: bool = True  # what it guards isn't evaluated without it, as it is in a `Select`


@dataclass(frozen=True, eq=False, kw_only=True)
class Else(Guard):
    """The condition of an `else`, which holds just where `other` doesn't."""

    other: Guard


@dataclass(frozen=True, eq=False)
class Let:
    """A variable, or a buffer of one element, that never changes."""

    var: Expr
    value: Expr


@dataclass(frozen=True, eq=False)
class Init:
    """Where a reduction sets its initial values: each of its `axes` is at its first value."""

    axes: tuple[IrNode, ...]


class Uncertain:
    """What follows may be skipped or repeated, as in a `while` or after a `break`."""


Frame: TypeAlias = Loop | Guard | Let | Init | Uncertain


@dataclass(frozen=True, eq=False)
class Scope:
    """The frames around a place, outermost first."""

    frames: tuple[Frame, ...] = ()
    # The statements around it that no jump leaves first, each with the number of frames outside it.
    anchors: tuple[tuple[Stmt, int], ...] = ()

    def within(self, *frames: Frame) -> "Scope":
        is_uncertain = any(isinstance(frame, Uncertain) for frame in frames)
        return Scope(self.frames + frames, () if is_uncertain else self.anchors)

    def sides(self, condition: Expr, *, protects: bool = True) -> tuple["Scope", "Scope"]:
        """The scopes in which a condition holds, and in which it doesn't."""
        holds = Guard(condition, protects)
        return self.within(holds), self.within(Else(tirx.Not(condition), protects, other=holds))

    def definition(self, node: Expr) -> Loop | Let | None:
        """What gives a variable its value."""
        return self._definitions.get(source_of(node))

    @cached_property
    def _definitions(self) -> dict[Expr, Loop | Let]:
        return {frame.var: frame for frame in self.frames if isinstance(frame, Loop | Let)}

    def sources(self, root: IrNode) -> set[Expr]:
        """The variables and buffers that `root` follows from, through names and loops' bounds."""
        found, pending = set[Expr](), find(root, ir.Var)
        while pending:
            if (var := pending.pop()) not in found:
                found.add(var)
                if frame := self.definition(var):
                    parts = frame.value if isinstance(frame, Let) else [frame.start, frame.extent]
                    pending += find(parts, ir.Var)
        return found - self._definitions.keys()


def statements(body: Stmt) -> Iterator[tuple[Stmt, Scope]]:
    """Each statement under `body` and its scope, in the order written, parents first.

    A block comes twice: its `SBlockRealize` outside it, and then its `SBlock` with its axes named.
    """
    return _Walk(body).visit(body, Scope(), frozenset())


def operands(statement: Stmt) -> list[IrNode]:
    """What a statement evaluates itself, apart from the statements inside it."""
    match statement:
        case tirx.BufferStore():
            return [statement.value, *statement.indices]
        case tirx.Bind() | tirx.AttrStmt():
            return [statement.value]
        case tirx.For():
            return [statement.min, statement.extent]
        case tirx.While() | tirx.IfThenElse():
            return [statement.condition]
        case s_tir.SBlockRealize():
            return [statement.predicate, *statement.iter_values]
        case s_tir.SBlock():
            return [span.min for match in statement.match_buffers for span in match.source.region]
    return [] if isinstance(statement, tirx.SeqStmt) else [statement]


def jumps(statement: Stmt) -> bool:
    """Whether it has a `break`, a `continue` or a `return` anywhere."""
    return any(map(_jump, find(statement, *_JUMPS, ir.Call)))


class _Walk:
    def __init__(self, body: Stmt) -> None:
        self._names = assigned_once(body)
        self._has_jumps = jumps(body)

    def visit(
        self, node: Stmt | None, scope: Scope, threads: frozenset[str]
    ) -> Iterator[tuple[Stmt, Scope]]:
        """`threads` has the GPU's axes that the loops around `node` are bound to."""
        if node is None:
            return
        scope = replace(scope, anchors=(*scope.anchors, (node, len(scope.frames))))
        yield node, scope
        match node:
            case tirx.SeqStmt():
                for part in node.seq:
                    yield from self.visit(part, scope, threads)
                    scope = scope.within(*self._after(part))
            case tirx.For() | tirx.AttrStmt() if (loop := _loop(node)) is not None:
                # A thread axis inside itself is one variable, not two.
                is_irregular = (thread := thread_of(node)) in threads or self._leaves(node.body)
                inner = threads | {thread} if thread.startswith(("thread", "block")) else threads
                frames = (loop, Uncertain()) if is_irregular else (loop,)
                yield from self.visit(node.body, scope.within(*frames), inner)
            case tirx.AttrStmt():
                yield from self.visit(node.body, scope, threads)
            case tirx.While():
                inside = scope.within(Guard(node.condition), Uncertain())
                yield from self.visit(node.body, inside, threads)
            case tirx.IfThenElse():
                holds, fails = scope.sides(node.condition)
                yield from self.visit(node.then_case, holds, threads)
                yield from self.visit(node.else_case, fails, threads)
            case s_tir.SBlockRealize():
                block, scope = node.block, scope.within(*_block_frames(node, scope))
                yield block, scope
                init = Init(tuple(filter(is_reduced, block.iter_vars)))
                yield from self.visit(block.init, scope.within(init), threads)
                yield from self.visit(block.body, scope, threads)

    def _after(self, statement: Stmt) -> list[Frame]:
        """What a statement adds to the scope of those that follow it."""
        if isinstance(statement, tirx.Bind):
            return [Let(statement.var, statement.value)]
        if isinstance(statement, tirx.BufferStore) and statement.buffer in self._names:
            return [Let(statement.buffer, statement.value)]
        return [Uncertain()] if self._leaves(statement) else []

    def _leaves(self, statement: Stmt) -> bool:
        """Whether a jump may go from inside it to outside it."""
        found: list[str] = []

        def visit(node: IrNode) -> tvm_ffi.WalkResult:
            if not isinstance(node, tirx.For | tirx.While):
                found.append(_jump(node))
                return tvm_ffi.WalkResult.ADVANCE
            found.extend(_RETURNS.intersection(map(_jump, find(node, tirx.Return, ir.Call))))
            return tvm_ffi.WalkResult.SKIP

        if self._has_jumps:
            kinds = (tirx.For, tirx.While, *_JUMPS, ir.Call)
            tvm_ffi.structural_walk(statement, (kinds, visit), order="pre")
        return any(found)


def _jump(node: IrNode) -> str:
    name = _JUMPS.get(type(node)) or operation(node)
    return name if name in _RETURNS or name in _JUMPS.values() else ""


def _loop(node: Stmt) -> Loop | None:
    if isinstance(node, tirx.For):
        return Loop(node.loop_var, node.extent, node.min, node.step)
    if not thread_of(node):
        return None
    return Loop(node.node.var, node.value, tirx.const(0, dtype_of(node.value)))


def _block_frames(realize: Stmt, scope: Scope) -> Iterator[Frame]:
    if not constant(realize.predicate):
        yield Guard(realize.predicate)
    for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
        yield Let(axis.var, value)
    for match in realize.block.match_buffers:  # it may give names to the sizes of its region
        known = scope.sources(match.source) | set(find(match.source.source.ty, ir.Var))
        shape, spans = match.buffer.ty.shape, match.source.region
        for size, span in zip(reversed(shape), reversed(spans), strict=False):
            if isinstance(size, ir.Var) and size not in known and not scope.definition(size):
                yield Let(size, span.extent)
