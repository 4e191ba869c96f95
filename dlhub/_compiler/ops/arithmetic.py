"""Arithmetic, comparisons and logic on single elements, by NumPy's names.

The operands of each function share one working dtype, as `elementwise.apply` gives them. So a bool
arrives as the int32 0 or 1.
"""

import math
import operator
from collections.abc import Callable

from tvm import tirx

from dlhub._compiler.ops.scalars import Scalar, dtype_of, integer_bits, is_float, like

add, subtract, multiply, divide = operator.add, operator.sub, operator.mul, operator.truediv
maximum, minimum = tirx.Max, tirx.Min  # the compiler makes them keep a NaN
equal, not_equal = tirx.EQ, tirx.NE
less, less_equal, greater, greater_equal = tirx.LT, tirx.LE, tirx.GT, tirx.GE
# For bools, the first three are the logical functions.
bitwise_and, bitwise_or, bitwise_xor = operator.and_, operator.or_, operator.xor
invert, left_shift, right_shift = tirx.bitwise_not, tirx.LShift, tirx.RShift


def logical_not(a: Scalar) -> Scalar:
    """The negation of a bool. `invert` would flip all 32 bits of its working dtype."""
    return 1 - a


def negative(a: Scalar) -> Scalar:
    return -a if _is_float(a) else like(a, 0) - a


def absolute(a: Scalar) -> Scalar:
    return tirx.abs(a) if _is_float(a) else tirx.Select(a < like(a, 0), negative(a), a)


def copysign(a: Scalar, b: Scalar) -> Scalar:
    return tirx.copysign(a, b)


def fmax(a: Scalar, b: Scalar) -> Scalar:
    """The larger, passing over a NaN."""
    return tirx.Select(tirx.any(a > b, isnan(b)), a, b)


def fmin(a: Scalar, b: Scalar) -> Scalar:
    """The smaller, passing over a NaN."""
    return tirx.Select(tirx.any(a < b, isnan(b)), a, b)


def isnan(a: Scalar) -> Scalar:
    return tirx.isnan(a) if _is_float(a) else tirx.const(False, "bool")


def isinf(a: Scalar) -> Scalar:
    return tirx.EQ(tirx.abs(a), like(a, math.inf)) if _is_float(a) else tirx.const(False, "bool")


def signbit(a: Scalar) -> Scalar:
    return (integer_bits(a) if _is_float(a) else a) < 0


def truncated_divide(a: Scalar, b: Scalar) -> Scalar:
    """The quotient rounded towards 0. In each division, an integer divisor of 0 is refused."""
    return tirx.trunc(a / b) if _is_float(a) else _dividing(tirx.truncdiv, a, b)


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """Python's `a // b`."""
    if not _is_float(a):
        return _dividing(tirx.floordiv, a, b)
    # From the exact remainder, as `a / b` may round up to a whole number.
    rest, zero = fmod(a, b), like(a, 0)
    whole = (a - rest) / b + tirx.Select(_is_opposed(rest, b), like(a, -1), zero)
    floor = tirx.floor(whole)
    nearest = tirx.Select(whole - floor > like(a, 0.5), floor + 1, floor)
    signed = tirx.Select(tirx.EQ(whole, zero), copysign(zero, a / b), nearest)
    return tirx.Select(tirx.EQ(b, zero), a / b, signed)


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """The remainder that has the sign of `a`."""
    return tirx.fmod(a, b) if _is_float(a) else _dividing(tirx.truncmod, a, b)


def remainder(a: Scalar, b: Scalar) -> Scalar:
    """The remainder that has the sign of `b`. Unlike NumPy's, a zero has the sign of `a`."""
    if not _is_float(a):
        return _dividing(tirx.floormod, a, b)
    rest = fmod(a, b)
    return tirx.Select(_is_opposed(rest, b), rest + b, rest)


def _is_float(a: Scalar) -> bool:
    return is_float(dtype_of(a))


def _dividing(function: Callable[..., Scalar], a: Scalar, b: Scalar) -> Scalar:
    if isinstance(b, tirx.IntImm) and b.value == 0:
        raise ZeroDivisionError("it divides integers by 0")
    return function(a, b)


def _is_opposed(a: Scalar, b: Scalar) -> Scalar:
    zero = like(a, 0)
    return tirx.any(tirx.all(a < zero, b > zero), tirx.all(a > zero, b < zero))
