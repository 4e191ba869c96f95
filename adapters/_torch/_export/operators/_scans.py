"""Running sums, products and extremes along an axis."""

from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, accumulator_dtype, cast, widened
from dlhub.adapters._torch._export._shapes import Tensor, axis_of, replaced, size
from dlhub.adapters._torch._export.operators._indexing import at_least_1d
from dlhub.adapters._torch._export.operators._loops import for_each, store, written_by


@translates(aten.cumsum.default, aten.cumprod.default)
def cumulative(op: Operation, x: Tensor, dim: int) -> Tensor:
    x, axis, dtype = at_least_1d(op, x), axis_of(x, dim), accumulator_dtype(op.dtype)
    length = x.shape[axis]

    def term(*i: Scalar) -> Scalar:
        value = cast(cast(x(*i), op.dtype), dtype)
        return tirx.if_then_else(length > 0, value, tirx.const(0, dtype))

    # TVM's scan touches the first element even of an empty axis.
    padded = replaced(x.shape, axis, op.builder.sizes.simplified(tirx.max(length, size(1))))
    totals = op.relax(getattr(relax.op, op.name), compute(padded, term, "terms"), axis=axis)
    return compute(x.shape, lambda *i: cast(totals(*i), op.dtype), op.name)


def _scanned(
    op: Operation, x: Tensor, axis: int, first: Callable[..., Scalar], step: Callable[..., Scalar]
) -> Tensor:
    """`first(*i)` at the start of the axis, and `step(previous, *i)` after it."""

    def statements(result: Any) -> list[Any]:
        def element(*i: Scalar) -> Any:
            later = step(result[tuple(replaced(i, axis, i[axis] - 1))], *i)
            return store(result, i, tirx.if_then_else(i[axis] > 0, later, first(*i)))

        return [for_each(x.shape, element)]

    return written_by(op, x.shape, scalars.dtype_of(first(*[size(0)] * x.ndim)), [x], statements)


@translates(aten.cummax.default, aten.cummin.default)
def running_extreme(op: Operation, x: Tensor, dim: int) -> list[Tensor]:
    x, axis = at_least_1d(op, x), axis_of(x, dim)

    def step(place: Scalar, *i: Scalar) -> Scalar:
        old, new = widened(x(*replaced(i, axis, place))), widened(x(*i))
        ordered = (old, new) if op.name == "cummax" else (new, old)
        return tirx.Select(tirx.any(scalars.is_nan(new), tirx.LE(*ordered)), i[axis], place)

    places = _scanned(op, x, axis, lambda *_: size(0), step)
    return [compute(x.shape, lambda *i: x(*replaced(i, axis, places(*i))), op.name), places]


@translates(aten.logcumsumexp.default)
def logcumsumexp(op: Operation, x: Tensor, dim: int) -> Tensor:
    x, axis = at_least_1d(op, x), axis_of(x, dim)

    def step(total: Scalar, *i: Scalar) -> Scalar:
        term = cast(x(*i), "float64")
        low, high = tirx.Min(total, term), tirx.Max(total, term)
        # Equal infinities have no difference.
        gap = tirx.Select(tirx.EQ(low, high), scalars.like(low, 0), low - high)
        return high + scalars.c_function("log1p", tirx.exp(gap))

    return op.cast(_scanned(op, x, axis, lambda *i: cast(x(*i), "float64"), step), op.dtype)
