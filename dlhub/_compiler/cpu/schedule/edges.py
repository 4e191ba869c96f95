"""The edges of tiles: loops stop where their arrays do, and a tile that meets no edge tests none.

TVM's `split` leaves a condition around each store, and a vector loop with one runs lane by lane.
"""

import itertools
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.linear import at, factor, margin
from dlhub._compiler.analysis.polynomials import Poly
from dlhub._compiler.cpu.schedule.wrapping import runs_straight
from dlhub._compiler.tir.aliases import Expr, Stmt
from dlhub._compiler.tir.expressions import (
    INDEX,
    are_equal,
    conjuncts,
    index,
    loads_in,
    simplified,
    uses,
)
from dlhub._compiler.tir.nodes import dtype_of, find, operation

_AS_ONE = "dlhub.as_one"
_RIGID = (tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED)


def as_one(*statements: Stmt) -> Stmt:
    """A tile that is to be tested for edges once, in place of each vector in it."""
    return tirx.AttrStmt(0, _AS_ONE, index(1), tirx.stmt_seq(*statements))


def cut_to_size(nest: Stmt) -> Stmt:
    """`nest` with its conditions out of its inner loops. A vector's first lane is always active."""
    return _guarded(*_cut(nest, tests_vectors=True))


def _cut(node: Stmt, *, tests_vectors: bool) -> tuple[list[Poly], Stmt]:
    """The margins that must not be negative for `node` to do anything, and it without them."""
    if isinstance(node, tirx.IfThenElse) and node.else_case is None:
        found = [own for own in map(margin, conjuncts(node.condition)) if own is not None]
        inner, body = _cut(node.then_case, tests_vectors=tests_vectors)
        if len(found) == len(conjuncts(node.condition)):
            return [*found, *inner], body
        return [], tirx.IfThenElse(node.condition, _guarded(inner, body), None)
    if isinstance(node, tirx.AttrStmt) and node.attr_key == _AS_ONE:
        margins, edge = _cut(node.body, tests_vectors=False)
        return [], _with_interior(node.body, _guarded(margins, edge))
    if isinstance(node, tirx.SeqStmt):
        parts = [_cut(statement, tests_vectors=tests_vectors) for statement in node.seq]
        busy = [margins for margins, body in parts if not isinstance(body, tirx.AllocBuffer)]
        common = [m for m in busy[0] if all(m in margins for margins in busy)]
        rest = [_guarded([m for m in own if m not in common], body) for own, body in parts]
        return common, tirx.stmt_seq(*rest)
    return _cut_loop(node, tests_vectors) if isinstance(node, tirx.For) else ([], node)


def _cut_loop(loop: Stmt, tests_vectors: bool) -> tuple[list[Poly], Stmt]:
    margins, body = _cut(loop.body, tests_vectors=tests_vectors)
    variable, extent, outside, inside = loop.loop_var, loop.extent, [], []
    for own in margins:
        first, fall = at(own, variable, index(0)), -factor(own, variable)
        if not own.atoms and own.constant >= 0:
            continue
        if not uses(own.expression, variable):
            outside.append(own)
        elif fall <= 0 or uses(first.expression, variable):
            inside.append(own)
        elif loop.kind in _RIGID:
            inside.append(own)
            outside.append(first)
        elif not are_equal(extent, count := (first.expression + fall) // fall):
            extent = simplified(tirx.min(extent, count))
    cut = tirx.For(variable, loop.min, extent, loop.kind, _guarded(inside, body))
    is_vector = tests_vectors and loop.kind == tirx.ForKind.VECTORIZED
    return outside, _with_interior(cut, cut) if is_vector else cut


def _guarded(margins: Sequence[Poly], body: Stmt) -> Stmt:
    return tirx.IfThenElse(_all_hold(margins), body, None) if margins else body


def _all_hold(margins: Sequence[Poly]) -> Expr:
    return tirx.all(*(simplified(own.expression >= 0) for own in margins))


def _with_interior(tile: Stmt, edge: Stmt) -> Stmt:
    """`tile` without its tests where none of them can fail, and `edge` elsewhere."""
    interior = _Interior(tile)
    if not interior.can_hold:  # as where an index wraps around, and each branch needs one side
        interior = _Interior(tile, keeps_padding=True)
    if not interior.margins:
        return edge if interior.body.same_as(tile) else interior.body
    return tirx.IfThenElse(_all_hold(interior.margins), interior.body, edge)


class _Interior:
    """A tile without the bounds, padding and clamps that it can do without if `margins` hold."""

    def __init__(self, tile: Stmt, *, keeps_padding: bool = False) -> None:
        self._loops = find(tile, tirx.For)
        self._variables = [loop.loop_var for loop in self._loops]
        self._lanes = [x.loop_var for x in self._loops if x.kind == tirx.ForKind.VECTORIZED]
        self.margins: list[Poly] = []
        changes = [
            (tirx.IfThenElse, self._unguarded),
            (ir.Call, self._unpadded),
            ((tirx.Min, tirx.Max), self._unclamped),
            (tirx.FloorMod, self._unwrapped),
        ]
        self.body = tvm_ffi.structural_map(tile, changes[:1] if keeps_padding else changes)

    @property
    def can_hold(self) -> bool:
        """False if two of the margins plainly exclude each other."""
        sums = (a + b for a, b in itertools.combinations(self.margins, 2))
        return all(both.atoms or both.constant >= 0 for both in sums)

    def _unguarded(self, node: Stmt) -> Stmt:
        return node.then_case if node.else_case is None and self._assumed(node.condition) else node

    def _unpadded(self, call: Expr) -> Expr:
        if operation(call) != "if_then_else" or not uses(call.args[0], *self._variables):
            return call
        condition, then, other = call.args
        if not loads_in(other):
            return then if self._assumed(condition) else call
        return other if not loads_in(then) and self._assumed(condition, truth=False) else call

    def _unclamped(self, clamp: Expr) -> Expr:
        if dtype_of(clamp) != INDEX:
            return clamp
        if isinstance(clamp, tirx.Min) and runs_straight(clamp, self._lanes):
            return clamp.a if self._assumed(clamp.a <= clamp.b) else clamp
        for moving, limit in ((clamp.a, clamp.b), (clamp.b, clamp.a)):
            if uses(moving, *self._lanes) and not uses(limit, *self._lanes):
                is_free = moving <= limit if isinstance(clamp, tirx.Min) else moving >= limit
                return moving if self._assumed(is_free) else clamp
        return clamp

    def _unwrapped(self, wrap: Expr) -> Expr:
        is_inside = tirx.And(wrap.a >= 0, wrap.a < wrap.b)
        return wrap.a if runs_straight(wrap, self._lanes) and self._assumed(is_inside) else wrap

    def _assumed(self, condition: Expr, truth: bool = True) -> bool:
        """Add what makes `condition` be `truth` all over the tile, if that can be said and met."""
        found = [self._least(margin(part)) for part in conjuncts(condition, truth)]
        if None in found:
            return False
        for new in (own for own in found if own is not None and own.atoms):
            alike = [own for own in self.margins if not (own - new).atoms]
            self.margins = [own for own in self.margins if own not in alike]
            self.margins.append(min([new, *alike], key=lambda own: own.constant))
        return True

    def _least(self, own: Poly | None) -> Poly | None:
        if own is None:
            return None
        for loop in self._loops:
            falls = factor(own, loop.loop_var) < 0
            own = at(own, loop.loop_var, loop.extent - 1 if falls else index(0))
        varies = uses(own.expression, *self._variables)
        is_hopeless = not own.atoms and own.constant < 0
        return None if varies or is_hopeless or loads_in(own.expression) else own
