"""Operators that move elements to places which depend only on the sizes."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from dlhub.adapters._torch._export._operation import Operation, aten, prims, translates
from dlhub.adapters._torch._export._scalars import Scalar, cast, widened
from dlhub.adapters._torch._export._shapes import (
    Index,
    Shape,
    Tensor,
    axis_of,
    broadcast,
    count,
    from_either_end,
    inside,
    replaced,
    same,
    size,
    static,
    unflattened,
)

_NO_END = 2**62  # torch writes an open end as the largest int64, on which arithmetic would overflow


@translates(aten.view.default, aten.unsqueeze.default)
def view(op: Operation, x: Tensor, _where: Any) -> Tensor:
    return op.reshape(x, op.shape)


@translates(aten.squeeze.dims)
def squeeze(op: Operation, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        if static(length := x.shape[axis_of(x, dim)]) is None:  # the rank would change
            op.require(tirx.NE(length, size(1)), "to be told which axes to drop, as in squeeze(-1)")
    return op.reshape(x, op.shape)


@translates(aten.permute.default)
def permute(op: Operation, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [axis_of(x, dim) for dim in dims]
    return x if axes == sorted(axes) else op.relax(relax.op.permute_dims, x, axes=axes)


@translates(aten.expand.default)
def expand(op: Operation, x: Tensor, _shape: Shape, _implicit: bool) -> Tensor:
    return x if op.has_shape(x, op.shape) else op.compute(lambda *i: broadcast(x, i))


@translates(aten.repeat.default)
def repeat(op: Operation, x: Tensor, _repeats: Shape) -> Tensor:
    return op.compute(lambda *i: x(*map(tirx.floormod, i[len(i) - x.ndim :], x.shape)))


@translates(aten.flip.default)
def flip(op: Operation, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {axis_of(x, dim) for dim in dims}
    return op.compute(
        lambda *index: x(*(x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)))
    )


@translates(aten.select.int)
def select(op: Operation, x: Tensor, dim: int, index: Scalar) -> Tensor:
    axis = axis_of(x, dim)
    place = _place(op, index, x.shape[axis])
    return op.compute(lambda *i: x(*i[:axis], place, *i[axis:]))


@translates(aten.select_scatter.default)
def select_scatter(op: Operation, x: Tensor, source: Tensor, dim: int, index: Scalar) -> Tensor:
    axis = axis_of(x, dim)
    place = _place(op, index, x.shape[axis])
    return op.compute(
        lambda *i: _either(op, same(i[axis], place), source(*replaced(i, axis)), x(*i))
    )


def _place(op: Operation, index: Scalar, length: Scalar) -> Scalar:
    place = op.builder.sizes.simplified(from_either_end(index, length))
    op.require(inside([place], [length]), "an index inside its axis")
    return place


def _either(op: Operation, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """One of two values, of which only the chosen is read."""
    return tirx.if_then_else(condition, *(widened(cast(each, op.dtype)) for each in (a, b)))


@translates(aten.slice.Tensor)
def slice_(op: Operation, x: Tensor, dim: int, start: Any, end: Any, step: Scalar) -> Tensor:
    axis = axis_of(x, dim)
    first, length = _span(op, x.shape[axis], start, end, step)
    op.builder.sizes.learn(op.examples[0].shape[axis], length)
    op.require(same(length, op.shape[axis]), "an axis as long as the export supposed")
    if op.has_shape(x, op.shape) and static(first) == 0 and static(step) == 1:
        return x
    return op.compute(lambda *i: x(*replaced(i, axis, first + i[axis] * step)))


@translates(aten.slice_scatter.default)
def slice_scatter(
    op: Operation, x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: Scalar
) -> Tensor:
    axis = axis_of(x, dim)
    first, length = _span(op, x.shape[axis], start, end, step)
    op.require(same(length, source.shape[axis]), "a source as long as the slice")

    def element(*i: Scalar) -> Scalar:
        offset = i[axis] - first
        is_new = tirx.all(inside([offset // step], [length]), same(offset % step, 0))
        return _either(op, is_new, source(*replaced(i, axis, offset // step)), x(*i))

    return op.compute(element)


def _span(op: Operation, length: Scalar, start: Any, end: Any, step: Scalar) -> list[Scalar]:
    """Where Python's slice starts, and how many elements it has."""

    def clamped(index: Scalar) -> Scalar:
        if abs(known := static(index) or 0) >= _NO_END:
            return length if known > 0 else size(0)
        return tirx.min(tirx.max(from_either_end(index, length), size(0)), length)

    first, last = clamped(0 if start is None else start), clamped(_NO_END if end is None else end)
    taken = (tirx.max(last - first, size(0)) + step - 1) // step
    return [op.builder.sizes.simplified(value) for value in (first, taken)]


@translates(aten.split_with_sizes.default)
def split(op: Operation, x: Tensor, lengths: Shape, dim: int) -> list[Tensor]:
    axis = axis_of(x, dim)
    *starts, total = itertools.accumulate(lengths, initial=size(0))
    op.require(same(total, x.shape[axis]), "parts that add up to the axis")

    def part(position: int, start: Scalar) -> Tensor:
        # A kernel each, so that a part can be fused with what uses it.
        return op.stored(op.compute(lambda *i: x(*replaced(i, axis, start + i[axis])), position))

    return list(itertools.starmap(part, enumerate(starts)))


@translates(aten.cat.default)
def cat(op: Operation, tensors: Sequence[Tensor], dim: int) -> Tensor:
    parts = [x for x in tensors if static(count(x.shape)) != 0]
    axis = axis_of(parts[0], dim)
    starts = list(itertools.accumulate((x.shape[axis] for x in parts), initial=size(0)))
    starts = [op.builder.sizes.simplified(start) for start in starts]

    def element(i: Index, low: int, high: int) -> Scalar:
        """By bisection, as a chain of hundreds of choices is slow, and too deep for TVM."""
        if high - low == 1:
            return parts[low](*replaced(i, axis, i[axis] - starts[low]))
        middle = (low + high) // 2
        halves = element(i, low, middle), element(i, middle, high)
        return _either(op, i[axis] < starts[middle], *halves)

    return op.compute(lambda *i: element(i, 0, len(parts)))


@translates(aten.constant_pad_nd.default)
def constant_pad(op: Operation, x: Tensor, padding: Shape, value: Scalar) -> Tensor:
    def element(*i: Scalar) -> Scalar:
        source, padded = _unpadded(i, padding), slice(x.ndim - len(padding) // 2, None)
        return _either(op, inside(source[padded], list(x.shape)[padded]), x(*source), value)

    return op.compute(element)


@translates(*(getattr(aten, f"reflection_pad{rank}d").default for rank in (1, 2, 3)))
def reflection_pad(op: Operation, x: Tensor, padding: Shape) -> Tensor:
    for side, amount in enumerate(padding):
        op.require(
            size(amount) < x.shape[x.ndim - 1 - side // 2], "an axis longer than its padding"
        )

    def reflected(i: Scalar, length: Scalar) -> Scalar:
        return tirx.min(tirx.max(i, -i), 2 * (length - 1) - i)

    return op.compute(lambda *i: x(*_at_edges(i, x, padding, reflected)))


@translates(*(getattr(aten, f"replication_pad{rank}d").default for rank in (1, 2, 3)))
def replication_pad(op: Operation, x: Tensor, padding: Shape) -> Tensor:
    op.require(count(list(x.shape)[-len(padding) // 2 :]) > 0, "an element to repeat")

    def nearest(i: Scalar, length: Scalar) -> Scalar:
        return tirx.min(tirx.max(i, size(0)), length - 1)

    return op.compute(lambda *i: x(*_at_edges(i, x, padding, nearest)))


def _unpadded(index: Index, padding: Shape) -> list[Scalar]:
    """torch lists the padding before and after each axis, from the last axis back."""
    before = [0] * (len(index) - len(padding) // 2) + list(padding[::2])[::-1]
    return [i - amount for i, amount in zip(index, before, strict=True)]


def _at_edges(index: Index, x: Tensor, padding: Shape, folded: Any) -> list[Scalar]:
    source, kept = _unpadded(index, padding), x.ndim - len(padding) // 2
    return [*source[:kept], *map(folded, source[kept:], list(x.shape)[kept:])]


@translates(aten.unfold.default)
def unfold(op: Operation, x: Tensor, dim: int, length: int, step: int) -> Tensor:
    if not x.ndim:
        return op.reshape(x, op.shape)
    axis = axis_of(x, dim)
    op.require(x.shape[axis] >= length, "an axis at least as long as the window")
    return op.compute(lambda *i: x(*replaced(i[:-1], axis, i[axis] * step + i[-1])))


@translates(aten.diagonal.default)
def diagonal(op: Operation, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    starts = {axis_of(x, dim1): max(-offset, 0), axis_of(x, dim2): max(offset, 0)}
    room = tirx.min(*(x.shape[axis] - start for axis, start in starts.items()))
    op.require(same(tirx.max(room, size(0)), op.shape[-1]), "axes as long as the export supposed")

    def element(*i: Scalar) -> Scalar:
        others = iter(i)
        return x(*(i[-1] + starts[a] if a in starts else next(others) for a in range(x.ndim)))

    return op.compute(element)


@translates(aten.diagonal_scatter.default)
def diagonal_scatter(
    op: Operation, x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int
) -> Tensor:
    row, column = axis_of(x, dim1), axis_of(x, dim2)

    def element(*i: Scalar) -> Scalar:
        others = [each for axis, each in enumerate(i) if axis not in (row, column)]
        new = source(*others, tirx.min(i[row], i[column]))
        return _either(op, same(i[column] - i[row], offset), new, x(*i))

    return op.compute(element)


@translates(aten.as_strided.default, aten.as_strided_copy.default, prims.as_strided.default)
def as_strided(op: Operation, x: Tensor, _shape: Shape, strides: Shape, offset: Any) -> Tensor:
    place = strided_places(op, x, op.shape, strides, offset)
    return op.compute(lambda *i: x(*place(*i)))


def strided_places(op: Operation, x: Tensor, shape: Shape, strides: Shape, offset: Any) -> Any:
    """Where in `x` each element of a view of its memory lies, as torch would lay `x` out."""
    example, sizes = op.node.args[0].meta["val"], op.builder.sizes
    order = example.dim_order()
    stored = [x.shape[axis] for axis in order]
    first = size(0) if offset is None else size(offset) - sizes(example.storage_offset())
    last = sum(((n - 1) * stride for n, stride in zip(shape, strides, strict=True)), first)
    is_within = tirx.all(first >= 0, last < count(stored))
    is_dense = all(
        op.proves(
            tirx.any(same(sizes(example.stride(axis)), count(stored[k + 1 :])), stored[k] <= 1)
        )
        for k, axis in enumerate(order)
    )
    if not is_dense or op.proves(tirx.Not(is_within)):
        op.refuse("over memory outside its operand", "Apply it to the tensor that owns the memory")
    op.require(is_within, "a view that lies inside its operand")

    def place(*index: Scalar) -> list[Scalar]:
        position = sum((i * stride for i, stride in zip(index, strides, strict=True)), first)
        found = dict(zip(order, unflattened(position, stored), strict=True))
        return [found[axis] for axis in range(x.ndim)]

    return place
