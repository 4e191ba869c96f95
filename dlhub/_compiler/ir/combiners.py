"""The operations by which a reduction joins each term to its accumulator."""

import enum
import functools
import math

from tvm import tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import uses


class Combiner(enum.Enum):
    """An associative and commutative operation, by its class of node."""

    SUM = tirx.Add
    PRODUCT = tirx.Mul
    MAX = tirx.Max
    MIN = tirx.Min
    ALL = tirx.And
    ANY = tirx.Or
    AND = tirx.BitwiseAnd
    OR = tirx.BitwiseOr
    XOR = tirx.BitwiseXor

    def combine(self, first: Expr, second: Expr) -> Expr:
        return self.value(first, second)

    @property
    def is_idempotent(self) -> bool:
        """Whether a term may be taken twice."""
        return self not in (Combiner.SUM, Combiner.PRODUCT, Combiner.XOR)

    def identity(self, dtype: str) -> Expr:
        if self is Combiner.MAX:
            return tirx.const(-math.inf, dtype) if "float" in dtype else tirx.min_value(dtype)
        if self is Combiner.MIN:
            return tirx.const(math.inf, dtype) if "float" in dtype else tirx.max_value(dtype)
        if self is Combiner.AND:
            return ~tirx.const(0, dtype)
        return tirx.const(int(self in (Combiner.PRODUCT, Combiner.ALL)), dtype)


def combination(update: Expr, accumulator: Expr) -> tuple[Combiner, Expr] | None:
    """`update` as `combiner.combine(accumulator, term)`, in which the term needs no accumulator."""

    def operands(node: Expr, combiner: Combiner) -> list[Expr]:
        if combiner is Combiner.SUM and isinstance(node, tirx.Sub) and uses(node.a, accumulator):
            return [*operands(node.a, combiner), -node.b]
        if type(node) is combiner.value and uses(node, accumulator):
            return operands(node.a, combiner) + operands(node.b, combiner)
        return [node]

    for combiner in Combiner:
        parts = operands(update, combiner)
        terms = [part for part in parts if not part.same_as(accumulator)]
        if len(terms) == len(parts) - 1 > 0 and not uses(terms, accumulator):
            return combiner, functools.reduce(combiner.combine, terms)
    return None
