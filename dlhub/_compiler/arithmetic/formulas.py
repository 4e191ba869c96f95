"""NumPy's operations in terms of those that every device has.

The operands are variables, with 32 or 64 bits in each lane.
"""

from typing import Any

from tvm import tirx

from dlhub._compiler.arithmetic.terms import converted, let, like, number_of
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import bits_of, element_of
from dlhub._compiler.tir.nodes import dtype_of, is_float


def wrapping(kind: Any, a: Expr, b: Expr) -> Expr:
    """A signed overflow is undefined, but an unsigned one wraps around."""
    unsigned = f"uint{bits_of(dtype_of(a))}"
    result = kind(converted(a, unsigned), converted(b, unsigned))
    return converted(result, element_of(dtype_of(a)))


def divided(kind: Any, a: Expr, b: Expr) -> Expr:
    """A CPU traps on the lowest integer over -1, which wraps around, and on a divisor of 0.

    The checks refuse a 0, but a lane that is masked out may hold one.
    """
    zero, one = like(a, 0), like(a, 1)
    if dtype_of(a).startswith("u"):
        return _quotient_or_remainder(kind, a, tirx.Select(tirx.EQ(b, zero), one, b))
    is_minus_one = tirx.EQ(b, like(a, -1))
    divisor = tirx.Select(tirx.Or(is_minus_one, tirx.EQ(b, zero)), one, b)
    result = let(lambda safe: _quotient_or_remainder(kind, a, safe), divisor)
    if kind in (tirx.Mod, tirx.FloorMod):
        return result
    return tirx.Select(is_minus_one, wrapping(tirx.Sub, zero, a), result)


def same(value: Expr) -> Expr:
    """As a function, this hides a value from TVM's analyzer."""
    return value


def extreme(kind: Any, a: Expr, b: Expr) -> Expr:
    """The larger or the smaller, or a NaN if either is one."""
    beats = a > b if kind is tirx.Max else a < b
    return tirx.Select(beats, a, tirx.Select(tirx.EQ(a, a), b, a))


def differs(a: Expr, b: Expr) -> Expr:
    """TVM's own `!=` is false for a NaN."""
    if not is_float(a):
        return tirx.NE(a, b)
    equal = tirx.EQ(a, b)
    return tirx.Select(equal, like(equal, False), like(equal, True))


def divided_by_number(kind: Any, a: Expr, number: int) -> Expr:
    return _quotient_or_remainder(kind, a, like(a, number))


def _quotient_or_remainder(kind: Any, a: Expr, b: Expr) -> Expr:
    """For a divisor that is neither 0 nor -1."""
    is_quotient, number = kind in (tirx.Div, tirx.FloorDiv), number_of(b)
    if kind in (tirx.Div, tirx.Mod) or dtype_of(a).startswith("u"):
        return (tirx.Div if is_quotient else tirx.Mod)(a, b)
    if number is not None and int(number).bit_count() == 1:
        shift = like(a, int(number).bit_length() - 1)
        return tirx.RShift(a, shift) if is_quotient else tirx.BitwiseAnd(a, like(a, number - 1))

    def floored(rest: Expr) -> Expr:
        zero = like(a, 0)
        is_opposed = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, b), zero))
        if is_quotient:
            return tirx.Sub(tirx.Div(a, b), tirx.Select(is_opposed, like(a, 1), zero))
        return tirx.Add(rest, tirx.Select(is_opposed, b, zero))

    return let(floored, tirx.Mod(a, b))


def shifted(kind: Any, a: Expr, b: Expr) -> Expr:
    """C leaves a shift past the width undefined. NumPy shifts every bit out."""
    last = bits_of(dtype_of(a)) - 1
    amount = tirx.BitwiseAnd(b, like(b, last))
    keeps_sign = kind is tirx.RShift and not dtype_of(a).startswith("u")
    emptied = tirx.RShift(a, like(a, last)) if keeps_sign else like(a, 0)
    return tirx.Select(tirx.EQ(amount, b), kind(a, amount), emptied)


def truncated(number: Expr, element: str) -> Expr:
    """A float as an integer. Out of range LLVM's cast is undefined, and this is NumPy's on x86."""
    if element == "uint64":
        is_high = tirx.And(number >= like(number, 2.0**63), number < like(number, 2.0**64))
        low = converted(truncated(number, "int64"), element)
        return tirx.Select(is_high, converted(number, element), low)
    signed = "int64" if element in ("int64", "uint32") else "int32"
    limit, whole = 2 ** (bits_of(signed) - 1), converted(number, signed)
    fits = tirx.abs(number) < like(number, float(limit))
    return converted(tirx.Select(fits, whole, like(whole, -limit)), element)
