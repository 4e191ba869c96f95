"""Softmax and the normalizations, each as one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tvm import relax, te, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import (
    Scalar,
    cast,
    like,
    widened,
    working_dtype,
)
from dlhub.adapters._torch._export._shapes import Shape, Tensor, broadcast, count
from dlhub.adapters._torch._export.operators._reductions import Axes, Element, largest

_SHORT = 4096  # a float32 total of this many terms is as near as torch's, and faster than float64


@translates(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax(op: Operation, x: Tensor, dim: int, _half_to_float: bool = False) -> Tensor:
    x, axes, dtype = op.cast(x, op.dtype), Axes(x, dim), working_dtype(op.dtype)
    peak = axes.reduce(largest, lambda *i: widened(x(*i)))
    powers = compute(x.shape, lambda *i: tirx.exp(widened(x(*i)) - peak(*i)), "powers")
    total = axes.reduce(te.sum, powers) if op.proves(axes.count <= _SHORT) else axes.total(powers)
    if op.node.target is aten._log_softmax.default:
        logarithm = axes.each(lambda *i: tirx.log(cast(total(*i), dtype)), "logarithm")
        return op.compute(lambda *i: (widened(x(*i)) - peak(*i)) - logarithm(*i))
    scale = axes.each(lambda *i: tirx.const(1, dtype) / cast(total(*i), dtype), "scale")
    if op.node.target is aten._softmax.default:
        return op.compute(lambda *i: powers(*i) * scale(*i))
    # Attention gives zeros, not NaN, where every key is masked.
    nothing, zero = tirx.const(-math.inf, dtype), tirx.const(0, dtype)
    return op.compute(
        lambda *i: tirx.Select(tirx.EQ(peak(*i), nothing), zero, powers(*i) * scale(*i))
    )


def _short_moments(x: Tensor, axes: Axes) -> tuple[Element, Element]:
    """The mean and the variance in the working dtype, which an offset in `x` doesn't disturb."""
    terms = cast(axes.count, working_dtype(scalars.dtype_of(x)))

    def first(*i: Scalar) -> Scalar:
        return widened(x(*axes.first(i)))

    def square(*i: Scalar) -> Scalar:
        deviation = widened(x(*i)) - mean(*i)
        return deviation * deviation

    excess = axes.reduce(te.sum, lambda *i: widened(x(*i)) - first(*i))
    mean = axes.each(lambda *i: first(*i) + excess(*i) / terms, "mean")
    squares = axes.reduce(te.sum, square)
    return mean, lambda *i: squares(*i) / terms


def _standardized(
    op: Operation, x: Tensor, axes: Axes, eps: float
) -> tuple[Element, Element, Element]:
    """The elements at zero mean and unit variance, the mean, and one over the deviation."""
    dtype = working_dtype(scalars.dtype_of(x))
    is_short = op.proves(tirx.all(axes.count > 0, axes.count <= _SHORT))
    mean, variance = _short_moments(x, axes) if is_short else axes.moments(x)
    center = axes.each(lambda *i: cast(mean(*i), dtype), "center")

    def inverse_deviation(*i: Scalar) -> Scalar:
        spread = variance(*i)
        return cast(like(spread, 1) / tirx.sqrt(spread + like(spread, eps)), dtype)

    scale = axes.each(inverse_deviation, "scale")
    return lambda *i: (widened(x(*i)) - center(*i)) * scale(*i), center, scale


def _affine(value: Scalar, weight: Any, bias: Any, index: Sequence[Scalar]) -> Scalar:
    dtype = scalars.dtype_of(value)
    if weight is not None:
        value = value * cast(broadcast(weight, index), dtype)
    return value if bias is None else value + cast(broadcast(bias, index), dtype)


@translates(aten.native_layer_norm.default)
def layer_norm(
    op: Operation, x: Tensor, shape: Shape, weight: Any, bias: Any, eps: float
) -> list[Tensor]:
    standard, mean, scale = _standardized(op, x, Axes(x, range(x.ndim - len(shape), x.ndim)), eps)
    result = op.compute(lambda *i: _affine(standard(*i), weight, bias, i))
    return [result, op.compute(mean, 1), op.compute(scale, 2)]


@translates(aten.native_group_norm.default)
def group_norm(
    op: Operation,
    x: Tensor,
    weight: Any,
    bias: Any,
    _batch: Scalar,
    _channels: Scalar,
    _area: Scalar,
    groups: int,
    eps: float,
) -> list[Tensor]:
    batch, channels, *others = x.shape
    members = channels // groups
    x = op.reshape(x, [batch, groups, members, count(others)])
    standard, mean, scale = _standardized(op, x, Axes(x, (2, 3)), eps)

    def element(*i: Scalar) -> Scalar:
        return cast(_affine(standard(*i), weight, bias, [i[1] * members + i[2]]), op.dtype)

    return [compute(x.shape, element, op.name), op.compute(mean, 1), op.compute(scale, 2)]


@translates(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    op: Operation,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    variance: Tensor,
    _momentum: float,
    eps: float,
) -> list[Tensor]:
    """`x * scale + shift`, as in torch, which a convolution before it can absorb."""
    dtype, shape = working_dtype(op.dtype), [x.shape[1], *[1] * (x.ndim - 2)]
    statistics = (weight, bias, mean, variance)
    if all(each is None or op.builder.data(each) is not None for each in statistics):
        w, b, m, v = (
            neutral if each is None else op.builder.data(each).double()
            for each, neutral in zip(statistics, (1, 0, 0, 1), strict=True)
        )
        gain: Any = w / (v + eps) ** 0.5
        scale, shift = (
            op.builder.weight(each.to(getattr(torch, dtype)).reshape(-1, *shape[1:]))
            for each in (gain, b - m * gain)
        )
    else:

        def factor(c: Scalar, *_: Scalar) -> Scalar:
            deviation = tirx.sqrt(cast(variance(c), dtype) + cast(eps, dtype))
            return _affine(cast(1, dtype) / deviation, weight, None, [c])

        scale = op.stored(compute(shape, factor, "scale"))
        shift = compute(
            shape,
            lambda *i: _affine(-cast(mean(i[0]), dtype) * scale(*i), None, bias, i[:1]),
            "shift",
        )
    scaled = op.relax(relax.op.multiply, op.cast(x, dtype), scale)
    return [op.cast(op.relax(relax.op.add, scaled, shift), op.dtype)]
