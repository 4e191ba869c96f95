"""The reductions whose terms may be taken in any order, and how to combine two of their totals."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from dlhub._compiler.ir.stages import Fold
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.indices import same, uses
from dlhub._compiler.tir.nodes import children, dtype_of

Combine: TypeAlias = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Combiner:
    """A fold as `total = combine(total, term)`, where a part's own total begins as `identity`."""

    combine: Combine
    term: Expr
    identity: Expr

    @staticmethod
    def of(fold: Fold) -> "Combiner | None":
        dtype, total = dtype_of(fold.total), fold.total
        for term in children(fold.update):
            if dtype_of(term) != dtype or uses(term, total):
                continue
            for combine, identity in _combiners(dtype):
                if any(
                    same(fold.update, combine(*pair)) for pair in ((total, term), (term, total))
                ):
                    # Where a term may be taken twice, any part may begin as the whole does.
                    first = fold.start if identity is None else tirx.const(identity, dtype)
                    return Combiner(combine, term, first)
        return None


def _combiners(dtype: str) -> list[tuple[Combine, int | None]]:
    if dtype == "bool":
        return [(tirx.And, None), (tirx.Or, None), (tirx.Min, None), (tirx.Max, None)]
    if "float" in dtype:
        return [(tirx.Add, 0), (tirx.Max, None), (tirx.Min, None)]
    return [
        *((tirx.Add, 0), (tirx.Mul, 1), (operator.xor, 0)),
        *((tirx.Min, None), (tirx.Max, None), (operator.and_, None), (operator.or_, None)),
    ]
