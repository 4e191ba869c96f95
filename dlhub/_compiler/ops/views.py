"""Operators that read one tensor at indices that depend only on the sizes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from tvm import tirx

from dlhub._compiler.ops import indexing, primitives
from dlhub._compiler.ops.context import Context, has_shape, result
from dlhub._compiler.ops.indexing import Pick
from dlhub._compiler.ops.scalars import Scalar, dtype_of
from dlhub._compiler.ops.shapes import (
    Index,
    Shape,
    Tensor,
    axis_of,
    broadcast,
    count,
    replaced,
    same,
    size,
    static,
)


def reshape(ctx: Context, x: Tensor, shape: Shape) -> Tensor:
    """The same elements in row-major order. Every length must be given."""
    shape = [size(length) for length in shape]
    if has_shape(ctx, x, shape):
        return x
    ctx.require(same(count(x.shape), count(shape)), "a shape that holds every element")
    return ctx.primitive(primitives.reshape, x, shape=shape)


def transpose(ctx: Context, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the given order, or else reversed."""
    order = None if axes is None else [axis_of(x, axis) for axis in axes]
    return x if order == list(range(x.ndim)) else ctx.primitive(primitives.transpose, x, axes=order)


def broadcast_to(ctx: Context, x: Tensor, shape: Shape) -> Tensor:
    """`x` repeated along new leading axes and those of length 1. The others must match `shape`."""
    if has_shape(ctx, x, shape):
        return x
    return result(ctx, shape, dtype_of(x), lambda *i: broadcast(x, i))


def tile(ctx: Context, x: Tensor, repeats: Shape, *, shape: Shape | None = None) -> Tensor:
    """`x` repeated whole, with a count for each axis and for any new leading ones."""
    lengths = [*[1] * (len(repeats) - x.ndim), *x.shape]
    shape = shape or [n * times for n, times in zip(lengths, repeats, strict=True)]
    return _view(ctx, x, shape, lambda *i: [*map(tirx.floormod, i[len(i) - x.ndim :], x.shape)])


def flip(ctx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with these axes running backwards."""
    flipped = {axis_of(x, axis) for axis in axes}

    def place(*index: Scalar) -> Index:
        return [x.shape[axis] - 1 - i if axis in flipped else i for axis, i in enumerate(index)]

    return _view(ctx, x, x.shape, place)


def roll(ctx: Context, x: Tensor, shift: Scalar, axis: int) -> Tensor:
    """`x` moved `shift` places along an axis, with what falls off its end put at its start."""
    axis = axis_of(x, axis)
    n = x.shape[axis]
    moved = ctx.sizes.simplified(size(shift) % tirx.max(n, size(1)))

    def element(*i: Scalar) -> Scalar:
        wrapped, plain = (x(*replaced(i, axis, i[axis] - moved + more)) for more in (n, 0))
        return tirx.if_then_else(i[axis] < moved, wrapped, plain)

    return result(ctx, x.shape, dtype_of(x), element)


def extended(
    ctx: Context,
    x: Tensor,
    axis: int,
    before: Scalar,
    after: Scalar,
    mode: Literal["edge", "reflect", "symmetric", "wrap"],
) -> Tensor:
    """`np.pad` along one axis, in a mode that repeats its elements, and to any width."""
    axis = axis_of(x, axis)
    n = x.shape[axis]
    ctx.require(n > 0, "an element to repeat")

    def source(i: Scalar) -> Scalar:
        if mode == "edge":
            return tirx.min(tirx.max(i, size(0)), n - 1)
        if mode == "wrap":
            return i % tirx.max(n, size(1))
        period = tirx.max(2 * n - 2 if mode == "reflect" else 2 * n, size(1))
        return tirx.min(i % period, period - int(mode == "symmetric") - i % period)

    shape = replaced(x.shape, axis, n + before + after)
    return _view(ctx, x, shape, lambda *i: replaced(i, axis, source(i[axis] - before)))


def select(ctx: Context, x: Tensor, axis: int, index: Scalar) -> Tensor:
    """`x[index]` along an axis, which is dropped. The index may count from the end."""
    axis = axis_of(x, axis)
    place = indexing.checked_index(ctx, index, x.shape[axis])
    return _view(ctx, x, replaced(x.shape, axis), lambda *i: [*i[:axis], place, *i[axis:]])


def slice_(
    ctx: Context,
    x: Tensor,
    axis: int,
    start: Scalar | None,
    stop: Scalar | None,
    step: Scalar = 1,
    *,
    shape: Shape | None = None,
) -> Tensor:
    """`x[start:stop:step]` along an axis, for a positive step."""
    axis = axis_of(x, axis)
    first, length = indexing.span(ctx, x.shape[axis], start, stop, step)
    shape = shape or replaced(x.shape, axis, length)
    if has_shape(ctx, x, shape) and static(first) == 0 and static(step) == 1:
        return x
    return _view(ctx, x, shape, lambda *i: replaced(i, axis, first + i[axis] * step))


def picked(ctx: Context, x: Tensor, picks: Sequence[Pick]) -> Tensor:
    """NumPy's basic indexing, with indices that the caller knows to lie inside `x`."""

    def place(*index: Scalar) -> Index:
        own, found = iter(index), []
        for pick in picks:
            if isinstance(pick, tuple):
                found.append(pick[0] + next(own) * pick[2])
            elif pick is None:
                next(own)
            else:
                found.append(size(pick))
        return found

    kept = [pick for pick in picks if pick is None or isinstance(pick, tuple)]
    shape = [1 if pick is None else pick[1] for pick in kept]
    is_whole = all(isinstance(pick, tuple) and pick[2] == 1 for pick in picks)
    return x if is_whole and has_shape(ctx, x, shape) else _view(ctx, x, shape, place)


def split(ctx: Context, x: Tensor, lengths: Shape, axis: int) -> list[Tensor]:
    """Consecutive parts of an axis, whose lengths must add up to it."""
    axis = axis_of(x, axis)
    *starts, total = itertools.accumulate(lengths, initial=size(0))
    ctx.require(same(total, x.shape[axis]), "parts that add up to the axis")

    def part(start: Scalar, length: Scalar) -> Tensor:
        shape = replaced(x.shape, axis, length)
        # Each is stored alone, so that it can be fused with what uses it.
        return ctx.store(_view(ctx, x, shape, lambda *i: replaced(i, axis, start + i[axis])))

    return list(map(part, starts, lengths))


def sliding_windows(
    ctx: Context, x: Tensor, axis: int, length: int, step: int = 1, *, shape: Shape | None = None
) -> Tensor:
    """Windows of an axis that start `step` apart. A new last axis runs through each."""
    axis = axis_of(x, axis)
    ctx.require(x.shape[axis] >= length, "an axis at least as long as the window")
    shape = shape or [*replaced(x.shape, axis, (x.shape[axis] - length) // step + 1), length]
    return _view(ctx, x, shape, lambda *i: replaced(i[:-1], axis, i[axis] * step + i[-1]))


def diagonal(
    ctx: Context, x: Tensor, offset: int, axis1: int, axis2: int, *, shape: Shape | None = None
) -> Tensor:
    """The elements at `i` along `axis1` and `i + offset` along `axis2`, as a last axis."""
    starts = {axis_of(x, axis1): max(-offset, 0), axis_of(x, axis2): max(offset, 0)}
    kept = [length for axis, length in enumerate(x.shape) if axis not in starts]

    def place(*i: Scalar) -> Index:
        others = iter(i)
        return [i[-1] + starts[axis] if axis in starts else next(others) for axis in range(x.ndim)]

    return _view(ctx, x, shape or [*kept, indexing.diagonal_length(x, offset, axis1, axis2)], place)


def as_strided(
    ctx: Context,
    x: Tensor,
    shape: Shape,
    strides: Shape,
    offset: Scalar = 0,
    order: Sequence[int] | None = None,
) -> Tensor:
    """A view of the memory that `x` would fill if it were dense. It must lie inside that.

    `strides` and `offset` count elements, and are not negative. `order` lists the axes of `x` from
    the outermost in memory, and is row-major by default.
    """
    return _view(ctx, x, shape, indexing.strided_index(ctx, x, shape, strides, offset, order))


def _view(ctx: Context, x: Tensor, shape: Shape, place: Callable[..., Index]) -> Tensor:
    return result(ctx, shape, dtype_of(x), lambda *i: x(*place(*i)))
