"""A product of small integers takes its terms two at a time.

Before:  y[i, j] += int32(a[i, k]) * int32(b[k, j])
After:   y[i, j] += pair_dot(packed(a[i, 2*k], a[i, 2*k + 1]), packed(b[2*k, j], b[2*k + 1, j]))

The contraction's rule copies each operand anyway, and so packs each pair once.
"""

from dataclasses import replace

from tvm import ir, tirx

from dlhub._compiler.arithmetic.sealing import unsealed
from dlhub._compiler.cpu.math.pairs import packed, pair_dot
from dlhub._compiler.ir.combiners import Combiner, combination
from dlhub._compiler.ir.stages import Axis, Stage
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import DIVISIONS, constant, simplified, substituted
from dlhub._compiler.tir.nodes import dtype_of, find

_SMALL = ("int8", "uint8", "int16")


def in_pairs(stage: Stage) -> Stage | None:
    """None unless it sums products of such integers along one axis, in int32."""
    reduction = stage.reduction
    if not reduction or dtype_of(reduction.accumulator) != "int32" or reduction.axes[1:]:
        return None
    combiner, term = combination(unsealed(reduction.update), reduction.accumulator) or (None, None)
    if combiner is not Combiner.SUM or not isinstance(term, tirx.Mul):
        return None
    if not _is_small(term.a) or not _is_small(term.b):
        return None
    (axis,) = reduction.axes
    pair = Axis.new(axis.var.name, simplified((axis.extent + 1) // 2))

    def both(factor: Expr) -> Expr:
        first, second = (substituted(factor, {axis.var: pair.var * 2 + half}) for half in (0, 1))
        if constant(simplified(axis.extent % 2)) != 0:
            second = tirx.if_then_else(
                pair.var * 2 + 1 < axis.extent, second, tirx.const(0, "int32")
            )
        return packed(first, second)

    update = tirx.Add(reduction.accumulator, pair_dot(both(term.a), both(term.b)))
    return replace(stage, reduction=replace(reduction, axes=(pair,), update=update))


def _is_small(factor: Expr) -> bool:
    """A model's weight that is in panels already is left as it is."""
    is_load = isinstance(factor, tirx.Cast) and isinstance(factor.value, ir.TensorLoad)
    is_plain = is_load and not find(factor.value.indices, ir.TensorLoad, *DIVISIONS)
    return is_plain and dtype_of(factor.value) in _SMALL
