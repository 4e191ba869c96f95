"""Reading at indices that tensors hold. The compiler checks each such index before it is used."""

from collections.abc import Sequence

from tvm import tirx

from dlhub.adapters._torch._export._operation import Operation, aten, compute, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, dtype_of
from dlhub.adapters._torch._export._shapes import (
    Index,
    Tensor,
    axis_of,
    broadcast,
    broadcast_shape,
    from_either_end,
    replaced,
    same,
    size,
)
from dlhub.adapters._torch._export.operators._data_dependent import true_places


class Selection:
    """The elements that `x[indices]` picks, where None keeps an axis."""

    def __init__(self, op: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        entries: list[Tensor | None] = []
        for index in indices:
            entries += true_places(op, index) if is_mask(index) else [index]
        self._lengths = list(x.shape)
        self.indices = {axis: index for axis, index in enumerate(entries) if index is not None}
        picked = broadcast_shape([index.shape for index in self.indices.values()])
        for index in self.indices.values():
            require_broadcast(op, index, picked)
        # The picked axes stay in place if they are neighbours, and come first if not.
        first, last = min(self.indices), max(self.indices)
        start = first if last - first < len(self.indices) else 0
        self._picked = slice(start, start + len(picked))
        kept = [n for axis, n in enumerate(x.shape) if axis not in self.indices]
        self.shape = [*kept[:start], *picked, *kept[start:]]

    def place(self, *index: Scalar) -> list[Scalar]:
        """Where in `x` an element of the selection lies."""
        kept = iter((*index[: self._picked.start], *index[self._picked.stop :]))
        return [
            from_either_end(cast(broadcast(self.indices[axis], index[self._picked]), "int64"), n)
            if axis in self.indices
            else next(kept)
            for axis, n in enumerate(self._lengths)
        ]


def is_mask(index: Tensor | None) -> bool:
    return index is not None and dtype_of(index) in ("bool", "uint8")


def require_broadcast(op: Operation, x: Tensor, shape: Sequence[Scalar]) -> None:
    """torch can't check this beforehand of a size that depends on the data."""
    for length, wanted in zip(reversed(list(x.shape)), reversed(shape), strict=False):
        if not op.proves(same(length, 1)):
            op.require(same(length, wanted), "operands of one shape")


@translates(aten.index.Tensor)
def index_(op: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection(op, x, indices)
    return compute(selection.shape, lambda *i: x(*selection.place(*i)), op.name)


@translates(aten.masked_select.default)
def masked_select(op: Operation, x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape([x.shape, mask.shape, [size(1)]])
    places = true_places(op, op.stored(compute(shape, lambda *i: broadcast(mask, i), "mask")))
    return compute(places[0].shape, lambda i: broadcast(x, [at(i) for at in places]), op.name)


@translates(aten.embedding.default)
def embedding(op: Operation, table: Tensor, ids: Tensor, *_for_gradients: object) -> Tensor:
    return op.compute(lambda *i: table(cast(ids(*i[:-1]), "int64"), i[-1]))


@translates(aten.index_select.default)
def index_select(op: Operation, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, index, axis = at_least_1d(op, x), at_least_1d(op, index), axis_of(x, dim)
    shape = replaced(x.shape, axis, index.shape[0])
    return compute(shape, lambda *i: x(*along(i, axis, index(i[axis]))), op.name)


@translates(aten.gather.default)
def gather(op: Operation, x: Tensor, dim: int, index: Tensor, _sparse_gradient: bool) -> Tensor:
    x, index, axis = at_least_1d(op, x), at_least_1d(op, index), axis_of(x, dim)
    require_within(op, index, x, axis)
    return compute(index.shape, lambda *i: x(*along(i, axis, index(*i))), op.name)


@translates(aten.one_hot.default)
def one_hot(op: Operation, ids: Tensor, classes: Scalar) -> Tensor:
    if isinstance(classes, int) and classes < 0:
        op.refuse("without the number of classes", "Pass num_classes")
    # Looked up, so that a class out of range is an error and not a row of zeros.
    numbers = op.stored(compute([classes], lambda i: i, "classes"))
    return op.compute(lambda *i: tirx.EQ(numbers(ids(*i[:-1])), i[-1]))


def along(index: Index, axis: int, loaded: Scalar) -> list[Scalar]:
    return replaced(index, axis, cast(loaded, "int64"))


def at_least_1d(op: Operation, x: Tensor) -> Tensor:
    return x if x.ndim else op.reshape(x, [size(1)])


def require_within(op: Operation, index: Tensor, x: Tensor, axis: int | None) -> None:
    for each, (length, limit) in enumerate(zip(index.shape, x.shape, strict=True)):
        if each != axis:
            op.require(length <= limit, "an index tensor no larger than its operand")
