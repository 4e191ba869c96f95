"""Tensors, shapes, indices and conditions on them. Sizes and indices are int64 expressions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tvm import te, tirx

from dlhub._compiler.ops.scalars import Scalar
from dlhub._compiler.tir.expressions import are_equal

Tensor: TypeAlias = Any
"""A te tensor: a placeholder for an array that is stored, or a computation of one."""
Index: TypeAlias = Sequence[Scalar]
Shape: TypeAlias = Sequence[Scalar]
Element: TypeAlias = Callable[..., Scalar]
"""An array as a function: it takes one index for each axis, and gives the element there."""


def is_tensor(value: object) -> bool:
    return isinstance(value, te.Tensor)


def compute(shape: Shape, element: Element, name: str) -> Tensor:
    """`te.compute`, for any callable and for sizes that are Python ints."""
    return te.compute([size(length) for length in shape], lambda *i: element(*i), name=name)


def size(value: Scalar) -> Scalar:
    """A Python int as an expression."""
    return tirx.const(value, "int64") if isinstance(value, int) else value


def static(value: Scalar) -> int | None:
    """A size as a Python int if it is a constant, and else None."""
    return int(size(value).value) if isinstance(size(value), tirx.IntImm) else None


def same(a: Scalar, b: Scalar) -> Scalar:
    return tirx.EQ(size(a), size(b))


def all_of(*conditions: Scalar) -> Scalar:
    return tirx.all(tirx.const(True, "bool"), *conditions)


def any_of(*conditions: Scalar) -> Scalar:
    return tirx.any(tirx.const(False, "bool"), *conditions)


def negation(condition: Scalar) -> Scalar:
    return tirx.Not(condition)


def count(shape: Shape) -> Scalar:
    """How many elements an array of this shape has."""
    return math.prod(shape, start=size(1))


def axis_of(x: Tensor, axis: int) -> int:
    """An axis that may count from the end, counted from the start."""
    return range(x.ndim)[axis]


def replaced(entries: Sequence[Scalar], axis: int, *new: Scalar) -> list[Scalar]:
    """A shape or an index with `new`, which may be nothing, in place of one entry."""
    return [*list(entries)[:axis], *new, *list(entries)[axis + 1 :]]


def broadcast(operand: Tensor | Scalar, index: Index) -> Scalar:
    """The element of `operand` that broadcasting puts at `index`. A scalar is everywhere."""
    if not is_tensor(operand):
        return operand
    trailing = zip(index[len(index) - operand.ndim :], operand.shape, strict=True)
    return operand(*(size(0) if static(length) == 1 else i for i, length in trailing))


def broadcast_shape(shapes: Sequence[Shape]) -> list[Scalar]:
    """The shape that these broadcast to. It doesn't check that they are compatible."""
    result = [size(1)] * max(map(len, shapes), default=0)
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


def matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Two shapes of one count, cut into as many runs of axes as are seen to have equal counts."""
    runs, i, j = [], 0, 0
    for a in range(1, len(old)):
        for b in range(j + 1, len(new)):
            heads, tails = (old[i:a], new[j:b]), (old[a:], new[b:])
            if any(are_equal(*map(count, pair)) for pair in (heads, tails)):
                runs.append((slice(i, a), slice(j, b)))
                i, j = a, b
                break
    return [*runs, (slice(i, None), slice(j, None))]


def inside(index: Index, shape: Shape) -> Scalar:
    """The condition that an array of this shape has an element at `index`."""
    return all_of(*(tirx.all(i >= 0, i < length) for i, length in zip(index, shape, strict=True)))


def from_either_end(index: Scalar, length: Scalar) -> Scalar:
    """Python's index, counted from the start. One that is out of range stays so."""
    if (known := static(index)) is not None:
        return length + size(known) if known < 0 else size(known)
    return tirx.Select(index < 0, index + length, index)
