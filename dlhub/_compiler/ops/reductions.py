"""Sums, products, extremes and moments over some axes. `axes` and `keepdims` are as in NumPy."""

from typing import Any

from tvm import te, tirx

from dlhub._compiler.ops.arithmetic import isnan
from dlhub._compiler.ops.axes import Axes, AxisList, largest, product, smallest
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, widened, working_dtype
from dlhub._compiler.ops.shapes import Tensor


def sum_(ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, dtype: str) -> Tensor:
    """The sum of the elements, each cast to `dtype`. The running total has 64 bits."""
    over = Axes(x, axes)
    return result(ctx, over.shape(keepdims), dtype, over.total(lambda *i: ctx.cast(x(*i), dtype)))


def plain_sum(ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False) -> Tensor:
    """The sum in the working dtype of `x`. The compiler keeps a long one accurate."""
    over = Axes(x, axes)
    total = over.reduce(te.sum, lambda *i: widened(x(*i)))
    return result(ctx, over.shape(keepdims), dtype_of(x), total)


def prod(ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, dtype: str) -> Tensor:
    """The product of the elements, each cast to `dtype`."""
    over = Axes(x, axes)
    total = over.reduce(product, lambda *i: widened(ctx.cast(x(*i), dtype)))
    return result(ctx, over.shape(keepdims), dtype, total)


def mean(ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, dtype: str) -> Tensor:
    """The mean, for a float `dtype`. That of no elements is NaN."""
    over = Axes(x, axes)
    total = over.total(lambda *i: cast(x(*i), working_dtype(dtype)))
    terms = cast(over.count, "float64")
    return result(ctx, over.shape(keepdims), dtype, lambda *i: total(*i) / terms)


def var_and_mean(
    ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, correction: Scalar = 0
) -> list[Tensor]:
    """The variance and the mean of floats. `correction` is taken from the variance's divisor."""
    over = Axes(x, axes)
    average, variance = over.moments(x, correction)
    return [result(ctx, over.shape(keepdims), dtype_of(x), each) for each in (variance, average)]


def any_(
    ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, dtype: str = "bool"
) -> Tensor:
    """Whether any element is nonzero."""
    if axes in ((), []):
        return result(ctx, x.shape, dtype, lambda *i: cast(x(*i), "bool"))
    over = Axes(x, axes)
    found = over.reduce(largest, lambda *i: widened(cast(x(*i), "bool")))
    return result(ctx, over.shape(keepdims), dtype, lambda *i: found(*i) > 0)


def max_(
    ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, may_be_empty: bool = False
) -> Tensor:
    """The largest element, which is NaN if any is. That of none is the lowest value."""
    return _best(ctx, x, Axes(x, axes), keepdims, largest, may_be_empty)


def min_(
    ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False, *, may_be_empty: bool = False
) -> Tensor:
    """As `max_`, for the smallest element."""
    return _best(ctx, x, Axes(x, axes), keepdims, smallest, may_be_empty)


def max_and_argmax(ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False) -> list[Tensor]:
    """The largest element, which is NaN if any is, and the index of its first occurrence.

    A result that isn't used costs nothing, so this is `max` and `argmax` too.
    """
    return _extreme(ctx, x, Axes(x, axes), keepdims, largest)


def min_and_argmin(ctx: Context, x: Tensor, axes: AxisList, keepdims: bool = False) -> list[Tensor]:
    """As `max_and_argmax`, for the smallest element."""
    return _extreme(ctx, x, Axes(x, axes), keepdims, smallest)


def _best(
    ctx: Context, x: Tensor, over: Axes, keepdims: bool, reducer: Any, may_be_empty: bool
) -> Tensor:
    if not may_be_empty:
        ctx.require(over.count > 0, "at least one element")
    best = over.reduce(reducer, lambda *i: widened(x(*i)))
    if dtype_of(x) == "bool":
        return result(ctx, over.shape(keepdims), "bool", lambda *i: best(*i) > 0)
    return result(ctx, over.shape(keepdims), dtype_of(x), best)


def _extreme(ctx: Context, x: Tensor, over: Axes, keepdims: bool, reducer: Any) -> list[Tensor]:
    ctx.require(over.count > 0, "at least one element")
    best = over.reduce(reducer, lambda *i: widened(x(*i)))

    def candidate(*i: Scalar) -> Scalar:
        value = widened(x(*i))
        is_best = tirx.any(tirx.EQ(value, best(*i)), isnan(value))
        return tirx.Select(is_best, over.position(i), over.count)

    shape, place = over.shape(keepdims), over.reduce(smallest, candidate)
    return [result(ctx, shape, dtype_of(x), best), result(ctx, shape, "int64", place)]
