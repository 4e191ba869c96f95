"""A long chain of choices, such as TVM makes of a concatenation, as a search by bisection."""

import itertools
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.analysis.linear import margin
from dlhub._compiler.analysis.ranges import Ranges
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.expressions import DIVISIONS
from dlhub._compiler.tir.nodes import find, is_buffer, operation, sizes_in

_LONG = 16


def with_bisected_choices(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with the same results. A chain of hundreds is slow, and too deep to analyse."""
    ranges = Ranges(sizes_in([*filter(is_buffer, function.params)]))

    def bisected(chain: Expr) -> Expr:
        conditions, values, rest = [], [], chain
        while operation(rest) == "if_then_else":
            condition, value, rest = rest.args
            conditions.append(condition)
            values.append(value)
        if len(conditions) < _LONG or find(conditions, ir.TensorLoad, ir.Call, *DIVISIONS):
            return chain
        is_ordered = all(_implies(*pair, ranges) for pair in itertools.pairwise(conditions))
        return _search(conditions, [*values, rest]) if is_ordered else chain

    return tvm_ffi.structural_map(function, (ir.Call, bisected), order="pre")


def _search(conditions: Sequence[Expr], values: Sequence[Expr]) -> Expr:
    if not conditions:
        return values[0]
    half = len(conditions) // 2
    before = _search(conditions[:half], values[: half + 1])
    return tirx.if_then_else(
        conditions[half], before, _search(conditions[half + 1 :], values[half + 1 :])
    )


def _implies(first: Expr, second: Expr, ranges: Ranges) -> bool:
    """Whether two bounds on an index differ only by sizes and numbers that loosen the second."""
    tight, loose = margin(first), margin(second)
    return tight is not None and loose is not None and ranges.sizes.imply(loose - tight)
