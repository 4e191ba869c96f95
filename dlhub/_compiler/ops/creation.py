"""Tensors made from numbers."""

import math
from collections.abc import Sequence

from tvm import tirx

from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.scalars import Scalar, accumulator_dtype, cast, like, widened
from dlhub._compiler.ops.shapes import Shape, Tensor, broadcast, same, size


def full(ctx: Context, shape: Shape, value: Tensor | Scalar, *, dtype: str) -> Tensor:
    """A new tensor that holds a scalar everywhere, or a tensor that broadcasts to `shape`."""
    return result(ctx, shape, dtype, lambda *i: broadcast(value, i))


def table(ctx: Context, starts: Sequence[int], values: Sequence[float], *, dtype: str) -> Tensor:
    """A vector with each of `values` from its start up to the next. The last start is its end.

    The values become part of the code, as a bisection of choices.
    """

    def element(i: Scalar, low: int, high: int) -> Scalar:
        if high - low == 1:
            return widened(cast(values[low], dtype))
        middle = (low + high) // 2
        halves = element(i, low, middle), element(i, middle, high)
        return tirx.if_then_else(i < size(starts[middle]), *halves)

    return result(ctx, [starts[-1]], dtype, lambda i: element(i, 0, len(values)))


def arange(
    ctx: Context, length: Scalar, start: Scalar = 0, step: Scalar = 1, *, dtype: str
) -> Tensor:
    """`start + i * step` for each `i` below `length`, computed in 64 bits."""
    wide = accumulator_dtype(dtype)
    return result(
        ctx, [length], dtype, lambda i: cast(start, wide) + cast(i, wide) * cast(step, wide)
    )


def cosine_window(
    ctx: Context, length: Scalar, alpha: float, beta: float, *, periodic: bool = False, dtype: str
) -> Tensor:
    """`alpha - beta * cos(t)` over one period. Hamming's window has 0.54 and 0.46.

    A `periodic` window leaves out the period's last point. A window of one element is 1.
    """
    steps = cast(tirx.max(size(length) - int(not periodic), size(1)), "float64")

    def element(i: Scalar) -> Scalar:
        phase = cast(i, "float64") / steps
        wave = tirx.cos(phase * like(phase, math.tau)) * like(phase, -beta) + like(phase, alpha)
        return tirx.Select(same(length, 1), like(phase, 1), wave)

    return result(ctx, [length], dtype, element)
