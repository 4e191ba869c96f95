"""A search, such as an argmax, as two plain reductions, whose terms may be taken in any order.

Before:  place, best = (place if best stays the best else k), max(best, x[k])
After:   best = max(best, x[k]), and then place = min(place, k if x[k] is the best else highest)
"""

from dataclasses import replace

from tvm import tirx

from dlhub._compiler.analysis.ranges import proves
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.nests import Nest, Opaque, Step
from dlhub._compiler.ir.reading import read_nests
from dlhub._compiler.ir.stages import Reduction, Stage, StageKind, extents_of
from dlhub._compiler.tir.expressions import constant, loads_in, same, uses
from dlhub._compiler.tir.nodes import dtype_of, find, is_float, operation
from dlhub._compiler.transforms.identities import keeps_place


def as_reductions(step: Step) -> list[Step]:
    """`step` itself, unless it is a search of topi's. A call with no terms has been refused."""
    if not isinstance(step, Opaque) or len(find(step.statement, tirx.Bind)) != 2:
        return [step]
    (nest,) = read_nests([step.statement], ())
    if not isinstance(nest, Nest) or nest.is_tuned or nest.temporaries or len(nest.stages) != 4:
        return [step]
    nowhere, start, place, best = nest.stages
    kinds = [StageKind.MAP] * 2 + [StageKind.REDUCTION] * 2
    if [each.kind for each in nest.stages] != kinds or any(each.guards for each in nest.stages):
        return [step]
    first = [
        x.args[1] if operation(x) == "if_then_else" else x for x in (nowhere.value, start.value)
    ]
    is_started = same([nowhere.element, start.element], [place.element, best.element])
    if (
        not is_started
        or constant(first[0]) != -1
        or best.combiner not in (Combiner.MAX, Combiner.MIN)
    ):
        return [step]
    assert best.reduction
    if not same(first[1], best.combiner.identity(dtype_of(best.buffer))):
        return [step]
    if (found := _place_of(place, best)) is None:
        return [step]
    return [replace(best, reduction=replace(best.reduction, initial=first[1])), found]


def _place_of(place: Stage, best: Stage) -> Stage | None:
    assert place.reduction
    assert best.reduction
    assert best.reduction.combination
    (combiner, term), held, choice = (
        best.reduction.combination,
        place.reduction,
        place.reduction.update,
    )
    if len(held.companions) != 1 or not isinstance(choice, tirx.Select):
        return None
    position, loops = choice.false_value, extents_of((*place.axes, *place.reduced))
    if not choice.true_value.same_as(held.accumulator) or loads_in(position):
        return None
    if uses(position, held.accumulator, held.companions[0].accumulator):
        return None
    for order, among_ties in ((tirx.LT, Combiner.MIN), (tirx.GT, Combiner.MAX)):
        is_earlier = order(held.accumulator, position)
        expected = keeps_place(
            combiner.value, held.accumulator, held.companions[0].accumulator, term, is_earlier
        )
        if same(choice.condition, expected) and proves(position >= 0, loops):
            is_best, none = tirx.EQ(term, best.element), among_ties.identity(dtype_of(position))
            is_best = tirx.Or(is_best, tirx.NE(term, term)) if is_float(term) else is_best
            total = Reduction.of(
                place.reduced, among_ties, tirx.Select(is_best, position, none), none
            )
            return replace(place, value=total.accumulator, reduction=total)
    return None
