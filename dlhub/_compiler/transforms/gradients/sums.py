"""Sums a term into an array, in the stages that a scheduler does best on.

What is summed over loops that the indices don't use is a contraction, and becomes a sum of a
product of plain loads. What remains is gathered, or scattered if its indices can't be inverted.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.analysis.linear import extremes
from dlhub._compiler.analysis.polynomials import polynomial
from dlhub._compiler.analysis.ranges import proves
from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.tir.aliases import Buffer, Expr
from dlhub._compiler.tir.expressions import (
    distinct,
    index,
    is_constant,
    loads_in,
    may_trap,
    replaced,
    same,
    simplified,
    simplifier,
    uses,
)
from dlhub._compiler.tir.nodes import (
    dtype_of,
    find,
    is_float,
    operation,
    scalars_in,
    structural_key,
)
from dlhub._compiler.tir.scopes import Guard
from dlhub._compiler.transforms.gradients.dataflow import Dataflow
from dlhub._compiler.transforms.gradients.inversion import gathered
from dlhub._compiler.transforms.gradients.terms import (
    Loops,
    Term,
    added,
    guarded,
    loops_over,
    multiplied,
)


def summed(flow: Dataflow, name: str, axes: Loops, term: Term) -> Expr:
    """All that `term` gives the element at `axes`. The stages that it takes are added to `flow`."""
    term = term.without_unit_loops()
    if term.ragged:  # no array can hold a value for each of its iterations
        return _gathered_or_scattered(flow, name, axes, _ragged_first(term))
    term = _with_places_stored(flow, term)
    indexed = scalars_in(term.indices)
    over = {loop: extent for loop, extent in term.loops.items() if loop not in indexed}
    kept = _in_storage_order(term)
    if over and not uses(term.conditions, *over) and _is_safe(term.value, term):
        inner, outer = _factored(flow, name, term, over)
        value = multiplied([*inner, *outer], dtype_of(term.value))
        if not outer and (found := _as_convolution(flow, name, axes, replace(term, value=value))):
            return found[0]
        contraction = flow.reduce(name, kept, over, multiplied(inner, dtype_of(value)))
        term = replace(term, loops=kept, value=multiplied([contraction, *outer], dtype_of(value)))
    elif not over and not term.guards and (found := _as_convolution(flow, name, axes, term)):
        return found[0]
    return _gathered_or_scattered(flow, name, axes, term)


def _with_places_stored(flow: Dataflow, term: Term) -> Term:
    """An index that is computed from floats, as in sampling, is computed once for all the terms."""
    changes = []
    positions = [*term.indices, *(i for load in loads_in(term.value) for i in load.indices)]
    for position in distinct(positions) if loads_in(positions) else ():
        loads, used = loads_in(position), scalars_in(position)
        axes = {loop: extent for loop, extent in term.loops.items() if loop in used}
        if not any(map(is_float, loads)) or len(axes) == len(term.loops) or may_trap(position):
            continue
        if not flow.ahead and all(_is_inside(load, axes) for load in loads):
            if (key := structural_key([position, *axes.values()])) not in flow.places:
                flow.places[key] = flow.load(flow.define("places", axes, position), list(axes))
            changes.append((position, flow.places[key]))
    return term.mapped(lambda each: replaced(each, changes)) if changes else term


def _ragged_first(term: Term) -> Term:
    """The loops that only run along the rows of dense operands go inside the ragged ones."""
    outer = scalars_in([*term.ragged, *term.ragged.values()])
    return replace(term, loops={k: v for k, v in term.loops.items() if k in outer} | term.loops)


def _gathered_or_scattered(flow: Dataflow, name: str, axes: Loops, term: Term) -> Expr:
    if (cases := gathered(term, axes)) is None:
        return flow.load(flow.scatter(name, axes.values(), _inside(term, axes)), list(axes))
    return added((_gather(flow, name, axes, case) for case in cases), dtype_of(term.value))


def _gather(flow: Dataflow, name: str, axes: Loops, term: Term) -> Expr:
    if any(is_constant(condition, 0) for condition in term.conditions):
        return like(term.value, 0)
    if not term.loops:
        return guarded(term.guards, term.value)
    # A border's guard picks out one element, so its sum need not be made for all.
    is_inner = [uses(condition, *term.loops) for condition in term.conditions]
    inner = [c for c, found in zip(term.conditions, is_inner, strict=True) if found]
    free = axes.keys() - scalars_in([term.value, *inner]).keys()
    picks = [isinstance(c, tirx.EQ) and uses(c, *free) and not loads_in(c) for c in term.conditions]
    picks = [pick and not found for pick, found in zip(picks, is_inner, strict=True)]
    inside = [guard for guard, pick in zip(term.guards, picks, strict=True) if not pick]
    outside = [guard for guard, pick in zip(term.guards, picks, strict=True) if pick]
    return guarded(outside, flow.reduce(name, axes, term.loops, guarded(inside, term.value)))


def _in_storage_order(term: Term) -> Loops:
    """The loops of the indices: first the offsets within windows, then one for each axis."""
    chief: list[Expr] = []
    offsets: list[Expr] = []
    for each in term.indices:
        used = scalars_in(each)
        loops = [loop for loop in term.loops if loop in used]
        is_data = bool(loads_in(each))
        chief += loops if is_data else loops[:1]
        offsets += [] if is_data else loops[1:]
    return {loop: term.loops[loop] for loop in (*offsets, *chief)}


def _is_safe(value: Expr, term: Term) -> bool:
    """Whether `value` may be computed in all the term's iterations, whatever its guards."""
    if not any(guard.protects for guard in term.guards):
        return True
    return not may_trap(value) and all(_is_inside(x, term.loops) for x in loads_in(value))


def _is_inside(load: Expr, loops: Loops) -> bool:
    return not loads_in(load.indices) and not _doubts(load.indices, load.source, loops)


def _doubts(indices: Sequence[Expr], buffer: Buffer, loops: Loops) -> list[Expr]:
    """The conditions for `indices` to be inside `buffer` that may not hold."""
    pairs = zip(indices, buffer.ty.shape, strict=True)
    return [test for at, size in pairs for test in (at >= 0, at < size) if not proves(test, loops)]


def _factors(node: Expr, over: Loops) -> list[Expr]:
    if isinstance(node, tirx.Mul):
        return _factors(node.a, over) + _factors(node.b, over)
    if isinstance(node, tirx.Div) and is_float(node) and not uses(node.b, *over):
        return [*_factors(node.a, over), like(node, 1) / node.b]
    return [node]


def _factored(flow: Dataflow, name: str, term: Term, over: Loops) -> tuple[list[Expr], list[Expr]]:
    """The factors that vary along `over`, and the others. Reused ones get stages of their own."""
    factors = _factors(term.value, over)
    outer = [factor for factor in factors if not uses(factor, *over)]
    spans = [
        (factor, scalars_in(factor).keys() & term.loops.keys())
        for factor in factors
        if uses(factor, *over)
    ]
    groups: list[tuple[set[Expr], list[Expr]]] = []
    for factor, loops in sorted(spans, key=lambda pair: -len(pair[1])):
        if (group := next((found for wider, found in groups if loops <= wider), None)) is None:
            groups.append((loops, group := []))
        group.append(factor)
    inner = [multiplied(group, dtype_of(term.value)) for _, group in groups]
    if len(inner) > 1:
        inner = [_stored(flow, name, factor, term.loops) for factor in inner]
    return inner, outer


def _stored(flow: Dataflow, name: str, factor: Expr, loops: Loops) -> Expr:
    padded = factor.args[1] if operation(factor) == "if_then_else" else factor
    if isinstance(padded, ir.TensorLoad):
        return factor
    if isinstance(factor, tirx.Cast) and isinstance(load := factor.value, ir.TensorLoad):
        # Widen the array, not its windows.
        whole = {ir.Var("i", each.ty): each for each in load.source.ty.shape}
        widened = tirx.BufferLoad(load.source, list(whole)).astype(dtype_of(factor))
        return flow.load(flow.define(f"{load.source.name}_wide", whole, widened), load.indices)
    axes = {loop: loops[loop] for loop in scalars_in(factor) if loop in loops}
    return flow.load(flow.define(f"{name}_factor", axes, factor), list(axes))


def _as_convolution(flow: Dataflow, name: str, axes: Loops, term: Term) -> Sequence[Expr]:
    """A convolution of stride 1 has another as its gradient, over a padded operand."""
    value = term.value
    if not isinstance(value, tirx.Mul) or all(isinstance(i, ir.Var) for i in term.indices):
        return ()
    if not isinstance(value.a, ir.TensorLoad) or not isinstance(value.b, ir.TensorLoad):
        return ()
    if len(cases := gathered(term, axes) or []) != 1:
        return ()
    (case,) = cases
    divides = find(case.parts, tirx.FloorDiv, tirx.FloorMod)
    if divides or not case.loops:
        return ()
    for padded, weights in ((case.value.a, case.value.b), (case.value.b, case.value.a)):
        if _is_inside(weights, axes | case.loops):
            operand = _padded(flow, padded, case, axes)
            return [flow.reduce(name, axes, case.loops, operand * weights)]
    return ()


def _padded(flow: Dataflow, load: Expr, term: Term, axes: Loops) -> Expr:
    """`load` under the term's guards: from a padded copy, if they only keep it inside its array."""
    loops = axes | term.loops
    ends = [extremes(polynomial(each), loops) for each in load.indices]
    tests = list(map(simplifier(loops), _doubts(load.indices, load.source, loops)))
    if None in ends or not tests or not same(tests, term.conditions):
        return guarded(term.guards, load)
    bounds = [(low.expression, high.expression) for low, high in filter(None, ends)]
    wide = loops_over(simplified(high - low + 1) for low, high in bounds)
    places = [simplified(axis + low) for axis, (low, _) in zip(wide, bounds, strict=True)]
    guards = list(map(Guard, _doubts(places, load.source, wide)))
    copy = flow.define(
        f"{load.source.name}_padded", wide, guarded(guards, flow.load(load.source, places))
    )
    shifted = zip(load.indices, bounds, strict=True)
    return flow.load(copy, [simplified(at - low) for at, (low, _) in shifted])


def _inside(term: Term, axes: Loops) -> Term:
    """An index that is data may be wrong, and must not lead to a write outside the array."""
    bounds = [
        Guard(tirx.And(each >= index(0), each < size))
        for each, size in zip(term.indices, axes.values(), strict=True)
        if loads_in(each)
    ]
    return replace(term, guards=(*term.guards, *bounds))
