"""Reading at indices that tensors hold."""

from collections.abc import Sequence

from dlhub._compiler.ops import data_dependent, gathers
from dlhub._compiler.ops.scalars import Scalar, dtype_of
from dlhub._compiler.ops.shapes import Tensor
from dlhub.adapters._torch._export._operation import Operation, aten, translates
from dlhub.adapters._torch._export.operators._arguments import at_least_1d


def is_mask(index: Tensor | None) -> bool:
    return index is not None and dtype_of(index) in ("bool", "uint8")


def without_masks(op: Operation, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Each mask becomes the places of its true elements, with an index for each of its axes."""
    entries: list[Tensor | None] = []
    for index in indices:
        entries += data_dependent.nonzero(op, index) if is_mask(index) else [index]
    return entries


@translates(aten.index.Tensor)
def index_(op: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return gathers.index(op, x, without_masks(op, indices))


@translates(aten.embedding.default)
def embedding(op: Operation, table: Tensor, ids: Tensor, *_for_gradients: object) -> Tensor:
    return gathers.take(op, table, ids, 0)


@translates(aten.index_select.default)
def index_select(op: Operation, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return gathers.take(op, at_least_1d(op, x), at_least_1d(op, index), dim)


@translates(aten.gather.default)
def gather(op: Operation, x: Tensor, dim: int, index: Tensor, _sparse_gradient: bool) -> Tensor:
    return gathers.take_along_axis(op, at_least_1d(op, x), at_least_1d(op, index), dim)


@translates(aten.one_hot.default)
def one_hot(op: Operation, ids: Tensor, classes: Scalar) -> Tensor:
    if isinstance(classes, int) and classes < 0:
        op.refuse("without the number of classes", "Pass num_classes")
    return gathers.one_hot(op, ids, classes, dtype=op.dtype)
