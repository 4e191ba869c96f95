"""A sum that is rescaled as its maximum grows, as in an online softmax, becomes two reductions.

Before:  m, s = max(m, x[k]), s * exp(m - max(m, x[k])) + t[k] * exp(x[k] - max(m, x[k]))
After:   m = max(m, x[k]), and then s = s + t[k] * exp(x[k] - m)

That takes half the exponentials, its terms may be reordered, and its derivative needs no history.
"""

import math
from dataclasses import replace

from tvm import s_tir, tirx

from dlhub._compiler.arithmetic.terms import like
from dlhub._compiler.ir.combiners import Combiner
from dlhub._compiler.ir.nests import Nest, Opaque, Step
from dlhub._compiler.ir.reading import read_nests
from dlhub._compiler.ir.stages import Axis, Reduction, Stage, StageKind, joint_extent
from dlhub._compiler.ir.writing import write_body
from dlhub._compiler.tir.aliases import Buffer, Expr, Stmt
from dlhub._compiler.tir.blocks import has_schedule
from dlhub._compiler.tir.expressions import index, is_constant, loads_in, same, substituted, uses
from dlhub._compiler.tir.nodes import children, dtype_of, find, operation


def with_rescaling_undone(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """It changes the reduction blocks of that form that have not been scheduled."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.iter_values or not find(root, tirx.Bind):
        return function
    steps, scratch = list[Step](), list[Buffer]()
    for statement in tirx.stmt_list(root.block.body):
        steps += _apart(statement, scratch) or [Opaque(statement)]
    if not scratch:
        return function
    return write_body(function, steps, [*root.block.alloc_buffers, *scratch])


def _apart(statement: Stmt, scratch: list[Buffer]) -> list[Stage]:
    """The maximum, the exponentials, which are added to `scratch`, and the sums. Or nothing."""
    if len(find(statement, tirx.Bind)) < 2 or has_schedule(statement):
        return []
    (nest,) = read_nests([statement], ())
    if not isinstance(nest, Nest) or nest.is_tuned or nest.temporaries or len(nest.stages) < 4:
        return []
    count = len(nest.stages) // 2
    starts, (*sums, peak) = nest.stages[:count], nest.stages[count:]
    first = {each.buffer: each.value for each in starts if each.kind is StageKind.MAP}
    is_plain = all(
        each.kind is StageKind.REDUCTION
        and not each.guards
        and dtype_of(each.buffer) == dtype_of(peak.buffer) in ("float32", "float64")
        and isinstance(first.get(each.buffer), tirx.FloatImm)
        for each in (*sums, peak)
    )
    if not is_plain or peak.combiner is not Combiner.MAX or any(each.guards for each in starts):
        return []
    assert peak.reduction
    assert peak.reduction.combination
    term, lowest = peak.reduction.combination[1], first[peak.buffer]
    factors = [_factor(each, peak, term) for each in sums]
    if any(factor is None for factor in factors) or not all(
        is_constant(first[s.buffer], 0) for s in sums
    ):
        return []
    if not lowest.value < math.inf:
        return []
    powers = Stage.holding("powers", tirx.exp(term - peak.element), _as_laid_out(peak, term))
    start = first[sums[0].buffer]
    if lowest.value == -math.inf:  # as written, a first term of -inf gives exp(-inf + inf)
        leading = substituted(term, {axis.var: index(0) for axis in peak.reduced})
        spoilt = tirx.Select(tirx.EQ(leading, lowest), like(start, math.nan), start)
        start = tirx.if_then_else(joint_extent(peak.reduced) > 0, spoilt, start)
    stages = [replace(peak, reduction=replace(peak.reduction, initial=lowest)), powers]
    scratch.append(powers.buffer)
    for stage, factor in zip(sums, factors, strict=True):
        weighted = powers.element if is_constant(factor, 1) else tirx.Mul(factor, powers.element)
        total = Reduction.of(peak.reduced, Combiner.SUM, weighted, start)
        stages.append(replace(stage, value=total.accumulator, reduction=total))
    return stages


def _as_laid_out(stage: Stage, term: Expr) -> list[Axis]:
    """All its axes, with the one last along which the first operand of `term` lies."""
    last = [list(load.indices)[-1:] for load in loads_in(term)[:1]]
    return sorted((*stage.axes, *stage.reduced), key=lambda axis: uses(last, axis.var))


def _factor(stage: Stage, peak: Stage, term: Expr) -> Expr | None:
    """The `t` of a sum that has the form above, beside the maximum `peak` of `term`."""
    total = stage.reduction
    assert total
    if len(total.companions) != 1 or not isinstance(total.update, tirx.Add):
        return None
    (high,) = total.companions
    if not same(high.initial, peak.element):
        return None

    def scaled(node: Expr, exponent: Expr) -> Expr | None:
        """What `node` multiplies `exp(exponent - the new maximum)` by."""
        pairs = [(tirx.const(1, dtype_of(node)), node)]
        pairs += [(node.a, node.b), (node.b, node.a)] if isinstance(node, tirx.Mul) else []
        for factor, power in pairs:
            if operation(power) == "exp" and same(power.args[0], tirx.Sub(exponent, high.update)):
                return factor
        return None

    for old, new in (children(total.update), children(total.update)[::-1]):
        kept, factor = scaled(old, high.accumulator), scaled(new, term)
        if kept is not None and kept.same_as(total.accumulator) and factor is not None:
            return None if uses(factor, total.accumulator, high.accumulator) else factor
    return None
