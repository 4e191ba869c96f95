"""Maxima and averages over windows of the last axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, widened
from dlhub.adapters._torch._export._shapes import Shape, Tensor, count, flattened, same, size
from dlhub.adapters._torch._export.operators._products import per_axis
from dlhub.adapters._torch._export.operators._reductions import largest, smallest


@dataclass(frozen=True)
class _Window:
    """Along one axis: the places `start + k*step` for `k < taps`, if they lie before `stop`."""

    start: Callable[[Scalar], Scalar]  # of the result's index
    stop: Callable[[Scalar], Scalar]
    taps: Scalar
    step: int = 1
    is_whole: bool = False  # whether every tap is an element


def _sliding(
    op: Operation, x: Tensor, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> list[_Window]:
    def window(
        length: Scalar, results: Scalar, taps: int, hop: int, pad: int, step: int
    ) -> _Window:
        op.require(tirx.all(length > 0, results > 0), "an input at least as large as its window")
        is_whole = pad == 0 and op.proves((results - 1) * hop + (taps - 1) * step < length)
        return _Window(lambda i: i * hop - pad, lambda _: length, size(taps), step, is_whole)

    geometry = (per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    return list(map(window, list(x.shape)[-rank:], op.shape[-rank:], *geometry))


def _adaptive(op: Operation, x: Tensor, rank: int) -> list[_Window]:
    def window(length: Scalar, results: Scalar) -> _Window:
        op.require(length > 0, "at least one element")
        parts = tirx.max(results, size(1))
        is_whole = op.proves(same(length % parts, 0))
        taps = op.builder.sizes.simplified(length // parts + (0 if is_whole else 2))
        return _Window(
            lambda i: i * taps if is_whole else i * length // parts,
            lambda i: ((i + 1) * length + parts - 1) // parts,
            taps,
            is_whole=is_whole,
        )

    return list(map(window, list(x.shape)[-rank:], op.shape[-rank:]))


def _pooled(
    op: Operation, windows: Sequence[_Window], reducer: Any, element: Any, outside: Scalar
) -> Tensor:
    """The reduction of `element(index, source)` over each window, for each index of the result."""

    def reduction(*index: Scalar) -> Scalar:
        loops = [te.reduce_axis((size(0), window.taps), "k") for window in windows]
        source, conditions = list(index[: -len(windows)]), []
        for window, i, k in zip(windows, index[-len(windows) :], loops, strict=True):
            source.append(window.start(i) + k.var * window.step)
            if not window.is_whole:
                conditions += [source[-1] >= 0, source[-1] < window.stop(i)]
        value = element(index, source)
        if conditions:
            value = tirx.if_then_else(tirx.all(*conditions), value, outside)
        return reducer(value, axis=loops)

    return compute(op.shape, reduction, "pooled")


def _maxima(op: Operation, x: Tensor, windows: Sequence[_Window]) -> list[Tensor]:
    """The maxima, and their flat places: the first of equal numbers, but the last NaN."""
    lowest = scalars.extreme(scalars.working_dtype(op.dtype), highest=False)
    best = _pooled(op, windows, largest, lambda _, source: widened(x(*source)), lowest)
    plane = list(x.shape)[-len(windows) :]

    def rank(index: Any, source: Any) -> Scalar:
        value, place = widened(x(*source)), flattened(source[-len(windows) :], plane)
        number = tirx.Select(tirx.EQ(value, best(*index)), place, count(plane))
        return tirx.Select(scalars.is_nan(value), -1 - place, number)

    first = _pooled(op, windows, smallest, rank, count(plane))
    return [op.compute(best), op.compute(lambda *i: tirx.max(first(*i), -1 - first(*i)), 1)]


def _averages(op: Operation, x: Tensor, windows: Sequence[_Window], divisor: Any) -> Tensor:
    dtype = scalars.accumulator_dtype(op.dtype)
    zero = tirx.const(0, dtype)
    total = _pooled(op, windows, te.sum, lambda _, source: cast(x(*source), dtype), zero)
    divide = tirx.div if scalars.is_float(dtype) else tirx.truncdiv
    return op.compute(lambda *i: divide(total(*i), cast(divisor(i[-len(windows) :]), dtype)))


def _rank(op: Operation) -> int:
    return 3 if "3d" in op.name else 2


@translates(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    op: Operation, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, _ceil: bool
) -> list[Tensor]:
    return _maxima(op, x, _sliding(op, x, _rank(op), kernel, stride, padding, dilation))


@translates(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(op: Operation, x: Tensor, _shape: Shape) -> list[Tensor]:
    return _maxima(op, x, _adaptive(op, x, _rank(op)))


@translates(aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    op: Operation,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    _ceil: bool,
    counts_padding: bool,
    fixed_divisor: int | None,
) -> Tensor:
    windows = _sliding(op, x, _rank(op), kernel, stride, padding, [1])

    def width(window: _Window, i: Scalar, pad: int) -> Scalar:
        margin, start = size(pad if counts_padding else 0), window.start(i)
        return tirx.min(start + window.taps, window.stop(i) + margin) - tirx.max(start, -margin)

    pads = per_axis(padding, len(windows))
    return _averages(
        op, x, windows, lambda i: fixed_divisor or count([*map(width, windows, i, pads)])
    )


@translates(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(op: Operation, x: Tensor, _shape: Shape) -> Tensor:
    windows = _adaptive(op, x, _rank(op))

    def width(window: _Window, i: Scalar) -> Scalar:
        return window.taps if window.is_whole else window.stop(i) - window.start(i)

    return _averages(op, x, windows, lambda i: count([*map(width, windows, i)]))
