"""Keeps a long float sum accurate, by moving its total into a second one as it goes.

Before:  for k in range(n):
             y[i] = y[i] + x[i, k]
After:   high = 0
         for chunk in range(ceil(n / 64)):
             high, y[i] = high + y[i], what that sum lost
             for k in the chunk:
                 y[i] = y[i] + x[i, k]
         y[i] = high + y[i]

This is Kahan's summation, with a chunk in place of a term, so its error doesn't grow with `n`.
It works on plain loops, whoever has scheduled them.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, sym, tirx

from dlhub._compiler.arithmetic.sealing import accumulated, is_float_sum, seal
from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.tir.aliases import Buffer, Expr, IrNode, Stmt
from dlhub._compiler.tir.expressions import (
    INDEX,
    conjuncts,
    constant,
    distinct,
    index,
    loads_in,
    substituted,
    uses,
)
from dlhub._compiler.tir.nodes import dtype_of, find
from dlhub._compiler.tir.rewrites import through
from dlhub._compiler.tir.scopes import jumps

_CHUNK = 64  # terms; their own error is then about that of torch's whole sum
SHORT = 2 * _CHUNK
SHORT_AS_WRITTEN = 1024
_FEW_TOTALS = 4


def with_cascaded_sums(function: tirx.PrimFunc, short: int = SHORT) -> tirx.PrimFunc:
    """`function`, which has no blocks. A sum of up to `short` terms runs as it did."""
    if not any(map(is_float_sum, find(function.body, tirx.BufferStore))):
        return function
    body = _cascaded(function.body, short, frozenset())
    if body.same_as(function.body):
        return function
    return through(function.with_body(body), [tirx.transform.ConvertSSA()])


def _cascaded(root: Stmt, short: int, done: frozenset[Buffer]) -> Stmt:
    """The outermost loop that only adds to a buffer cascades that buffer, which is then `done`."""

    def visit(loop: Stmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
        if loop.kind != tirx.ForKind.SERIAL or (total := _Sum.of(loop, done)) is None:
            return mutator.default_mutate(loop)
        inner = _with_body(loop, _cascaded(loop.body, short, done | total.buffers))
        return total.cascaded(inner, short)

    return tvm_ffi.structural_mutate(root, [(tirx.For, visit), (ir.Expr, lambda node, _: node)])


@dataclass(frozen=True)
class _Totals:
    """Elements that a loop only adds to: those at `indices`, inside some loops and conditions."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    frames: tuple[IrNode, ...]  # outermost first

    def each(self, body: Stmt) -> Stmt:
        for frame in reversed(self.frames):
            is_loop = isinstance(frame, tirx.For)
            body = _with_body(frame, body) if is_loop else tirx.IfThenElse(frame, body, None)
        return body


class _Sum:
    """A loop over terms, with the totals that it adds them to."""

    def __init__(self, totals: Sequence[_Totals]) -> None:
        self._totals = totals
        self.buffers = frozenset(each.buffer for each in totals)
        self._high = {each.buffer: _twin(each) for each in totals}
        self._pending = tirx.decl_buffer([index(1)], INDEX, "pending", scope="local")

    @staticmethod
    def of(loop: Stmt, done: frozenset[Buffer]) -> "_Sum | None":
        done = done.union(node.buffer for node in find(loop, tirx.AllocBuffer))
        stores = [store for store in find(loop, tirx.BufferStore) if store.buffer not in done]
        sums = (s.buffer for s in stores if not uses(s.indices, loop.loop_var) and is_float_sum(s))
        totals = [each for buffer in dict.fromkeys(sums) for each in _totals_of(loop, buffer)]
        if not totals or jumps(loop):
            return None
        found = _Sum(totals)
        return found if found._terms(loop, _at_most) > SHORT else None

    def cascaded(self, loop: Stmt, short: int) -> Stmt:
        start = self._for_each(lambda low, high: [_set(high, like(low, 0))])
        finish = self._for_each(lambda low, high: [_set(low, _add(high, low)), *_zeroed(high)])
        allocations = map(tirx.AllocBuffer, [*self._high.values(), self._pending])
        restart = tirx.BufferStore(self._pending, index(0), [index(0)])
        long = tirx.stmt_seq(*allocations, restart, start, self._in_chunks(loop), finish)
        inside = _defined_in(loop)

        def extent(each: Stmt) -> Expr:
            is_known = each.same_as(loop) or not (
                uses(each.extent, *inside) or loads_in(each.extent)
            )
            return each.extent.astype(INDEX) if is_known else index(short + 1)

        terms = sym.Analyzer().simplify(index(0) + self._terms(loop, extent, tirx.max))
        if (known := constant(terms)) is not None:
            return long if known > short else loop
        return tirx.IfThenElse(terms > short, long, loop)

    def _terms(
        self, node: Stmt, extent: Callable[[Stmt], Expr], larger: Callable[..., Expr] = max
    ) -> Expr:
        """How many terms `node` adds to one total at most, given the `extent` of each loop."""
        if isinstance(node, tirx.BufferStore):
            return int(node.buffer in self.buffers)
        counts = [self._terms(part, extent, larger) for part in _parts(node)]
        counts = [count for count in counts if not isinstance(count, int) or count]
        if not counts:
            return 0
        if isinstance(node, tirx.For) and self._is_over_terms(node):
            return counts[0] * extent(node)
        return (
            functools.reduce(larger, counts) if isinstance(node, tirx.IfThenElse) else sum(counts)
        )

    def _is_over_terms(self, loop: Stmt) -> bool:
        stores = [s for s in find(loop, tirx.BufferStore) if s.buffer in self.buffers]
        return bool(stores) and not uses([store.indices for store in stores], loop.loop_var)

    def _is_long(self, loop: Stmt) -> bool:
        is_serial = loop.kind == tirx.ForKind.SERIAL and constant(loop.step) in (None, 1)
        return is_serial and self._is_over_terms(loop) and self._terms(loop, _at_most) > _CHUNK

    def _in_chunks(self, nest: Stmt) -> Stmt:
        """`nest` with each innermost long loop split, and a carry before a chunk when it is due."""

        def visit(loop: Stmt, mutator: tvm_ffi.StructuralMutator) -> Stmt:
            if not self._is_over_terms(loop):
                return loop
            if any(map(self._is_long, find(loop.body, tirx.For))):
                return mutator.default_mutate(loop)
            return self._split(loop) if self._is_long(loop) else loop

        return tvm_ffi.structural_mutate(nest, [(tirx.For, visit), (ir.Expr, lambda node, _: node)])

    def _split(self, loop: Stmt) -> Stmt:
        each = min(self._terms(loop.body, _at_most), _CHUNK)
        size, zero = (like(loop.loop_var, number) for number in (_CHUNK // each, 0))
        chunk, step = ir.Var("chunk", size.ty), ir.Var(loop.loop_var.name, size.ty)
        length = tirx.min(size, loop.extent - chunk * size)
        body = substituted(loop.body, {loop.loop_var: loop.min + chunk * size + step})
        pending, place = self._pending[index(0)], [index(0)]
        carry = tirx.stmt_seq(
            self._for_each(_carry), tirx.BufferStore(self._pending, index(0), place)
        )
        body = tirx.stmt_seq(
            tirx.IfThenElse(pending >= _CHUNK // 2, carry, None),
            tirx.BufferStore(self._pending, pending + length.astype(INDEX) * each, place),
            tirx.For(step, zero, length, tirx.ForKind.SERIAL, body),
        )
        chunks = tirx.truncdiv(loop.extent - 1, size) + 1
        return tirx.For(chunk, zero, chunks, tirx.ForKind.SERIAL, body)

    def _for_each(self, statements: Callable[[Expr, Expr], list[Stmt]]) -> Stmt:
        """`statements(low, high)` for each total and its twin. Twice for one does no harm."""
        nests = []
        for each in self._totals:
            place = each.indices if _is_local(each.buffer) else [index(0)]
            low = tirx.BufferLoad(each.buffer, list(each.indices))
            high = tirx.BufferLoad(self._high[each.buffer], list(place))
            nests.append(each.each(tirx.stmt_seq(*statements(low, high))))
        return tirx.stmt_seq(*distinct(nests))


def _carry(low: Expr, high: Expr) -> list[Stmt]:
    total, lost = ir.Var("total", low.ty), ir.Var("lost", low.ty)
    is_finite = seal(tirx.LT(tirx.abs(lost), like(lost, math.inf)))
    return [
        tirx.Bind(total, _add(high, low)),
        tirx.Bind(lost, _add(seal(tirx.Sub(high, total)), low)),
        _set(high, total),
        _set(low, tirx.Select(is_finite, lost, like(lost, 0))),
    ]


def _totals_of(loop: Stmt, buffer: Buffer) -> list[_Totals]:
    """The elements of `buffer` that `loop` adds to. None if it does anything else with it."""
    paths = list(_paths_to(buffer, loop, ()))
    mentions = [
        node
        for node in find(loop, ir.TensorLoad, tirx.BufferStore, ir.Call)
        if _names(node, buffer)
    ]
    inside = _defined_in(loop)
    if buffer in inside or len(mentions) != 2 * len(paths):
        return []
    found = [_totals_at(store, frames, inside) for store, frames in paths]
    totals = [each for each in found if each]
    places = distinct(store.indices for store, _ in paths)
    # A matrix product's tile would take too long to carry. Its rule sums a slice at a time.
    widths = [sum(isinstance(frame, tirx.For) for frame in each.frames) for each in totals]
    is_tile = len(places) > _FEW_TOTALS or max(widths, default=0) > 1
    if is_tile and any(isinstance(accumulated(store), tirx.Mul) for store, _ in paths):
        return []
    return totals if len(totals) == len(found) and (_is_local(buffer) or len(places) == 1) else []


def _totals_at(store: Stmt, frames: Sequence[IrNode], inside: set[Expr]) -> _Totals | None:
    """What one store adds to, if that stays the same all through the loop."""
    own = [f for f in frames if isinstance(f, tirx.For) and uses(store.indices, f.loop_var)]
    varying = inside - {loop.loop_var for loop in own}

    def is_fixed(node: IrNode) -> bool:
        return not uses(node, *varying) and not loads_in(node)

    conditions = [frame for frame in frames if not isinstance(frame, tirx.For)]
    is_regular = is_fixed([store.indices, *([loop.min, loop.extent] for loop in own)])
    if (
        not is_float_sum(store)
        or not is_regular
        or any(x.kind > tirx.ForKind.UNROLLED for x in own)
    ):
        return None
    if not _is_local(store.buffer):
        # The element may exist only under a condition, and its twin is a single one.
        named = find(store.indices, ir.Var)
        if own or dtype_of(store.value) != dtype_of(store.buffer):
            return None
        if any(not is_fixed(each) and uses(each, *named) for each in conditions):
            return None
    kept = {*own, *filter(is_fixed, conditions)}
    if _is_local(store.buffer) and any(loop.kind == tirx.ForKind.VECTORIZED for loop in own):
        kept = set(own)  # a vector takes no condition, and its lanes all exist
    return _Totals(store.buffer, tuple(store.indices), tuple(f for f in frames if f in kept))


def _paths_to(
    buffer: Buffer, node: Stmt, frames: tuple[IrNode, ...]
) -> Iterator[tuple[Stmt, tuple[IrNode, ...]]]:
    """Each store to `buffer`, with the loops and the conditions around it."""
    if isinstance(node, tirx.BufferStore) and node.buffer.same_as(buffer):
        yield node, frames
    for position, part in enumerate(_parts(node)):
        inner = [node] if isinstance(node, tirx.For) else []
        if isinstance(node, tirx.IfThenElse):
            inner = conjuncts(node.condition, position == 0)
        yield from _paths_to(buffer, part, (*frames, *inner))


def _parts(node: Stmt) -> list[Stmt]:
    if isinstance(node, tirx.IfThenElse):
        return [case for case in (node.then_case, node.else_case) if case is not None]
    if isinstance(node, tirx.SeqStmt):
        return list(node.seq)
    return [node.body] if isinstance(node, tirx.For | tirx.AttrStmt) else []


def _names(node: IrNode, buffer: Buffer) -> bool:
    if isinstance(node, ir.Call):
        return any(map(buffer.same_as, node.args))
    return bool(buffer.same_as(node.source if isinstance(node, ir.TensorLoad) else node.buffer))


def _defined_in(loop: Stmt) -> set[Expr]:
    names = {node.loop_var for node in find(loop, tirx.For)}
    names |= {node.var for node in find(loop, tirx.Bind)}
    return names | {node.buffer for node in find(loop, tirx.AllocBuffer, tirx.DeclBuffer)}


def _at_most(loop: Stmt) -> int:
    """Its extent's highest value, which is huge if the sizes decide."""
    return int(sym.Analyzer().const_int_bound(loop.extent).max_value)


def _is_local(buffer: Buffer) -> bool:
    is_fixed = all(constant(size) is not None for size in buffer.ty.shape)
    return is_fixed and bool(buffer.ty.storage_scope == "local")


def _twin(totals: _Totals) -> Buffer:
    buffer = totals.buffer
    shape = list(buffer.ty.shape) if _is_local(buffer) else [index(1)]
    return tirx.decl_buffer(shape, dtype_of(buffer), f"{buffer.name}_high", scope="local")


def _with_body(loop: Stmt, body: Stmt) -> Stmt:
    return tirx.For(
        *(loop.loop_var, loop.min, loop.extent, loop.kind, body),
        *(loop.thread_binding, loop.annotations, loop.step),
    )


def _add(a: Expr, b: Expr) -> Expr:
    return seal(tirx.Add(a, b))


def _set(element: Expr, value: Expr) -> Stmt:
    return tirx.BufferStore(element.source, value, element.indices)


def _zeroed(element: Expr) -> list[Stmt]:
    return [_set(element, like(element, 0))]
