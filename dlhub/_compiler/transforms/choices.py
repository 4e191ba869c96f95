"""A long chain of choices, such as TVM makes of a concatenation, as a search by bisection."""

import itertools
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.indices import COMPARISONS, DIVISIONS, margin, wide
from dlhub._compiler.tir.nodes import dtype_of, find, is_buffer, operation

_LONG = 16
_INDICES = ("int32", "int64")


def with_bisected_choices(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with the same results. A chain of hundreds is slow, and too deep to analyse."""
    shapes = [parameter.ty.shape for parameter in function.params if is_buffer(parameter)]
    sizes = {size for shape in shapes for size in shape if isinstance(size, ir.Var)}

    def bisected(chain: Expr) -> Expr:
        conditions, values, rest = [], [], chain
        while operation(rest) == "if_then_else":
            condition, value, rest = rest.args
            conditions.append(condition)
            values.append(value)
        if len(conditions) < _LONG or find(conditions, ir.TensorLoad, ir.Call, *DIVISIONS):
            return chain
        is_ordered = all(_implies(*pair, sizes) for pair in itertools.pairwise(conditions))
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


def _implies(first: Expr, second: Expr, sizes: set[ir.Var]) -> bool:
    """Whether two bounds on an index differ only by sizes and numbers that loosen the second."""
    if not all(isinstance(c, COMPARISONS) and dtype_of(c.a) in _INDICES for c in (first, second)):
        return False
    tight, loose = (margin(type(c)(wide(c.a), wide(c.b))) for c in (first, second))
    if tight is None or loose is None:
        return False
    gap = loose.plus(tight, -1).expression
    analyzer = tvm.sym.Analyzer()
    for size in sizes.intersection(find(gap, ir.Var)):
        analyzer.update(size, tvm.sym.ConstIntBound(0, tvm.sym.ConstIntBound.POS_INF))
    return bool(analyzer.can_prove(gap >= 0))
