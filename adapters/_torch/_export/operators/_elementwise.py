"""Arithmetic, comparisons, logic, mathematical functions and activations."""

from collections.abc import Callable, Mapping
from typing import Any

from dlhub._compiler.ops import arithmetic, elementwise, functions
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, is_float, like
from dlhub._compiler.ops.shapes import Tensor, broadcast, is_tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export._promotion import common_dtype

# torch computes these powers without `pow`, which differs at zeros and infinities.
_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    0.5: functions.sqrt,
    -0.5: functions.rsqrt,
    -1: functions.reciprocal,
    -2: lambda x: functions.reciprocal(x * x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
_QUOTIENTS: dict[str | None, Callable[..., Scalar]] = {
    None: arithmetic.divide,
    "trunc": arithmetic.truncated_divide,
    "floor": arithmetic.floor_divide,
}
_SAME_NAMES = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"),
    *("floor", "ceil", "trunc", "sigmoid", "relu", "silu"),
)


def _applied(
    op: Operation, function: Callable[..., Scalar], *operands: Any, dtype: str | None = None
) -> Tensor:
    """`function` of tensors and scalars, each promoted to `dtype`: by default, the result's."""
    return elementwise.apply(
        op, function, *operands, dtype=dtype or op.dtype, result_dtype=op.dtype, shape=op.shape
    )


def _overloads(packet: Any) -> list[Any]:
    """Those of an operator that differ only in which operands are scalars."""
    names = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    return [getattr(packet, name) for name in names if name in packet.overloads()]


def _translate_each(
    table: Mapping[Any, Callable[..., Scalar]], dtype: Callable[..., str] | None = None
) -> None:
    """Give each operator a rule that applies its function. `dtype` promotes the operands."""

    def rule(op: Operation, *operands: Any) -> Tensor:
        function = table[op.node.target.overloadpacket]
        return _applied(op, function, *operands, dtype=dtype(*operands) if dtype else None)

    for packet in table:
        translates(*_overloads(packet))(rule)


@translates(aten.add.Tensor, aten.add.Scalar)
def add(op: Operation, x: Any, other: Any, alpha: Scalar) -> Tensor:
    return _applied(op, lambda a, b, scale: arithmetic.add(a, b * scale), x, other, alpha)


@translates(aten.sub.Tensor, aten.sub.Scalar)
def sub(op: Operation, x: Any, other: Any, alpha: Scalar) -> Tensor:
    return _applied(op, lambda a, b, scale: arithmetic.subtract(a, b * scale), x, other, alpha)


@translates(aten.mul.Tensor, aten.mul.Scalar)
def mul(op: Operation, x: Any, other: Any) -> Tensor:
    return _scaled(op, arithmetic.multiply, x, other)


@translates(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(op: Operation, x: Any, other: Any, rounding: str | None = None) -> Tensor:
    return _scaled(op, _QUOTIENTS[rounding], x, other)


def _scaled(op: Operation, function: Callable[..., Scalar], x: Any, factor: Any) -> Tensor:
    """torch doesn't round a single factor to half precision, where it might overflow."""
    if not is_float(op.dtype) or (is_tensor(factor) and factor.ndim):
        return _applied(op, function, x, factor)
    return _applied(op, lambda a: function(a, cast(broadcast(factor, ()), dtype_of(a))), x)


@translates(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def pow_(op: Operation, base: Any, exponent: Any) -> Tensor:
    is_listed = isinstance(exponent, int | float) and exponent in _POWERS
    if is_listed and (is_float(op.dtype) or exponent > 1):
        return _applied(op, _POWERS[exponent], base)
    if is_float(op.dtype):
        return _applied(op, functions.power, base, exponent)
    return elementwise.integer_power(op, base, exponent, dtype=op.dtype, shape=op.shape)


def _sign(a: Scalar) -> Scalar:
    """torch's is 0 for NaN."""
    dtype, zero = dtype_of(a), like(a, 0)
    return cast(a > zero, dtype) - cast(a < zero, dtype)


@translates(aten.bitwise_not.default)
def bitwise_not(op: Operation, x: Tensor) -> Tensor:
    return _applied(op, arithmetic.logical_not if op.dtype == "bool" else arithmetic.invert, x)


@translates(*_overloads(aten.clamp))
def clamp(op: Operation, x: Tensor, low: Any, high: Any) -> Tensor:
    ends = [(arithmetic.maximum, low), (arithmetic.minimum, high)]
    given = [(function, end) for function, end in ends if end is not None]

    def clamped(value: Scalar, *limits: Scalar) -> Scalar:
        for (function, _), limit in zip(given, limits, strict=True):
            value = function(value, limit)
        return value

    return _applied(op, clamped, x, *(end for _, end in given))


@translates(aten.where.self)
def where(op: Operation, condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    return elementwise.where(op, condition, x, other, dtype=op.dtype, shape=op.shape)


@translates(aten.round.decimals)
def round_to_decimals(op: Operation, x: Tensor, decimals: int) -> Tensor:
    return _applied(op, lambda v: functions.round_(v, decimals), x)


@translates(aten.ldexp.Tensor)
def ldexp(op: Operation, x: Tensor, exponent: Tensor) -> Tensor:
    return _applied(op, lambda v, e: v * functions.exp2(e), x, exponent, dtype="float64")


@translates(aten.gelu.default)
def gelu(op: Operation, x: Tensor, approximate: str) -> Tensor:
    return _applied(op, lambda v: functions.gelu(v, approximate == "tanh"), x)


@translates(aten.leaky_relu.default)
def leaky_relu(op: Operation, x: Tensor, slope: Scalar) -> Tensor:
    return _applied(op, lambda v: functions.leaky_relu(v, slope), x)


_translate_each({getattr(aten, name): getattr(functions, name) for name in _SAME_NAMES})
_translate_each({aten.round: functions.rint})
_translate_each(
    {
        aten.neg: arithmetic.negative,
        aten.abs: arithmetic.absolute,
        aten.sign: _sign,
        aten.fmod: arithmetic.fmod,
        aten.remainder: arithmetic.remainder,
        aten.copysign: arithmetic.copysign,
        aten.maximum: arithmetic.maximum,
        aten.minimum: arithmetic.minimum,
        aten.fmax: arithmetic.fmax,
        aten.fmin: arithmetic.fmin,
        aten.bitwise_and: arithmetic.bitwise_and,
        aten.bitwise_or: arithmetic.bitwise_or,
        aten.bitwise_xor: arithmetic.bitwise_xor,
        aten.bitwise_left_shift: arithmetic.left_shift,
        aten.bitwise_right_shift: arithmetic.right_shift,
        aten.__lshift__: arithmetic.left_shift,
        aten.__rshift__: arithmetic.right_shift,
        aten.logical_not: arithmetic.logical_not,
        aten.logical_and: arithmetic.bitwise_and,
        aten.logical_or: arithmetic.bitwise_or,
        aten.logical_xor: arithmetic.bitwise_xor,
    }
)
_translate_each(
    {
        aten.eq: arithmetic.equal,
        aten.ne: arithmetic.not_equal,
        aten.lt: arithmetic.less,
        aten.le: arithmetic.less_equal,
        aten.gt: arithmetic.greater,
        aten.ge: arithmetic.greater_equal,
    },
    common_dtype,
)
_translate_each(
    {aten.isnan: arithmetic.isnan, aten.isinf: arithmetic.isinf, aten.signbit: arithmetic.signbit},
    dtype_of,
)
