"""Arithmetic, comparisons and logic."""

import operator
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of, is_float, like
from dlhub.adapters._torch._export._shapes import Tensor, broadcast
from dlhub.adapters._torch._export.operators._elementwise import (
    common_dtype,
    elementwise,
    overloads,
    translate_each,
)
from dlhub.adapters._torch._export.operators._loops import for_each, store, written_by

# torch computes these powers without `pow`, which differs at zeros and infinities.
_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    0.5: tirx.sqrt,
    -0.5: lambda x: like(x, 1) / tirx.sqrt(x),
    -1: lambda x: like(x, 1) / x,
    -2: lambda x: like(x, 1) / (x * x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


@translates(aten.add.Tensor, aten.add.Scalar)
def add(op: Operation, x: Any, other: Any, alpha: Scalar) -> Tensor:
    return elementwise(op, lambda a, b, scale: a + b * scale, x, other, alpha)


@translates(aten.sub.Tensor, aten.sub.Scalar)
def sub(op: Operation, x: Any, other: Any, alpha: Scalar) -> Tensor:
    return elementwise(op, lambda a, b, scale: a - b * scale, x, other, alpha)


@translates(aten.mul.Tensor, aten.mul.Scalar)
def mul(op: Operation, x: Any, other: Any) -> Tensor:
    return _scaled(op, operator.mul, x, other)


@translates(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(op: Operation, x: Any, other: Any, rounding: str | None = None) -> Tensor:
    quotients = {None: operator.truediv, "trunc": _truncated_quotient, "floor": _floored_quotient}
    return _scaled(op, quotients[rounding], x, other)


def _scaled(op: Operation, function: Callable[..., Scalar], x: Any, factor: Any) -> Tensor:
    """torch doesn't round a single factor to half precision, where it might overflow."""
    if not is_float(op.dtype) or (isinstance(factor, te.Tensor) and factor.ndim):
        return elementwise(op, function, x, factor)
    return elementwise(op, lambda a: function(a, cast(broadcast(factor, ()), dtype_of(a))), x)


def _dividing(function: Callable[..., Scalar], a: Scalar, b: Scalar) -> Scalar:
    if isinstance(b, tirx.IntImm) and b.value == 0:
        raise ZeroDivisionError("it divides integers by 0")
    return function(a, b)


def _truncated_quotient(a: Scalar, b: Scalar) -> Scalar:
    return tirx.trunc(a / b) if is_float(dtype_of(a)) else _dividing(tirx.truncdiv, a, b)


def _floored_quotient(a: Scalar, b: Scalar) -> Scalar:
    if not is_float(dtype_of(a)):
        return _dividing(tirx.floordiv, a, b)
    # As in Python, from the exact remainder: `a / b` may round up to a whole number.
    rest, zero = _fmod(a, b), like(a, 0)
    whole = (a - rest) / b + tirx.Select(_is_opposed(rest, b), like(a, -1), zero)
    floor = tirx.floor(whole)
    nearest = tirx.Select(whole - floor > like(a, 0.5), floor + 1, floor)
    signed = tirx.Select(tirx.EQ(whole, zero), _copysign(zero, a / b), nearest)
    return tirx.Select(tirx.EQ(b, zero), a / b, signed)


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    if is_float(dtype_of(a)):
        return scalars.c_function("fmod", a, b)
    return _dividing(tirx.truncmod, a, b)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    if not is_float(dtype_of(a)):
        return _dividing(tirx.floormod, a, b)
    rest = _fmod(a, b)
    return tirx.Select(_is_opposed(rest, b), rest + b, rest)


def _is_opposed(a: Scalar, b: Scalar) -> Scalar:
    zero = like(a, 0)
    return tirx.any(tirx.all(a < zero, b > zero), tirx.all(a > zero, b < zero))


def _copysign(a: Scalar, b: Scalar) -> Scalar:
    return scalars.c_function("copysign", a, b)


def _power(a: Scalar, b: Scalar) -> Scalar:
    return tirx.call_intrin(dtype_of(a), "tirx.pow", a, b)  # `tirx.pow` prints advice


def _negated(a: Scalar) -> Scalar:
    return -a if is_float(dtype_of(a)) else like(a, 0) - a


@translates(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def pow_(op: Operation, base: Any, exponent: Any) -> Tensor:
    if (
        isinstance(exponent, int | float)
        and exponent in _POWERS
        and (is_float(op.dtype) or exponent > 1)
    ):
        return elementwise(op, _POWERS[exponent], base)
    if is_float(op.dtype):
        return elementwise(op, _power, base, exponent)
    return op.cast(_integer_power(op, base, exponent), op.dtype)


def _integer_power(op: Operation, *operands: Any) -> Tensor:
    """By squaring, from the exponent's highest bit down. As one expression it would crash TVM."""
    dtype = scalars.working_dtype(op.dtype)
    zero, one, width = cast(0, dtype), cast(1, dtype), scalars.bits(dtype)

    def statements(result: Any) -> list[Any]:
        def element(*i: Scalar) -> Any:
            base, exponent = (scalars.widened(cast(broadcast(x, i), op.dtype)) for x in operands)
            is_fraction = tirx.all(exponent < zero, tirx.NE(_absolute(base), one))

            def square(step: Scalar) -> Any:
                bit = (exponent >> cast(width - 1 - step, dtype)) & one
                factor = tirx.Select(tirx.EQ(bit, one), base, one)
                return store(result, i, result[i] * result[i] * factor)

            start = store(result, i, tirx.Select(is_fraction, zero, one))
            return tirx.stmt_seq(start, for_each([width], square))

        return [for_each(op.shape, element)]

    tensors = [each for each in operands if isinstance(each, te.Tensor)]
    return written_by(op, op.shape, dtype, tensors, statements)


def _absolute(a: Scalar) -> Scalar:
    return tirx.abs(a) if is_float(dtype_of(a)) else tirx.Select(a < like(a, 0), _negated(a), a)


def _sign(a: Scalar) -> Scalar:
    dtype, zero = dtype_of(a), like(a, 0)
    return cast(a > zero, dtype) - cast(a < zero, dtype)


@translates(aten.bitwise_not.default)
def bitwise_not(op: Operation, x: Tensor) -> Tensor:
    return elementwise(op, (lambda a: 1 - a) if op.dtype == "bool" else tirx.bitwise_not, x)


@translates(*overloads(aten.clamp))
def clamp(op: Operation, x: Tensor, low: Any, high: Any) -> Tensor:
    ends = [(tirx.Max, low), (tirx.Min, high)]
    given = [(function, end) for function, end in ends if end is not None]

    def clamped(value: Scalar, *limits: Scalar) -> Scalar:
        for (function, _), limit in zip(given, limits, strict=True):
            value = function(value, limit)
        return value

    return elementwise(op, clamped, x, *(end for _, end in given))


@translates(aten.where.self)
def where(op: Operation, condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    return op.compute(
        lambda *i: tirx.Select(
            cast(broadcast(condition, i), "bool"),
            *(scalars.widened(cast(broadcast(each, i), op.dtype)) for each in (x, other)),
        )
    )


translate_each(
    {
        aten.neg: _negated,
        aten.abs: _absolute,
        aten.sign: _sign,
        aten.fmod: _fmod,
        aten.remainder: _remainder,
        aten.copysign: _copysign,
        aten.maximum: tirx.Max,
        aten.minimum: tirx.Min,
        aten.fmax: lambda a, b: tirx.Select(tirx.any(a > b, scalars.is_nan(b)), a, b),
        aten.fmin: lambda a, b: tirx.Select(tirx.any(a < b, scalars.is_nan(b)), a, b),
        aten.bitwise_and: operator.and_,
        aten.bitwise_or: operator.or_,
        aten.bitwise_xor: operator.xor,
        aten.bitwise_left_shift: tirx.LShift,
        aten.bitwise_right_shift: tirx.RShift,
        aten.__lshift__: tirx.LShift,
        aten.__rshift__: tirx.RShift,
    }
)
translate_each(
    {
        aten.eq: tirx.EQ,
        aten.ne: tirx.NE,
        aten.lt: tirx.LT,
        aten.le: tirx.LE,
        aten.gt: tirx.GT,
        aten.ge: tirx.GE,
    },
    common_dtype,
)
translate_each(
    {
        aten.logical_not: lambda a: 1 - a,
        aten.logical_and: operator.and_,
        aten.logical_or: operator.or_,
        aten.logical_xor: operator.xor,
    }
)
translate_each(
    {
        aten.isnan: scalars.is_nan,
        aten.isinf: lambda a: is_float(dtype_of(a)) and tirx.EQ(tirx.abs(a), like(a, float("inf"))),
        aten.signbit: lambda a: (scalars.integer_bits(a) if is_float(dtype_of(a)) else a) < 0,
    },
    dtype_of,
)
