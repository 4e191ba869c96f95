"""Running sums, products and extremes along an axis."""

from collections.abc import Callable

from tvm import tirx

from dlhub._compiler.ops import primitives
from dlhub._compiler.ops.arithmetic import isnan
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.elementwise import astype
from dlhub._compiler.ops.functions import log1p
from dlhub._compiler.ops.loops import recurrence
from dlhub._compiler.ops.scalars import Scalar, accumulator_dtype, cast, dtype_of, like, widened
from dlhub._compiler.ops.shapes import Tensor, axis_of, compute, replaced, size


def cumsum(ctx: Context, x: Tensor, axis: int, *, dtype: str) -> Tensor:
    """The running sum of the elements, each cast to `dtype`. The total has 64 bits."""
    return _cumulative(ctx, primitives.cumsum, x, axis_of(x, axis), dtype)


def cumprod(ctx: Context, x: Tensor, axis: int, *, dtype: str) -> Tensor:
    """As `cumsum`, for the product."""
    return _cumulative(ctx, primitives.cumprod, x, axis_of(x, axis), dtype)


def cummax(ctx: Context, x: Tensor, axis: int) -> list[Tensor]:
    """The running maximum, which keeps a NaN, and the index of its latest occurrence."""
    return _running_extreme(ctx, x, axis_of(x, axis), tirx.LE)


def cummin(ctx: Context, x: Tensor, axis: int) -> list[Tensor]:
    """As `cummax`, for the minimum."""
    return _running_extreme(ctx, x, axis_of(x, axis), lambda old, new: tirx.LE(new, old))


def logcumsumexp(ctx: Context, x: Tensor, axis: int, *, dtype: str) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow."""

    def term(*i: Scalar) -> Scalar:
        return cast(x(*i), "float64")

    def step(total: Scalar, *i: Scalar) -> Scalar:
        low, high = tirx.Min(total, term(*i)), tirx.Max(total, term(*i))
        # Equal infinities have no difference.
        gap = tirx.Select(tirx.EQ(low, high), like(low, 0), low - high)
        return high + log1p(tirx.exp(gap))

    return astype(ctx, ctx.store(recurrence(x, axis_of(x, axis), term, step, ctx.name)), dtype)


def _cumulative(
    ctx: Context, scan: Callable[..., Tensor], x: Tensor, axis: int, dtype: str
) -> Tensor:
    length, wide = x.shape[axis], accumulator_dtype(dtype)

    def term(*i: Scalar) -> Scalar:
        value = cast(ctx.cast(x(*i), dtype), wide)
        return tirx.if_then_else(length > 0, value, tirx.const(0, wide))

    # TVM's scan touches the first element even of an empty axis.
    padded = replaced(x.shape, axis, ctx.sizes.simplified(tirx.max(length, size(1))))
    return result(
        ctx, x.shape, dtype, ctx.primitive(scan, compute(padded, term, "terms"), axis=axis)
    )


def _running_extreme(
    ctx: Context, x: Tensor, axis: int, gives_way: Callable[[Scalar, Scalar], Scalar]
) -> list[Tensor]:
    def step(place: Scalar, *i: Scalar) -> Scalar:
        old, new = widened(x(*replaced(i, axis, place))), widened(x(*i))
        return tirx.Select(tirx.any(isnan(new), gives_way(old, new)), i[axis], place)

    places = ctx.store(recurrence(x, axis, lambda *_: size(0), step, ctx.name))
    values = result(ctx, x.shape, dtype_of(x), lambda *i: x(*replaced(i, axis, places(*i))))
    return [values, places]
