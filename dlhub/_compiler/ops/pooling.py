"""Maxima and averages over windows of the last axes. Parameters have one entry per axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from dlhub._compiler.ops.arithmetic import isnan
from dlhub._compiler.ops.axes import largest, smallest
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.scalars import (
    Scalar,
    accumulator_dtype,
    cast,
    dtype_of,
    extreme,
    is_float,
    widened,
    working_dtype,
)
from dlhub._compiler.ops.shapes import Index, Shape, Tensor, compute, count, flattened, same, size


def max_pool(
    ctx: Context,
    x: Tensor,
    window: Sequence[int],
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    shape: Shape | None = None,
) -> list[Tensor]:
    """Each window's maximum, and its row-major position in the pooled axes of `x`.

    That is the first of equal numbers, or the last NaN. By default there are as many windows as fit
    the padded axis. A `shape` may ask for one more, which hangs over its end.
    """
    return _maxima(ctx, x, _sliding(ctx, x, shape, window, stride, padding, dilation))


def average_pool(
    ctx: Context,
    x: Tensor,
    window: Sequence[int],
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    count_padding: bool = True,
    divisor: int | None = None,
    shape: Shape | None = None,
) -> Tensor:
    """Each window's sum, over `divisor` or else over its size. The windows are `max_pool`'s."""
    windows = _sliding(ctx, x, shape, window, stride, padding, [1] * len(window))

    def width(each: _Windows, i: Scalar, pad: int) -> Scalar:
        margin, start = size(pad if count_padding else 0), each.start(i)
        return tirx.min(start + each.taps, each.stop(i) + margin) - tirx.max(start, -margin)

    return _averages(
        ctx, x, windows, lambda i: divisor or count([*map(width, windows, i, padding)])
    )


def adaptive_max_pool(ctx: Context, x: Tensor, lengths: Shape) -> list[Tensor]:
    """As `max_pool`, over this many equal parts of each axis, each widened to whole elements."""
    return _maxima(ctx, x, _adaptive(ctx, x, lengths))


def adaptive_average_pool(ctx: Context, x: Tensor, lengths: Shape) -> Tensor:
    """The averages over the windows of `adaptive_max_pool`."""
    windows = _adaptive(ctx, x, lengths)

    def width(each: _Windows, i: Scalar) -> Scalar:
        return each.taps if each.is_whole else each.stop(i) - each.start(i)

    return _averages(ctx, x, windows, lambda i: count([*map(width, windows, i)]))


@dataclass(frozen=True)
class _Windows:
    """One axis's windows. Window `i` reads `start(i) + k*step` for `k < taps`, below `stop(i)`."""

    number: Scalar
    start: Callable[[Scalar], Scalar]
    stop: Callable[[Scalar], Scalar]
    taps: Scalar
    step: int = 1
    is_whole: bool = False  # whether every tap is an element


def _sliding(
    ctx: Context, x: Tensor, shape: Shape | None, *geometry: Sequence[int]
) -> list[_Windows]:
    def windows(axis: int, taps: int, hop: int, pad: int, step: int) -> _Windows:
        length, reach = x.shape[axis], (taps - 1) * step
        number = size(shape[axis]) if shape else (length + 2 * pad - reach - 1) // hop + 1
        ctx.require(tirx.all(length > 0, number > 0), "an input at least as large as its window")
        is_whole = pad == 0 and ctx.sizes.proves((number - 1) * hop + reach < length)
        return _Windows(
            number, lambda i: i * hop - pad, lambda _: length, size(taps), step, is_whole
        )

    return list(map(windows, range(x.ndim - len(geometry[0]), x.ndim), *geometry))


def _adaptive(ctx: Context, x: Tensor, lengths: Shape) -> list[_Windows]:
    def windows(length: Scalar, number: Scalar) -> _Windows:
        ctx.require(length > 0, "at least one element")
        parts = tirx.max(size(number), size(1))
        is_whole = ctx.sizes.proves(same(length % parts, 0))
        taps = ctx.sizes.simplified(length // parts + (0 if is_whole else 2))
        return _Windows(
            number,
            lambda i: i * taps if is_whole else i * length // parts,
            lambda i: ((i + 1) * length + parts - 1) // parts,
            taps,
            is_whole=is_whole,
        )

    return list(map(windows, list(x.shape)[-len(lengths) :], lengths))


def _pooled(
    x: Tensor,
    windows: Sequence[_Windows],
    reducer: Any,
    term: Callable[[Index, Index], Scalar],
    outside: Scalar,
) -> Tensor:
    """For each index of the result, the reduction of `term(index, source)` over its window."""
    kept = x.ndim - len(windows)

    def reduction(*index: Scalar) -> Scalar:
        loops = [te.reduce_axis((size(0), each.taps), "k") for each in windows]
        source, conditions = list(index[:kept]), []
        for each, i, k in zip(windows, index[kept:], loops, strict=True):
            source.append(each.start(i) + k.var * each.step)
            if not each.is_whole:
                conditions += [source[-1] >= 0, source[-1] < each.stop(i)]
        value = term(index, source)
        if conditions:
            value = tirx.if_then_else(tirx.all(*conditions), value, outside)
        return reducer(value, axis=loops)

    return compute([*list(x.shape)[:kept], *(each.number for each in windows)], reduction, "pooled")


def _maxima(ctx: Context, x: Tensor, windows: Sequence[_Windows]) -> list[Tensor]:
    lowest = extreme(working_dtype(dtype_of(x)), highest=False)
    best = _pooled(x, windows, largest, lambda _, source: widened(x(*source)), lowest)
    plane = list(x.shape)[-len(windows) :]

    def rank(index: Index, source: Index) -> Scalar:
        """A key whose minimum marks the element to report. A NaN at `p` has `-1 - p`."""
        value, place = widened(x(*source)), flattened(source[-len(windows) :], plane)
        number = tirx.Select(tirx.EQ(value, best(*index)), place, count(plane))
        return tirx.Select(isnan(value), -1 - place, number)

    first = _pooled(x, windows, smallest, rank, count(plane))
    places = result(ctx, best.shape, "int64", lambda *i: tirx.max(first(*i), -1 - first(*i)))
    return [result(ctx, best.shape, dtype_of(x), best), places]


def _averages(
    ctx: Context, x: Tensor, windows: Sequence[_Windows], divisor: Callable[[Index], Scalar]
) -> Tensor:
    dtype = accumulator_dtype(dtype_of(x))
    total = _pooled(x, windows, te.sum, lambda _, at: cast(x(*at), dtype), tirx.const(0, dtype))
    divide = tirx.div if is_float(dtype) else tirx.truncdiv

    def average(*i: Scalar) -> Scalar:
        return divide(total(*i), cast(divisor(i[-len(windows) :]), dtype))

    return result(ctx, total.shape, dtype_of(x), average)
