"""Searches: an argmax or an argmin, as a reduction of a place beside the best value so far.

Before:  best[i] = max(x[i, k] for k);  y[i] = min(k if x[i, k] is best[i] else m for k)
After:   y[i] = the place of the largest x[i, k], in one pass, as topi writes it
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import unsealed
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, StageKind, point_of
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import INDEX_TYPES
from dlhub._compiler.tir.expressions import (
    INDEX,
    are_equal,
    constant,
    index,
    product,
    rewritten,
    same,
    substituted,
    uses,
    wide,
)
from dlhub._compiler.tir.nodes import children, dtype_of, find, is_choice, is_float
from dlhub._compiler.transforms import rows
from dlhub._compiler.transforms.identities import keeps_place

_EXTREMES = (Combiner.MAX, Combiner.MIN)


@dataclass(frozen=True)
class Search:
    """Its state is a place, which is -1 before the first term, and the value there."""

    combiner: Combiner
    earlier: type  # the comparison of places that breaks a tie
    identity: Sequence[Expr]
    term: Sequence[Expr]

    def update(self, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        """The state `a` after the term `b`."""
        stays = keeps_place(self.combiner.value, a[0], a[1], b[1], self.earlier(a[0], b[0]))
        return [tirx.Select(stays, a[0], b[0]), self.combiner.combine(a[1], b[1])]

    def combine(self, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        """The same for two states, of which either may have had no term."""
        place, best = self.update(a, b)
        return [tirx.Select(b[0] < 0, a[0], place), best]


def is_search(reduction: Reduction) -> bool:
    return parts_of(reduction) is not None


def parts_of(reduction: Reduction) -> Search | None:
    if len(reduction.companions) != 1 or not isinstance(reduction.update, tirx.Select):
        return None
    (best,), place = reduction.companions, unsealed(reduction.update.false_value)
    if best.combination is None or constant(reduction.initial) != -1:
        return None
    (combiner, value), state = best.combination, [reduction.accumulator, best.accumulator]
    if combiner not in _EXTREMES or uses(value, *state):
        return None
    start = combiner.identity(dtype_of(value))
    if not _counts(place, reduction.axes) or not same(best.initial, start):
        return None
    for earlier in (tirx.LT, tirx.GT):
        search = Search(combiner, earlier, [reduction.initial, best.initial], [place, value])
        if same(*map(unsealed, (search.update(state, search.term)[0], reduction.update))):
            return search
    return None


def among(stages: Sequence[Stage]) -> list[Stage]:
    """If the stages of a nest are a search and its extreme: those two, starting from constants.

    A search over nothing is refused, so it can't matter what the buffers held before.
    """
    starts = {s.buffer: s.value for s in stages if not s.reduction}
    starts = {buffer: children(x)[1] if is_choice(x) else x for buffer, x in starts.items()}
    reducing = [stage for stage in stages if stage.reduction]
    is_constant = all(isinstance(x, tirx.IntImm | tirx.FloatImm) for x in starts.values())
    kinds = [stage.kind for stage in stages if not stage.guards]
    is_pair = len(stages) == len(kinds) and kinds == [StageKind.MAP] * 2 + [StageKind.REDUCTION] * 2
    if not is_constant or not is_pair or starts.keys() != {stage.buffer for stage in reducing}:
        return []

    def started(reduction: Reduction) -> Reduction:
        companions = tuple(map(started, reduction.companions))
        return replace(reduction, initial=starts[reduction.initial.source], companions=companions)

    found = [replace(s, reduction=s.reduction and started(s.reduction)) for s in reducing]
    is_one = any(stage.reduction and is_search(stage.reduction) for stage in found)
    return found if is_one else []


def in_one_pass(extreme: Stage, first: Stage) -> Stage | None:
    """`first` as a search, if it finds the first place at which the terms of `extreme` reach it."""
    theirs, axes = ((*stage.axes, *stage.reduced) for stage in (extreme, first))
    is_alike = (len(extreme.axes), len(theirs)) == (len(first.axes), len(axes))
    if not is_alike or extreme.combiner not in _EXTREMES or first.combiner is not Combiner.MIN:
        return None
    if extreme.buffer in extreme.reads:
        return None
    if not all(are_equal(a.extent, b.extent) for a, b in zip(theirs, axes, strict=True)):
        return None
    extreme = extreme.substituted({a.var: b.var for a, b in zip(theirs, axes, strict=True)})
    (found, combiner, value, _), (own, _, choice, _) = map(rows.parts_of, (extreme, first))
    start, is_best = combiner.identity(dtype_of(value)), tirx.EQ(value, extreme.element)
    place, none = point_of(own.axes), Combiner.MIN.identity(INDEX)
    is_best = tirx.Or(is_best, tirx.isnan(value)) if is_float(value) else is_best
    if not (
        isinstance(choice, tirx.Select)
        and same([choice.condition, own.initial], [is_best, none])
        and same([extreme.value, found.initial], [found.accumulator, start])
        and are_equal(choice.true_value, place)
        and are_equal(choice.false_value, product(axis.extent for axis in own.axes))
    ):
        return None
    search = Search(combiner, tirx.LT, [index(-1), start], [place, value])
    state = [own.accumulator, found.accumulator]
    parts = zip(state, search.identity, search.update(state, search.term), strict=True)
    reduction, best = (Reduction(own.axes, *each) for each in parts)
    result = substituted(first.value, {state[0]: tirx.Select(state[0] < 0, none, state[0])})
    return replace(first, value=result, reduction=replace(reduction, companions=(best,)))


def _counts(place: Expr, axes: Sequence[Axis]) -> bool:
    """Whether `place` numbers the points of `axes` in order, in 32 bits or in 64."""

    def uncast(node: Expr) -> Expr | None:
        if isinstance(node, tirx.Cast) and dtype_of(node) in INDEX_TYPES:
            return rewritten(node.value, uncast)
        return wide(node) if isinstance(node, ir.Var | tirx.IntImm) else None

    is_arithmetic = not find(place, ir.Call, ir.TensorLoad, tirx.FloatImm, tirx.Select)
    return is_arithmetic and are_equal(rewritten(place, uncast), point_of(axes))
