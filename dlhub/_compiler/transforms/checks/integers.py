"""Integer expressions, in arithmetic that neither wraps around nor traps."""

import re
from collections.abc import Callable

from tvm import tirx

from dlhub._compiler.tir.aliases import Expr, IrNode
from dlhub._compiler.tir.nodes import dtype_of

DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
SUMS_AND_PRODUCTS = (tirx.Add, tirx.Sub, tirx.Mul)
_BINARY = (*SUMS_AND_PRODUCTS, *DIVISIONS, tirx.Min, tirx.Max, tirx.RShift)


def is_integer(node: IrNode) -> bool:
    """Whether it is one integer or bool, and no vector."""
    return bool(re.fullmatch(r"u?int\d+|bool", dtype_of(node)))


def limits(dtype: str) -> tuple[int, int]:
    bits = 1 if dtype == "bool" else int(dtype.rpartition("int")[2])
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype[0] == "i" else (0, 2**bits - 1)


def int64(value: Expr | int) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def widened(node: IrNode) -> Expr:
    """An integer as an int64, with its int32 arithmetic done in int64."""
    if isinstance(node, tirx.Cast) and dtype_of(node) == "int64" and is_integer(node.value):
        return widened(node.value)
    if isinstance(node, _BINARY) and dtype_of(node) in ("int32", "int64"):
        return type(node)(widened(node.a), widened(node.b))
    return int64(node)


def without_trap(division: IrNode, is_natural: Callable[[Expr], bool]) -> Expr:
    """The division, but by 1 in place of 0. For code that TVM may move ahead of a check."""
    divisor = division.b
    if not is_integer(divisor) or (isinstance(divisor, tirx.IntImm) and divisor.value):
        return division
    if is_natural(divisor):  # LLVM takes seconds over loops of divisions whose signs it must test
        return type(division)(division.a, tirx.max(divisor, tirx.const(1, dtype_of(divisor))))
    is_zero = tirx.EQ(divisor, tirx.const(0, dtype_of(divisor)))
    return type(division)(division.a, divisor + is_zero.astype(dtype_of(divisor)))
