"""Copies of a stage's operands, with an element for each place that its window visits.

Before:  y[i] += (x[i + k - 1] if 1 <= i + k <= n else 0) * w[k]
After:   padded[u] = x[u - 1] if 1 <= u <= n else 0
         y[i] += padded[i + k] * w[k]
"""

from tvm import ir, tirx

from dlhub._compiler.analysis.linear import coefficients, extremes, margin
from dlhub._compiler.analysis.polynomials import Poly, poly, polynomial, symbol
from dlhub._compiler.ir.stages import Axis, Stage, extents_of
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import conjuncts, index, loads_in, simplified, substituted
from dlhub._compiler.tir.nodes import operation, variables_in


def copied(operand: Expr, axes: list[Axis]) -> tuple[Stage, Expr] | None:
    """A stage that copies what `operand` is at the points of `axes`, and the load from its copy.

    The operand is a load, perhaps with padding. None of the axes may be empty.
    """
    extents = extents_of(axes)
    if (forms := _forms(operand)) is None:
        return None
    own, places, values = list[Axis](), [], dict[Expr, Expr]()
    moves: list[dict[Expr, Poly]] = []
    for form in forms:
        if (steps := coefficients(form, extents)) is None or any(s.atoms for s in steps.values()):
            return None
        if not steps or steps in moves or {k: -v for k, v in steps.items()} in moves:
            continue
        units = [loop for loop, step in steps.items() if step in (1, -1)]
        move = sum((step * symbol(loop) for loop, step in steps.items()), poly(0))
        if (
            not units
            or not values.keys().isdisjoint(steps)
            or not (ends := extremes(move, extents))
        ):
            return None
        low, high = (end.expression for end in ends)
        moves.append(steps)
        own.append(Axis.new("place", simplified(high - low + 1)))
        places.append(simplified(move.expression - low))
        values |= dict.fromkeys(steps, index(0))
        values[units[0]] = (own[-1].var + low) * steps[units[0]].constant
    copy = Stage.holding("operand", substituted(operand, values), own)
    return (copy, copy.buffer[tuple(places)]) if own else None


def _forms(operand: Expr) -> list[Poly] | None:
    """All the integers that it depends on: its indices, and then the margins of its conditions."""
    margins: list[Poly | None] = []
    while operation(operand) == "if_then_else" and not variables_in(operand.args[2]):
        margins += map(margin, conjuncts(operand.args[0]))
        operand = operand.args[1]
    while isinstance(operand, tirx.Cast):
        operand = operand.value
    if not isinstance(operand, ir.TensorLoad) or loads_in(operand.indices) or None in margins:
        return None
    return [*map(polynomial, operand.indices), *(own for own in margins if own is not None)]
