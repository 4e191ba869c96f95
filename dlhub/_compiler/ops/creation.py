"""Tensors made from numbers."""

import math
from typing import Any

import numpy as np
from tvm import tirx

from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.scalars import Scalar, accumulator_dtype, cast, like
from dlhub._compiler.ops.shapes import Shape, Tensor, broadcast, flattened, same, size
from dlhub._compiler.tir.constants import element_of

_FEW_RUNS = 4  # of equal elements. So few are cheaper as choices than as data


def full(ctx: Context, shape: Shape, value: Tensor | Scalar, *, dtype: str) -> Tensor:
    """A new tensor that holds a scalar everywhere, or a tensor that broadcasts to `shape`."""
    return result(ctx, shape, dtype, lambda *i: broadcast(value, i))


def constant(ctx: Context, values: Any, *, dtype: str) -> Tensor:
    """A NumPy array or a list, with some elements, as part of the code. `dtype` is no half type."""
    shape, flat = np.shape(values), np.asarray(values, dtype).ravel()
    words = flat.view(f"u{flat.itemsize}")
    starts = [0, *(np.flatnonzero(words[1:] != words[:-1])[:_FEW_RUNS] + 1).tolist()]

    def chosen(position: Scalar, low: int, high: int) -> Scalar:
        if high - low == 1:
            return cast(flat[starts[low]].item(), dtype)
        middle = (low + high) // 2
        halves = chosen(position, low, middle), chosen(position, middle, high)
        return tirx.if_then_else(position < size(starts[middle]), *halves)

    def element(*i: Scalar) -> Scalar:
        if len(starts) <= _FEW_RUNS:
            return chosen(flattened(i, shape), 0, len(starts))
        return element_of((words if dtype == "bool" else flat).reshape(shape), i)

    return result(ctx, shape, dtype, element)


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
