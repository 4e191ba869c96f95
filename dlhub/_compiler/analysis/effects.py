"""A PrimFunc reduced to its loops, its branches and what they do to its buffer parameters."""

import collections
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import tvm_ffi
from tvm import ir, s_tir, tirx

from dlhub._compiler.analysis.algebra import Facts, Loaded, Loop, Poly, Symbol, Unknown, poly
from dlhub._compiler.analysis.regions import Region
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.nodes import (
    assigned_once,
    buffers_in,
    dtype_of,
    find,
    is_buffer,
    is_reduced,
    operation,
    thread_of,
)

_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
# A comparison holds where `sign*(a - b) + offset` is not negative.
_COMPARISONS = {tirx.LT: (-1, -1), tirx.LE: (-1, 0), tirx.GT: (1, -1), tirx.GE: (1, 0)}
_INDEX_TYPES = ("int32", "int64")
_READ_ONLY_MASK = 1


@dataclass(frozen=True)
class Touch:
    """One access to a region of the buffer parameter at `position`."""

    position: int
    action: Literal["read", "write", "escape"]
    region: Region


@dataclass(frozen=True)
class Repeat:
    """A loop, and what its body does."""

    loop: Loop
    body: list["Effect"]


@dataclass(frozen=True)
class Branch:
    """An `if`. Each side runs wherever none of its guards is negative, and one always runs."""

    guards: tuple[Poly, ...]
    body: list["Effect"]
    other_guards: tuple[Poly, ...] = ()
    other_body: list["Effect"] = field(default_factory=list)


Effect: TypeAlias = Touch | Repeat | Branch


@dataclass(frozen=True)
class _Alias:
    """A parameter, or a buffer that lies inside one."""

    position: int
    locate: Callable[[Sequence[Poly]], Sequence[Poly]]


@dataclass(frozen=True)
class _Scope:
    """What is known at a statement: its variables' values, and the GPU threads around it."""

    values: dict[IrNode, Poly]
    threads: frozenset[str] = frozenset()

    def inner(self, values: dict[IrNode, Poly] | None = None) -> "_Scope":
        return replace(self, values=self.values | (values or {}))


class Effects:
    """What `function` does, in order, with its indices as polynomials."""

    def __init__(self, function: tirx.PrimFunc) -> None:
        self._params = list(function.params)
        self._aliases = {p: _Alias(i, tuple) for i, p in enumerate(self._params) if is_buffer(p)}
        self._symbols: dict[object, Symbol] = collections.defaultdict(Symbol)
        self._assigned_once = assigned_once(function.body)
        variables = [var for var in find(function.params, ir.Var) if not is_buffer(var)]
        self._top = _Scope({var: poly(self._symbols[var]) for var in variables})
        self.facts = Facts()
        # The sizes that divisions rest on must be known not to be negative first.
        for _ in range(2):
            self.shapes = {a.position: self._sizes(p, self._top) for p, a in self._aliases.items()}
            self.facts = Facts(size for shape in self.shapes.values() for size in shape)
        self.touches: list[Touch] = []
        self.reshaped: set[int] = set()  # seen through another shape, so they must stay packed
        self.exposed: set[int] = set()  # other code is given their addresses
        self.retyped = False  # some parameter is seen through another dtype
        self.reduced: list[IrNode] = []  # the lengths of reductions that may be empty
        self.may_stop_early = _may_stop_early(function.body)
        self.body = self._statement(function.body, self._top.inner())

    def size(self, expression: Expr) -> Poly:
        return self._value(expression, self._top)

    @property
    def buffers(self) -> set[IrNode]:
        """The buffer parameters, and the buffers that lie inside them."""
        return set(self._aliases)

    def positions(self, action: str) -> set[int]:
        return {touch.position for touch in self.touches if touch.action == action}

    def _statement(self, node: IrNode, scope: _Scope) -> list[Effect]:
        match node:
            case None:
                return []
            case tirx.SeqStmt():
                return [effect for part in node.seq for effect in self._statement(part, scope)]
            case tirx.BufferStore():
                effects = self._reads([node.value, *node.indices], scope)
                if node.buffer in self._assigned_once:
                    scope.values[node.buffer] = self._value(node.value, scope)
                return effects + self._touch("write", node.buffer, node.indices, scope)
            case tirx.Bind():
                scope.values[node.var] = self._value(node.value, scope)
                return self._reads(node.value, scope)
            case tirx.For():
                step = poly(1) if node.step is None else self._value(node.step, scope)
                return self._loop(node, node.loop_var, node.min, node.extent, step, scope)
            case tirx.AttrStmt() if thread_of(node):
                start = tirx.const(0, "int32")
                return self._loop(node, node.node.var, start, node.value, poly(1), scope)
            case tirx.AttrStmt():
                return self._reads(node.value, scope) + self._statement(node.body, scope.inner())
            case tirx.While():
                body = self._statement(node.body, scope.inner())
                return [*self._reads(node.condition, scope), Branch((poly(Unknown()),), body)]
            case tirx.IfThenElse():
                sides = [
                    self._statement(s, scope.inner()) for s in (node.then_case, node.else_case)
                ]
                return self._branch(node.condition, sides, scope)
            case s_tir.SBlockRealize():
                return self._block(node, scope)
            case tirx.DeclBuffer() if operation(node.data) == "buffer_data":
                self._reshape(node.buffer, node.data.args[0], scope)
                return []
        return self._reads(node, scope)

    def _loop(
        self, node: IrNode, var: ir.Var, start: Expr, extent: Expr, step: Poly, scope: _Scope
    ) -> list[Effect]:
        # `min(8, n - i)` is a loop of 8 with a guard, as a split would write it.
        is_cut = isinstance(extent, tirx.Min) and self._value(extent, scope).has(Unknown)
        limits = [extent.a, extent.b] if is_cut else [extent]
        count, *others = sorted((self._value(e, scope) for e in limits), key=lambda p: len(p.atoms))
        thread = thread_of(node)
        # A thread axis inside itself is one variable, not two.
        irregular = step.atoms or step.constant < 1 or thread in scope.threads or _jumps(node.body)
        loop = Loop(poly(Unknown()) if irregular else (count + step - 1) // step)
        offset = poly(Unknown()) if irregular else poly(0) if count == poly(1) else step * loop
        inner = scope.inner({var: self._value(start, scope) + offset})
        if thread.startswith(("thread", "block")):
            inner = replace(inner, threads=scope.threads | {thread})
        guards = (poly(Unknown()),) if irregular else tuple(n - offset - 1 for n in others)
        body = Branch(guards, self._statement(node.body, inner))
        return [*self._reads([start, extent], scope), Repeat(loop, [body])]

    def _block(self, node: IrNode, scope: _Scope) -> list[Effect]:
        block = node.block
        bindings = zip(block.iter_vars, node.iter_values, strict=True)
        inner = scope.inner({axis.var: self._value(value, scope) for axis, value in bindings})
        body: list[Effect] = []
        for match in block.match_buffers:
            body += self._reads([span.min for span in match.source.region], inner)
            self._match(match.buffer, match.source, inner)
        if block.init is not None:
            axes = list(filter(is_reduced, block.iter_vars))
            steps = [self._value(a.var, inner) - self._value(a.dom.min, inner) for a in axes]
            first = tuple(guard for step in steps for guard in (step, -step))
            body.append(Branch(first, self._statement(block.init, inner.inner())))
            for axis in axes:
                length = self.size(axis.dom.extent)
                if not length.has(Unknown) and not self.facts.imply(length - 1):
                    self.reduced.append(axis.dom.extent)
        body += self._statement(block.body, inner)
        return self._reads(node.iter_values, scope) + self._branch(
            node.predicate, [body, []], scope
        )

    def _branch(self, condition: Expr, sides: list[list[Effect]], scope: _Scope) -> list[Effect]:
        holds, fails = (self._guards(condition, truth, scope) for truth in (True, False))
        return [*self._reads(condition, scope), Branch(holds, sides[0], fails, sides[1])]

    def _reads(self, root: IrNode, scope: _Scope) -> list[Effect]:
        """The effects of an expression. A buffer that it uses but doesn't load from escapes."""
        effects: list[Effect] = []

        def visit(node: IrNode) -> tvm_ffi.WalkResult:
            name = operation(node)
            if isinstance(node, ir.TensorLoad):
                effects.extend(self._reads(node.indices, scope))
                effects.extend(self._touch("read", node.source, node.indices, scope))
            elif name == "if_then_else":
                sides = [self._reads(side, scope) for side in node.args[1:]]
                effects.extend(self._branch(node.args[0], sides, scope))
            elif name == "address_of" and isinstance(place := node.args[0], ir.TensorLoad):
                effects.extend(self._reads(place.indices, scope))
                effects.extend(self._touch("escape", place.source, place.indices, scope))
            elif name == "tvm_access_ptr" and _constant(node.args[4]) == _READ_ONLY_MASK:
                for buffer in buffers_in(node):
                    effects.extend(self._touch("read", buffer, None, scope))
            elif is_buffer(node):
                effects.extend(self._touch("escape", node, None, scope))
            else:
                if _is_atomic(node):  # it updates what its address points at
                    for buffer in buffers_in(node.args):
                        effects.extend(self._touch("read", buffer, None, scope))
                return tvm_ffi.WalkResult.ADVANCE
            return tvm_ffi.WalkResult.SKIP

        tvm_ffi.structural_walk(root, ((ir.TensorLoad, ir.Call, ir.Var), visit), order="pre")
        return effects

    def _touch(self, action: Any, buffer: Buffer, indices: IrNode, scope: _Scope) -> list[Effect]:
        if not (alias := self._aliases.get(buffer)):
            return []
        if action == "escape" or indices is None:
            self.exposed.add(alias.position)
        places, lanes = [], []
        for index in [None] * len(buffer.ty.shape) if indices is None else indices:
            if isinstance(index, tirx.Ramp):
                lanes.append(Loop(self._value(index.lanes, scope)))
                base, stride = self._value(index.base, scope), self._value(index.stride, scope)
                places.append(base + stride * lanes[-1])
            else:
                places.append(poly(Unknown()) if index is None else self._value(index, scope))
        if len(lanes) > 1:  # the ramps move together
            places = [poly(Unknown()) for _ in places]
        region = Region(tuple(alias.locate(places)), tuple(lanes))
        self.touches.append(Touch(alias.position, action, region))
        return [self.touches[-1]]

    def _match(self, buffer: Buffer, source: IrNode, scope: _Scope) -> None:
        for size, span in zip(reversed(buffer.ty.shape), reversed(source.region), strict=False):
            if isinstance(size, ir.Var):
                scope.values.setdefault(size, self._value(span.extent, scope))
        if parent := self._aliases.get(source.source):
            starts = [self._value(span.min, scope) for span in source.region]

            def locate(indices: Sequence[Poly]) -> Sequence[Poly]:
                padded = [poly(0)] * (len(starts) - len(indices)) + list(indices)
                return parent.locate([a + b for a, b in zip(starts, padded, strict=True)])

            self._aliases[buffer] = _Alias(parent.position, locate)

    def _reshape(self, buffer: Buffer, source: IrNode, scope: _Scope) -> None:
        if not (parent := self._aliases.get(source)):
            return
        self.reshaped.add(parent.position)
        self.retyped |= dtype_of(buffer) != dtype_of(source)
        sizes, shape = self._sizes(buffer, scope), self.shapes[parent.position]
        start = self._value(buffer.ty.elem_offset, scope)
        is_plain = (
            source.same_as(self._params[parent.position])
            and dtype_of(buffer) == dtype_of(source)
            and not (buffer.ty.strides or source.ty.strides)
            and has_plain_layout(buffer)
        )

        def locate(indices: Sequence[Poly]) -> Sequence[Poly]:
            if not is_plain:
                return [poly(Unknown()) for _ in shape]
            flat = sum(map(operator.mul, indices, packed_strides(sizes)), start)
            places = [flat // stride for stride in packed_strides(shape)]
            return places[:1] + list(map(operator.mod, places[1:], shape[1:]))

        self._aliases[buffer] = _Alias(parent.position, locate)

    def _sizes(self, buffer: Buffer, scope: _Scope) -> tuple[Poly, ...]:
        return tuple(self._value(size, scope) for size in buffer.ty.shape)

    def _value(self, node: IrNode, scope: _Scope) -> Poly:
        if isinstance(node, tirx.IntImm):
            return poly(int(node.value))
        if dtype_of(node) in _INDEX_TYPES:  # other integers wrap around
            key = node.source if isinstance(node, ir.TensorLoad) else node
            if isinstance(key, ir.Var) and key in scope.values:
                return scope.values[key]
            if isinstance(node, tirx.Cast):
                return self._value(node.value, scope)
            if type(node) in (*_ARITHMETIC, *_DIVISIONS, tirx.Min, tirx.Max):
                return self._binary(node, self._value(node.a, scope), self._value(node.b, scope))
        inputs = [scope.values.get(var, poly(0)) for var in find(node, ir.Var)]
        is_loaded = find(node, ir.TensorLoad) or any(value.has(Loaded) for value in inputs)
        return poly(Loaded() if is_loaded else Unknown())

    def _binary(self, node: IrNode, a: Poly, b: Poly) -> Poly:
        kind = type(node)
        if kind in _ARITHMETIC:
            return poly(_ARITHMETIC[kind](a, b))
        truncates = kind in (tirx.Div, tirx.Mod)
        if kind in _DIVISIONS and self.facts.imply(b) and (not truncates or self.facts.imply(a)):
            quotient = self.facts.quotient(a, b)
            return quotient if kind in (tirx.Div, tirx.FloorDiv) else a - quotient * b
        if a.has((Loop, Unknown)) or b.has((Loop, Unknown)):
            return poly(Loaded() if a.has(Loaded) or b.has(Loaded) else Unknown())
        return poly(self._symbols[kind, a, b])

    def _guards(self, node: IrNode, truth: bool, scope: _Scope) -> tuple[Poly, ...]:
        """Polynomials that are all not negative just where `node` is `truth`."""
        if isinstance(node, tirx.IntImm):
            return () if bool(node.value) == truth else (poly(-1),)
        if operation(node) == "likely":
            return self._guards(node.args[0], truth, scope)
        if isinstance(node, tirx.Not):
            return self._guards(node.a, not truth, scope)
        if isinstance(node, tirx.And if truth else tirx.Or):
            return self._guards(node.a, truth, scope) + self._guards(node.b, truth, scope)
        if type(node) in (*_COMPARISONS, tirx.EQ, tirx.NE) and dtype_of(node.a) in _INDEX_TYPES:
            gap = self._value(node.a, scope) - self._value(node.b, scope)
            if type(node) in _COMPARISONS:
                sign, offset = _COMPARISONS[type(node)]
                guard = gap * sign + offset
                return (guard if truth else -guard - 1,)
            if isinstance(node, tirx.EQ) == truth:
                return gap, -gap
            for side in (gap, -gap):
                if self.facts.imply(side):
                    return (side - 1,)
        return (poly(Unknown()),)


def packed_strides(shape: Sequence[Poly]) -> list[Poly]:
    return [math.prod(shape[axis + 1 :], start=poly(1)) for axis in range(len(shape))]


def has_plain_layout(buffer: Buffer) -> bool:
    """Whether its layout, if it has one, is the row-major one that buffers get by default."""
    layout, default = buffer.ty.layout, tirx.decl_buffer(list(buffer.ty.shape)).ty.layout
    return layout is None or bool(tvm_ffi.structural_equal(layout, default))


def _constant(node: IrNode) -> int | None:
    return int(node.value) if isinstance(node, tirx.IntImm) else None


def _is_atomic(node: IrNode) -> bool:
    if not isinstance(node, ir.Call):
        return False
    names = [operation(node), *(a.value for a in node.args[:1] if isinstance(a, ir.StringImm))]
    return any("atomic" in name.lower() for name in names)


def _jumps(body: Stmt) -> bool:
    """Whether a `break` or a `continue` may cut short the loop whose body this is."""
    found = []

    def visit(node: IrNode) -> tvm_ffi.WalkResult:
        if isinstance(node, tirx.For | tirx.While):
            return tvm_ffi.WalkResult.SKIP
        if not isinstance(node, ir.Call) or operation(node) in ("break_loop", "continue_loop"):
            found.append(node)
        return tvm_ffi.WalkResult.ADVANCE

    kinds = (tirx.For, tirx.While, tirx.stmt.Break, tirx.stmt.Continue, ir.Call)
    tvm_ffi.structural_walk(body, (kinds, visit), order="pre")
    return bool(found)


def _may_stop_early(body: Stmt) -> bool:
    last = body
    while isinstance(last, tirx.SeqStmt | s_tir.SBlockRealize):
        last = last.seq[-1] if isinstance(last, tirx.SeqStmt) else last.block.body
    calls = [call for call in find(body, ir.Call) if operation(call) in ("ret", "thread_return")]
    return bool(calls) or any(not node.same_as(last) for node in find(body, tirx.stmt.Return))
