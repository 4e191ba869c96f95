"""Softmax and the normalizations of floats. A `weight` or a `bias` may be None."""

import math

from tvm import te, tirx

from dlhub._compiler.ops import primitives
from dlhub._compiler.ops.axes import Axes, AxisList, largest
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.elementwise import astype
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, like, widened, working_dtype
from dlhub._compiler.ops.shapes import Element, Index, Tensor, broadcast, compute, count
from dlhub._compiler.ops.views import reshape

_SHORT = 4096  # a float32 total of this many terms is exact enough, and faster than float64


def softmax(ctx: Context, x: Tensor, axes: AxisList, *, zero_if_masked: bool = False) -> Tensor:
    """`exp(x)`, scaled to sum to 1 over the axes.

    Where every element is `-inf` that is NaN, or 0 with `zero_if_masked`, as attention wants.
    """
    over, dtype = Axes(x, axes), working_dtype(dtype_of(x))
    peak, powers, total = _exponentials(ctx, x, over)
    scale = over.each(lambda *i: tirx.const(1, dtype) / cast(total(*i), dtype), "scale")

    def element(*i: Scalar) -> Scalar:
        share = powers(*i) * scale(*i)
        is_masked = tirx.EQ(peak(*i), like(share, -math.inf))
        return tirx.Select(is_masked, like(share, 0), share) if zero_if_masked else share

    return result(ctx, x.shape, dtype_of(x), element)


def log_softmax(ctx: Context, x: Tensor, axes: AxisList) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    over, dtype = Axes(x, axes), working_dtype(dtype_of(x))
    peak, _, total = _exponentials(ctx, x, over)
    log = over.each(lambda *i: tirx.log(cast(total(*i), dtype)), "logarithm")
    return result(ctx, x.shape, dtype_of(x), lambda *i: (widened(x(*i)) - peak(*i)) - log(*i))


def layer_norm(
    ctx: Context,
    x: Tensor,
    axes: AxisList,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float,
    statistics_dtype: str | None = None,
) -> list[Tensor]:
    """`(x - mean) * scale * weight + bias`, where `scale` is `1 / sqrt(variance + eps)`.

    `mean` and `scale` are given too. They are taken over the axes, which they keep with length 1.
    """
    over = Axes(x, axes)
    standard, *statistics = _standardized(ctx, x, over, eps)
    y = result(ctx, x.shape, dtype_of(x), lambda *i: _affine(standard(*i), weight, bias, i))
    dtype = statistics_dtype or dtype_of(x)
    return [y, *(result(ctx, over.shape(True), dtype, each) for each in statistics)]


def group_norm(
    ctx: Context,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float,
    statistics_dtype: str | None = None,
) -> list[Tensor]:
    """As `layer_norm`, over each of `groups` runs of the channels of `[batch, channels, ...]`.

    `weight` and `bias` have an element for each channel. The statistics are `[batch, groups]`.
    The result is left as `[batch, groups, channels // groups, rest]`, so all three share a kernel.
    """
    batch, channels, *others = x.shape
    members = channels // groups
    grouped = reshape(ctx, x, [batch, groups, members, count(others)])
    standard, *statistics = _standardized(ctx, grouped, Axes(grouped, (2, 3)), eps)

    def element(*i: Scalar) -> Scalar:
        return _affine(standard(*i), weight, bias, [i[1] * members + i[2]])

    y = result(ctx, grouped.shape, dtype_of(x), element)
    dtype = statistics_dtype or dtype_of(x)
    return [y, *(result(ctx, [batch, groups], dtype, each) for each in statistics)]


def batch_norm(
    ctx: Context,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float,
) -> Tensor:
    """Normalizes `[batch, channels, ...]` by given statistics, with an element for each channel."""
    dtype, shape = working_dtype(dtype_of(x)), [x.shape[1], *[1] * (x.ndim - 2)]

    def factor(c: Scalar, *_: Scalar) -> Scalar:
        deviation = tirx.sqrt(cast(variance(c), dtype) + cast(eps, dtype))
        return _affine(cast(1, dtype) / deviation, weight, None, [c])

    def offset(*i: Scalar) -> Scalar:
        return _affine(-cast(mean(i[0]), dtype) * scale(*i), None, bias, i[:1])

    scale = ctx.store(compute(shape, factor, "scale"))
    return scale_and_shift(ctx, x, scale, compute(shape, offset, "shift"))


def scale_and_shift(ctx: Context, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * scale + shift`, in the form that a convolution before it can absorb.

    `scale` and `shift` have the working dtype of `x`.
    """
    scaled = ctx.primitive(primitives.multiply, astype(ctx, x, dtype_of(scale)), scale)
    return astype(ctx, ctx.primitive(primitives.add, scaled, shift), dtype_of(x))


def _exponentials(ctx: Context, x: Tensor, over: Axes) -> tuple[Element, Element, Element]:
    """The largest element, `exp` of each less that, and the sum of those."""
    peak = over.reduce(largest, lambda *i: widened(x(*i)))
    powers = compute(x.shape, lambda *i: tirx.exp(widened(x(*i)) - peak(*i)), "powers")
    is_short = ctx.sizes.proves(over.count <= _SHORT)
    return peak, powers, over.reduce(te.sum, powers) if is_short else over.total(powers)


def _short_moments(x: Tensor, over: Axes) -> tuple[Element, Element]:
    """The mean and the variance in the working dtype, which an offset in `x` doesn't disturb."""
    terms = cast(over.count, working_dtype(dtype_of(x)))

    def first(*i: Scalar) -> Scalar:
        return widened(x(*over.first(i)))

    def square(*i: Scalar) -> Scalar:
        deviation = widened(x(*i)) - mean(*i)
        return deviation * deviation

    excess = over.reduce(te.sum, lambda *i: widened(x(*i)) - first(*i))
    mean = over.each(lambda *i: first(*i) + excess(*i) / terms, "mean")
    squares = over.reduce(te.sum, square)
    return mean, lambda *i: squares(*i) / terms


def _standardized(
    ctx: Context, x: Tensor, over: Axes, eps: float
) -> tuple[Element, Element, Element]:
    """The elements at zero mean and unit variance, the mean, and one over the deviation."""
    dtype = working_dtype(dtype_of(x))
    is_short = ctx.sizes.proves(tirx.all(over.count > 0, over.count <= _SHORT))
    mean, variance = _short_moments(x, over) if is_short else over.moments(x)
    center = over.each(lambda *i: cast(mean(*i), dtype), "center")

    def inverse_deviation(*i: Scalar) -> Scalar:
        spread = variance(*i)
        return cast(like(spread, 1) / tirx.sqrt(spread + like(spread, eps)), dtype)

    scale = over.each(inverse_deviation, "scale")
    return lambda *i: (widened(x(*i)) - center(*i)) * scale(*i), center, scale


def _affine(value: Scalar, weight: Tensor | None, bias: Tensor | None, index: Index) -> Scalar:
    dtype = dtype_of(value)
    if weight is not None:
        value = value * cast(broadcast(weight, index), dtype)
    return value if bias is None else value + cast(broadcast(bias, index), dtype)
