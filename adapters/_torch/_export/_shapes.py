"""Shapes and indices, whose entries are int64 expressions."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from tvm import te, tirx

from dlhub.adapters._torch._export._scalars import Scalar

Tensor: TypeAlias = Any
"""A te tensor: a placeholder for a value of the graph, or a compute that is yet to be emitted."""
Index: TypeAlias = Sequence[Scalar]
Shape: TypeAlias = Sequence[Scalar]


def size(value: Scalar) -> Scalar:
    """A Python int as an expression."""
    return tirx.const(value, "int64") if isinstance(value, int) else value


def static(value: Scalar) -> int | None:
    """A size, if it is the same in every call."""
    return int(size(value).value) if isinstance(size(value), tirx.IntImm) else None


def same(a: Scalar, b: Scalar) -> Scalar:
    return tirx.EQ(size(a), size(b))


def count(shape: Shape) -> Scalar:
    return math.prod(shape, start=size(1))


def axis_of(tensor: Tensor, dim: int) -> int:
    """torch counts axes from either end, and gives a 0-d tensor one."""
    return dim % max(int(tensor.ndim), 1)


def replaced(entries: Sequence[Scalar], axis: int, *new: Scalar) -> list[Scalar]:
    """A shape or an index with `new`, which may be nothing, in place of one entry."""
    return [*list(entries)[:axis], *new, *list(entries)[axis + 1 :]]


def broadcast(operand: Tensor | Scalar, index: Index) -> Scalar:
    """The element of `operand` that broadcasting puts at `index`. A scalar is everywhere."""
    if not isinstance(operand, te.Tensor):
        return operand
    trailing = zip(index[len(index) - operand.ndim :], operand.shape, strict=True)
    return operand(*(size(0) if static(length) == 1 else i for i, length in trailing))


def broadcast_shape(shapes: Sequence[Shape]) -> list[Scalar]:
    result = [size(1)] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if static(length) != 1:
                result[axis] = length
    return result


def flattened(index: Index, shape: Shape) -> Scalar:
    """The row-major position of `index`."""
    position = size(0)
    for i, length in zip(index, shape, strict=True):
        position = position * length + i
    return position


def unflattened(position: Scalar, shape: Shape) -> list[Scalar]:
    """The index at a row-major position."""
    index = []
    for length in reversed(list(shape)[1:]):
        index.append(position % length)
        position = position // length
    return [position, *reversed(index)][: len(shape)]


def inside(index: Index, shape: Shape) -> Scalar:
    ends = [tirx.all(i >= 0, i < length) for i, length in zip(index, shape, strict=True)]
    return tirx.all(tirx.const(True, "bool"), *ends)


def from_either_end(index: Scalar, length: Scalar) -> Scalar:
    """Python's index, counted from the start. One that is out of range stays so."""
    if (known := static(index)) is not None:
        return length + size(known) if known < 0 else size(known)
    return tirx.Select(index < 0, index + length, index)
