"""Tensors made from numbers."""

import math

from tvm import tirx

from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.scalars import Scalar, accumulator_dtype, cast, like
from dlhub._compiler.ops.shapes import Shape, Tensor, broadcast, same, size


def full(ctx: Context, shape: Shape, value: Tensor | Scalar, *, dtype: str) -> Tensor:
    """A new tensor that holds a scalar everywhere, or a tensor that broadcasts to `shape`."""
    return result(ctx, shape, dtype, lambda *i: broadcast(value, i))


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
