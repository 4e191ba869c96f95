"""Writing at indices that tensors hold."""

from collections.abc import Sequence
from typing import Any

from dlhub._compiler.ops import scatters
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Shape, Tensor, count, is_tensor, same
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export.operators._arguments import at_least_1d
from dlhub.adapters._torch._export.operators._indexing import is_mask, without_masks
from dlhub.adapters._torch._export.operators._views import dense_layout

_COMBINE: dict[str | None, scatters.Combine] = {
    None: None,
    "sum": "add",
    "add": "add",
    "mean": "mean",
    "prod": "multiply",
    "multiply": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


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
    if op.sizes.proves(same(count(index.shape), 0)):  # then torch takes any ranks
        return x
    x, index = at_least_1d(op, x), at_least_1d(op, index)
    source = at_least_1d(op, source) if is_tensor(source) else source
    combine = _COMBINE[reduce]
    return scatters.put_along_axis(op, x, index, source, dim, combine, include_self=include_self)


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
) -> Tensor:
    x, index, source = (at_least_1d(op, each) for each in (x, index, source))
    return scatters.put(op, x, index, source, dim, _COMBINE[reduce], include_self=include_self)


@translates(aten.index_add.default)
def index_add(
    op: Operation, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar
) -> Tensor:
    x, index, source = (at_least_1d(op, each) for each in (x, index, source))
    return scatters.put(op, x, index, source, dim, "add", scale=alpha)


@translates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(op: Operation, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """torch's decomposition would refuse the negative indices that the operator takes."""
    x, index = at_least_1d(op, x), at_least_1d(op, index)
    return scatters.update_indexed(op, x, [*[None] * (dim % x.ndim), index], value)


@translates(aten.index_put.default)
def index_put(
    op: Operation, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    combine: scatters.Combine = "add" if accumulate else None
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]) and op.sizes.proves(same(count(values.shape), 1)):
        axis, mask = given[0]  # one value needs no list of places
        return scatters.update_masked(op, x, mask, values(*[0] * values.ndim), axis, combine)
    return scatters.update_indexed(op, x, without_masks(op, indices), values, combine)


@translates(aten.as_strided_scatter.default)
def as_strided_scatter(
    op: Operation, x: Tensor, source: Tensor, _shape: Shape, strides: Shape, offset: Any
) -> Tensor:
    return scatters.update_strided(op, x, source, strides, *dense_layout(op, x, offset))
