"""Writing at indices that tensors hold. Updates are applied in order, as torch's are on a CPU."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from dlhub.adapters._torch._export import _scalars as scalars
from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, widened, working_dtype
from dlhub.adapters._torch._export._shapes import (
    Shape,
    Tensor,
    axis_of,
    broadcast,
    count,
    same,
    size,
)
from dlhub.adapters._torch._export.operators._indexing import (
    Selection,
    along,
    at_least_1d,
    is_mask,
    require_broadcast,
    require_within,
)
from dlhub.adapters._torch._export.operators._loops import for_each, store, written_by
from dlhub.adapters._torch._export.operators._views import strided_places

_COMBINE: dict[str | None, Callable[[Scalar, Scalar], Scalar]] = {
    None: lambda _, new: new,
    "sum": operator.add,
    "add": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "multiply": operator.mul,
    "amax": tirx.Max,
    "amin": tirx.Min,
}


def _scattered(
    op: Operation,
    x: Tensor,
    domain: Shape,
    place: Callable[..., Sequence[Scalar]],
    update: Callable[..., Scalar],
    reads: list[Any],
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    """`x` with `update(*i)` combined into `place(*i)`, for each index of `domain`."""
    dtype = working_dtype(op.dtype) if reduce else op.dtype
    inputs = [x, *(each for each in reads if isinstance(each, te.Tensor))]

    def new(*i: Scalar) -> Scalar:
        return cast(cast(update(*i), op.dtype), dtype)

    def statements(result: Any) -> list[Any]:
        def combine(*i: Scalar) -> Any:
            return store(result, place(*i), _COMBINE[reduce](result[tuple(place(*i))], new(*i)))

        def reset(*i: Scalar) -> Any:
            return store(result, place(*i), _identity(reduce, dtype))

        copy = for_each(x.shape, lambda *i: store(result, i, cast(x(*i), dtype)))
        steps = [combine] if include_self else [reset, combine]
        return [copy, *(for_each(domain, step) for step in steps)]

    def counting(counts: Any) -> list[Any]:
        return [
            for_each(x.shape, lambda *i: store(counts, i, size(0))),
            for_each(domain, lambda *i: store(counts, place(*i), counts[tuple(place(*i))] + 1)),
        ]

    total = written_by(op, x.shape, dtype, inputs, statements)
    if reduce != "mean":
        return op.cast(total, op.dtype)
    counts = written_by(op, x.shape, "int64", inputs, counting)

    def mean(*i: Scalar) -> Scalar:
        terms = cast(tirx.max(counts(*i) + int(include_self), size(1)), dtype)
        return cast(total(*i) / terms if scalars.is_float(dtype) else total(*i) // terms, op.dtype)

    return compute(x.shape, mean, op.name)


def _identity(reduce: str | None, dtype: str) -> Scalar:
    if reduce in ("amax", "amin"):
        return scalars.extreme(dtype, highest=reduce == "amin")
    return tirx.const(int(reduce == "prod"), dtype)


@translates(
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.scatter_reduce.two,
)
def scatter(
    op: Operation,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if op.proves(same(count(index.shape), 0)):
        return x
    x, index, axis = at_least_1d(op, x), at_least_1d(op, index), axis_of(x, dim)
    require_within(op, index, x, axis)
    if is_tensor := isinstance(source, te.Tensor):
        source = at_least_1d(op, source)
        require_within(op, index, source, None)
    return _scattered(
        op,
        x,
        index.shape,
        lambda *i: along(i, axis, index(*i)),
        lambda *i: source(*i) if is_tensor else source,
        [index, source],
        reduce,
        include_self,
    )


@translates(aten.scatter_add.default)
def scatter_add(op: Operation, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(op, x, dim, index, source, "sum")


@translates(aten.index_copy.default, aten.index_reduce.default)
def index_reduce(
    op: Operation,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
    scale: Scalar = None,
) -> Tensor:
    axis = axis_of(x, dim)
    x, index, source = (at_least_1d(op, each) for each in (x, index, source))
    op.require(same(index.shape[0], source.shape[axis]), "one index for each slice of the source")

    def update(*i: Scalar) -> Scalar:
        value = source(*i)
        return value if scale is None else widened(value) * widened(cast(scale, op.dtype))

    return _scattered(
        op,
        x,
        source.shape,
        lambda *i: along(i, axis, index(i[axis])),
        update,
        [index, source],
        reduce,
        include_self,
    )


@translates(aten.index_add.default)
def index_add(
    op: Operation, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar
) -> Tensor:
    return index_reduce(op, x, dim, index, source, "sum", scale=alpha)


@translates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(op: Operation, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """torch's decomposition would refuse the negative indices that the operator takes."""
    x, index, axis = at_least_1d(op, x), at_least_1d(op, index), axis_of(x, dim)
    selection = Selection(op, x, [*[None] * axis, index])
    return _scattered(
        op, x, selection.shape, selection.place, lambda *_: broadcast(value, ()), [index, value]
    )


@translates(aten.index_put.default)
def index_put(
    op: Operation, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    reduce = "sum" if accumulate else None
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]) and op.proves(same(count(values.shape), 1)):
        # `x[mask] = value` needs no list of places.
        (axis, mask), new = given[0], widened(cast(values(*[0] * values.ndim), op.dtype))
        return op.compute(
            lambda *i: tirx.Select(
                cast(mask(*i[axis : axis + mask.ndim]), "bool"),
                _COMBINE[reduce](widened(x(*i)), new),
                widened(x(*i)),
            )
        )
    selection = Selection(op, x, indices)
    require_broadcast(op, values, selection.shape)
    padding = [size(0)] * values.ndim  # torch allows extra leading axes of length 1
    return _scattered(
        op,
        x,
        selection.shape,
        selection.place,
        lambda *i: broadcast(values, [*padding, *i]),
        [*selection.indices.values(), values],
        reduce,
    )


@translates(aten.as_strided_scatter.default)
def as_strided_scatter(
    op: Operation, x: Tensor, source: Tensor, _shape: Shape, strides: Shape, offset: Any
) -> Tensor:
    place = strided_places(op, x, source.shape, strides, offset)
    return _scattered(op, x, source.shape, place, source, [source])
