"""Sorting, and what is picked from a sorted axis. NaN comes after every number."""

from typing import Any

from tvm import relax, te, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of, like, widened
from dlhub.adapters._torch._export._shapes import (
    Tensor,
    axis_of,
    broadcast,
    count,
    replaced,
    size,
    static,
)
from dlhub.adapters._torch._export.operators._elementwise import common_dtype
from dlhub.adapters._torch._export.operators._indexing import at_least_1d
from dlhub.adapters._torch._export.operators._loops import for_each, store, written_by
from dlhub.adapters._torch._export.operators._reductions import Axes

_MAX_LENGTH = 2**56


def _key(value: Scalar) -> Scalar:
    """An integer in the order of `value`. TVM's sort is undefined on NaN."""
    dtype = dtype_of(value)
    if not scalars.is_float(dtype):
        return value if dtype == "int32" else cast(value, "int64")
    magnitude = scalars.integer_bits(tirx.abs(value))
    number = tirx.Select(value < like(value, 0), -magnitude, magnitude)
    last = scalars.extreme(dtype_of(magnitude), highest=True)
    return tirx.Select(scalars.is_nan(value), last, number)


def _order(op: Operation, x: Tensor, axis: int, *, descending: bool = False) -> Tensor:
    """The indices that sort an axis, with equal elements left in their order."""

    def key(*i: Scalar) -> Scalar:
        ascending = _key(widened(x(*i)))
        return tirx.bitwise_not(ascending) if descending else ascending

    return op.relax(relax.op.argsort, compute(x.shape, key, "key"), axis=axis, dtype="int64")


def _picked(op: Operation, x: Tensor, axis: int, length: Scalar, place: Any) -> list[Tensor]:
    """The elements at `place(*i)` along the axis, and those places."""
    places = op.stored(compute(replaced(x.shape, axis, length), place, "places"))
    return [compute(places.shape, lambda *i: x(*replaced(i, axis, places(*i))), op.name), places]


@translates(aten.sort.default)
def sort(op: Operation, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    x, axis = at_least_1d(op, x), axis_of(x, dim)
    return _picked(op, x, axis, x.shape[axis], _order(op, x, axis, descending=descending))


@translates(aten.sort.stable)
def stable_sort(
    op: Operation, x: Tensor, _stable: bool, dim: int, descending: bool
) -> list[Tensor]:
    return sort(op, x, dim, descending)


@translates(aten.topk.default)
def topk(
    op: Operation, x: Tensor, k: Scalar, dim: int, largest: bool, _sorted: bool
) -> list[Tensor]:
    x, axis = at_least_1d(op, x), axis_of(x, dim)
    op.require(size(k) <= x.shape[axis], "an axis of at least k elements")
    return _picked(op, x, axis, k if op.shape else 1, _order(op, x, axis, descending=largest))


@translates(aten.kthvalue.default)
def kthvalue(op: Operation, x: Tensor, k: Scalar, dim: int, _keepdim: bool) -> list[Tensor]:
    x, axis = at_least_1d(op, x), axis_of(x, dim)
    op.require(size(k) <= x.shape[axis], "an axis of at least k elements")
    order = _order(op, x, axis)
    return _picked(op, x, axis, 1, lambda *i: order(*replaced(i, axis, size(k) - 1)))


@translates(aten.median.default, aten.median.dim, aten.nanmedian.default, aten.nanmedian.dim)
def median(op: Operation, x: Tensor, dim: int | None = None, _keepdim: bool = False) -> Any:
    x = op.reshape(x, [count(x.shape)]) if dim is None else at_least_1d(op, x)
    axis = axis_of(x, dim or 0)
    length, order = x.shape[axis], _order(op, x, axis)
    op.require(length > 0, "at least one element")
    nans = Axes(x, axis).reduce(te.sum, lambda *i: cast(scalars.is_nan(widened(x(*i))), "int64"))

    def place(*i: Scalar) -> Scalar:
        numbers = length - nans(*i)
        rank = tirx.max(numbers - 1, size(0)) // 2
        if op.name == "median":  # the first NaN, if there is one
            rank = tirx.Select(numbers < length, numbers, rank)
        return order(*replaced(i, axis, rank))

    values, places = _picked(op, x, axis, 1, place)
    return values if dim is None else [values, places]


@translates(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    op: Operation, edges: Tensor, x: Any, _int32: bool, right: bool, side: str | None, sorter: Any
) -> Tensor:
    """By bisection, in torch's steps, so that NaN ends up where it does there."""
    dtype, is_right = common_dtype(edges, x), right or side == "right"
    steps = (static(edges.shape[-1]) or _MAX_LENGTH).bit_length()

    def statements(ends: Any) -> list[Any]:
        def element(*i: Scalar) -> Any:
            row, low, high = i[: edges.ndim - 1], ends[(*i, size(0))], ends[(*i, size(1))]
            middle = (low + high) // 2
            place = middle if sorter is None else sorter(*row, middle)
            edge, value = (widened(cast(v, dtype)) for v in (edges(*row, place), broadcast(x, i)))
            is_before = value < edge if is_right else value <= edge
            halve = tirx.IfThenElse(
                is_before,
                store(ends, (*i, size(1)), middle),
                store(ends, (*i, size(0)), middle + 1),
            )
            return tirx.stmt_seq(
                store(ends, (*i, size(0)), size(0)),
                store(ends, (*i, size(1)), edges.shape[-1]),
                for_each([steps], lambda _: tirx.IfThenElse(low < high, halve, None)),
            )

        return [for_each(op.shape, element)]

    tensors = [each for each in (edges, x, sorter) if isinstance(each, te.Tensor)]
    found = written_by(op, [*op.shape, 2], "int64", tensors, statements)
    return op.compute(lambda *i: found(*i, size(0)))
