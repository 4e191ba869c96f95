"""Operators that move elements to indices that depend only on the sizes."""

from collections.abc import Sequence
from typing import Any

from dlhub._compiler.ops import arithmetic, indexing, joins, views
from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.ops.shapes import Shape, Tensor, any_of, count, same, size, static
from dlhub.adapters._torch._export._operation import Operation, aten, prims, translates

translates(aten.permute.default)(views.transpose)
translates(aten.select.int)(views.select)
translates(aten.split_with_sizes.default)(views.split)
translates(aten.select_scatter.default)(joins.update_selected)
translates(aten.slice_scatter.default)(joins.update_slice)
translates(aten.diagonal_scatter.default)(joins.update_diagonal)


@translates(aten.view.default, aten.unsqueeze.default)
def view(op: Operation, x: Tensor, _where: Any) -> Tensor:
    return views.reshape(op, x, op.shape)


@translates(aten.squeeze.dims)
def squeeze(op: Operation, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        if static(length := x.shape[dim]) is None:  # the rank would change
            is_kept = arithmetic.not_equal(length, size(1))
            op.require(is_kept, "to be told which axes to drop, as in squeeze(-1)")
    return views.reshape(op, x, op.shape)


@translates(aten.expand.default)
def expand(op: Operation, x: Tensor, _shape: Shape, _implicit: bool) -> Tensor:
    return views.broadcast_to(op, x, op.shape)


@translates(aten.repeat.default)
def repeat(op: Operation, x: Tensor, repeats: Shape) -> Tensor:
    return views.tile(op, x, repeats, shape=op.shape)


@translates(aten.flip.default)
def flip(op: Operation, x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.flip(op, x, dims if x.ndim else ())


@translates(aten.slice.Tensor)
def slice_(op: Operation, x: Tensor, dim: int, start: Any, end: Any, step: Scalar) -> Tensor:
    _, length = indexing.span(op, x.shape[dim], start, end, step)
    op.sizes.learn(op.examples[0].shape[dim], length)
    op.require(same(length, op.shape[dim]), "an axis as long as the export supposed")
    return views.slice_(op, x, dim, start, end, step, shape=op.shape)


@translates(aten.cat.default)
def cat(op: Operation, tensors: Sequence[Tensor], dim: int) -> Tensor:
    parts = [x for x in tensors if static(count(x.shape)) != 0]  # an empty one may have any rank
    return joins.concatenate(op, parts, dim, dtype=op.dtype, shape=op.shape)


@translates(aten.constant_pad_nd.default)
def constant_pad(op: Operation, x: Tensor, padding: Shape, value: Scalar) -> Tensor:
    return joins.pad(op, x, _widths(padding), "constant", value, shape=op.shape)


@translates(*(getattr(aten, f"reflection_pad{rank}d").default for rank in (1, 2, 3)))
def reflection_pad(op: Operation, x: Tensor, padding: Shape) -> Tensor:
    return joins.pad(op, x, _widths(padding), "reflect", shape=op.shape)


@translates(*(getattr(aten, f"replication_pad{rank}d").default for rank in (1, 2, 3)))
def replication_pad(op: Operation, x: Tensor, padding: Shape) -> Tensor:
    return joins.pad(op, x, _widths(padding), "edge", shape=op.shape)


def _widths(padding: Shape) -> list[tuple[Scalar, Scalar]]:
    """torch lists the padding before and after each axis, from the last axis back."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


@translates(aten.unfold.default)
def unfold(op: Operation, x: Tensor, dim: int, length: int, step: int) -> Tensor:
    if not x.ndim:
        return views.reshape(op, x, op.shape)
    return views.sliding_windows(op, x, dim, length, step, shape=op.shape)


@translates(aten.diagonal.default)
def diagonal(op: Operation, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    length = indexing.diagonal_length(x, offset, dim1, dim2)
    op.require(same(length, op.shape[-1]), "axes as long as the export supposed")
    return views.diagonal(op, x, offset, dim1, dim2, shape=op.shape)


@translates(aten.as_strided.default, aten.as_strided_copy.default, prims.as_strided.default)
def as_strided(op: Operation, x: Tensor, _shape: Shape, strides: Shape, offset: Any) -> Tensor:
    return views.as_strided(op, x, op.shape, strides, *dense_layout(op, x, offset))


def dense_layout(op: Operation, x: Tensor, offset: Any) -> tuple[Scalar, Sequence[int]]:
    """A storage offset counted from the start of `x`, and the order of its axes in memory."""
    example, sizes = op.node.args[0].meta["val"], op.sizes
    order = example.dim_order()
    stored = [x.shape[axis] for axis in order]
    for k, axis in enumerate(order):
        is_packed = same(sizes(example.stride(axis)), count(stored[k + 1 :]))
        if not op.sizes.proves(any_of(is_packed, stored[k] <= 1)):
            op.refuse(
                "over memory outside its operand", "Apply it to the tensor that owns the memory"
            )
    return 0 if offset is None else size(offset) - sizes(example.storage_offset()), order
