"""Mathematical functions and activations."""

import functools
import math
from collections.abc import Callable

from tvm import tirx

from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export._scalars import (
    Scalar,
    c_function,
    cast,
    dtype_of,
    is_float,
    like,
)
from dlhub.adapters._torch._export._shapes import Tensor
from dlhub.adapters._torch._export.operators._elementwise import elementwise, translate_each

_IN_C = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh", "tan"),
    *("erfc", "exp2", "expm1", "hypot", "lgamma", "log10", "log1p", "log2"),
)


def _rounding(function: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda x: function(x) if is_float(dtype_of(x)) else x


def _tanh(x: Scalar) -> Scalar:
    return tirx.tanh(x) if dtype_of(x) == "float32" else c_function("tanh", x)


translate_each({getattr(aten, name): functools.partial(c_function, name) for name in _IN_C})
translate_each(
    {
        aten.exp: tirx.exp,
        aten.log: tirx.log,
        aten.sin: tirx.sin,
        aten.cos: tirx.cos,
        aten.erf: tirx.erf,
        aten.tanh: _tanh,
        aten.sigmoid: tirx.sigmoid,
        aten.sqrt: tirx.sqrt,
        aten.rsqrt: lambda x: like(x, 1) / tirx.sqrt(x),
        aten.reciprocal: lambda x: like(x, 1) / x,
        aten.floor: _rounding(tirx.floor),
        aten.ceil: _rounding(tirx.ceil),
        aten.trunc: _rounding(tirx.trunc),
        aten.round: _rounding(tirx.nearbyint),
        aten.relu: lambda x: tirx.Max(x, like(x, 0)),
        aten.silu: lambda x: x * tirx.sigmoid(x),
    }
)


@translates(aten.round.decimals)
def round_to_decimals(op: Operation, x: Tensor, decimals: int) -> Tensor:
    def rounded(value: Scalar) -> Scalar:
        scale = cast(10.0 ** abs(decimals), dtype_of(value))
        if decimals < 0:
            return tirx.nearbyint(value / scale) * scale
        return tirx.nearbyint(value * scale) / scale

    return elementwise(op, rounded, x)


@translates(aten.ldexp.Tensor)
def ldexp(op: Operation, x: Tensor, exponent: Tensor) -> Tensor:
    return elementwise(op, lambda v, e: v * c_function("exp2", e), x, exponent, dtype="float64")


@translates(aten.gelu.default)
def gelu(op: Operation, x: Tensor, approximate: str) -> Tensor:
    def activation(v: Scalar) -> Scalar:
        if approximate == "tanh":
            curve = _tanh(like(v, math.sqrt(2 / math.pi)) * (v + like(v, 0.044715) * v * v * v))
        else:
            curve = tirx.erf(v * like(v, math.sqrt(0.5)))
        return like(v, 0.5) * v * (curve + 1)

    return elementwise(op, activation, x)


@translates(aten.leaky_relu.default)
def leaky_relu(op: Operation, x: Tensor, slope: Scalar) -> Tensor:
    return elementwise(
        op, lambda v: tirx.Select(v > like(v, 0), v, v * cast(slope, dtype_of(v))), x
    )
