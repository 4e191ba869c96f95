"""Operators that put a tensor together from parts, at indices that depend only on the sizes."""

import itertools
from collections.abc import Sequence
from typing import Literal

from tvm import tirx

from dlhub._compiler.ops import indexing
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.scalars import Scalar, dtype_of, widened
from dlhub._compiler.ops.shapes import (
    Index,
    Shape,
    Tensor,
    all_of,
    axis_of,
    count,
    inside,
    replaced,
    same,
    size,
)


def concatenate(
    ctx: Context, parts: Sequence[Tensor], axis: int, *, dtype: str, shape: Shape | None = None
) -> Tensor:
    """The parts one after another along an axis. Their other axes must match."""
    axis = axis_of(parts[0], axis)
    ends = itertools.accumulate((x.shape[axis] for x in parts), initial=size(0))
    *starts, total = map(ctx.sizes.simplified, ends)

    def element(i: Index, low: int, high: int) -> Scalar:
        """By bisection, as a chain of hundreds of choices is slow, and too deep for TVM."""
        if high - low == 1:
            return parts[low](*replaced(i, axis, i[axis] - starts[low]))
        middle = (low + high) // 2
        halves = element(i, low, middle), element(i, middle, high)
        return _either(ctx, dtype, i[axis] < starts[middle], *halves)

    shape = shape or replaced(parts[0].shape, axis, total)
    return result(ctx, shape, dtype, lambda *i: element(i, 0, len(parts)))


def pad(
    ctx: Context,
    x: Tensor,
    widths: Sequence[tuple[Scalar, Scalar]],
    mode: Literal["constant", "reflect", "edge"] = "constant",
    value: Scalar = 0,
    *,
    shape: Shape | None = None,
) -> Tensor:
    """`x` with more elements before and after each of its last axes. A negative width crops.

    The modes are NumPy's, but "reflect" needs an axis that is longer than its padding.
    """
    kept, dtype = x.ndim - len(widths), dtype_of(x)
    lengths = list(x.shape)[kept:]
    axes = list(zip(lengths, widths, strict=True))
    if mode == "reflect":
        for length, ends in reversed(axes):
            for width in ends:
                ctx.require(size(width) < length, "an axis longer than its padding")
    elif mode == "edge":
        ctx.require(count(lengths) > 0, "an element to repeat")

    def folded(i: Scalar, length: Scalar) -> Scalar:
        if mode == "reflect":
            return tirx.min(tirx.max(i, -i), 2 * (length - 1) - i)
        return tirx.min(tirx.max(i, size(0)), length - 1)

    def element(*index: Scalar) -> Scalar:
        source = [i - before for i, (before, _) in zip(index[kept:], widths, strict=True)]
        if mode == "constant":
            return _either(ctx, dtype, inside(source, lengths), x(*index[:kept], *source), value)
        return x(*index[:kept], *map(folded, source, lengths))

    shape = shape or [*list(x.shape)[:kept], *(n + before + after for n, (before, after) in axes)]
    return result(ctx, shape, dtype, element)


def update_selected(ctx: Context, x: Tensor, values: Tensor, axis: int, index: Scalar) -> Tensor:
    """`x`, with `values` in place of what `views.select` gives. They have that shape."""
    axis, dtype = axis_of(x, axis), dtype_of(x)
    place = indexing.checked_index(ctx, index, x.shape[axis])

    def element(*i: Scalar) -> Scalar:
        return _either(ctx, dtype, same(i[axis], place), values(*replaced(i, axis)), x(*i))

    return result(ctx, x.shape, dtype, element)


def update_slice(
    ctx: Context,
    x: Tensor,
    values: Tensor,
    axis: int,
    start: Scalar | None,
    stop: Scalar | None,
    step: Scalar = 1,
) -> Tensor:
    """`x`, with `values` in place of what `views.slice_` gives. They have that shape."""
    axis, dtype = axis_of(x, axis), dtype_of(x)
    first, length = indexing.span(ctx, x.shape[axis], start, stop, step)
    ctx.require(same(length, values.shape[axis]), "a source as long as the slice")

    def element(*i: Scalar) -> Scalar:
        offset = i[axis] - first
        is_new = tirx.all(inside([offset // step], [length]), same(offset % step, 0))
        return _either(ctx, dtype, is_new, values(*replaced(i, axis, offset // step)), x(*i))

    return result(ctx, x.shape, dtype, element)


def update_picked(
    ctx: Context, x: Tensor, values: Tensor, picks: Sequence[indexing.Pick]
) -> Tensor:
    """`x`, with `values` in place of what `views.picked` gives. They have that shape."""

    def element(*index: Scalar) -> Scalar:
        axes, tests, source = zip(index, x.shape, strict=True), [], []
        for pick in picks:
            if pick is None:
                source.append(size(0))
                continue
            i, whole = next(axes)
            if not isinstance(pick, tuple):
                tests.append(same(i, pick))
                continue
            start, length, step = pick
            offset = i - start if step > 0 else start - i
            source.append(offset // abs(step))
            if abs(step) > 1 or not ctx.sizes.proves(same(length, whole)):
                tests += [offset >= 0, offset < size(length) * abs(step)]
                tests += [same(offset % abs(step), 0)] * (abs(step) > 1)
        if not tests:
            return values(*source)
        return _either(ctx, dtype_of(x), all_of(*tests), values(*source), x(*index))

    return result(ctx, x.shape, dtype_of(x), element)


def update_diagonal(
    ctx: Context, x: Tensor, values: Tensor, offset: int, axis1: int, axis2: int
) -> Tensor:
    """`x`, with `values` in place of what `views.diagonal` gives. They have that shape."""
    row, column, dtype = axis_of(x, axis1), axis_of(x, axis2), dtype_of(x)

    def element(*i: Scalar) -> Scalar:
        others = [each for axis, each in enumerate(i) if axis not in (row, column)]
        new = values(*others, tirx.min(i[row], i[column]))
        return _either(ctx, dtype, same(i[column] - i[row], offset), new, x(*i))

    return result(ctx, x.shape, dtype, element)


def _either(ctx: Context, dtype: str, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """One of two values, of which only the chosen is read."""
    return tirx.if_then_else(condition, *(widened(ctx.cast(each, dtype)) for each in (a, b)))
