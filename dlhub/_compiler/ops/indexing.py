"""Index arithmetic that is shared by the operators that read a selection and that write one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tvm import tirx

from dlhub._compiler.ops.context import Context, require_broadcast
from dlhub._compiler.ops.scalars import Scalar, cast
from dlhub._compiler.ops.shapes import (
    Index,
    Shape,
    Tensor,
    broadcast,
    broadcast_shape,
    count,
    from_either_end,
    inside,
    replaced,
    size,
    static,
    unflattened,
)

Pick: TypeAlias = tuple[Scalar, Scalar, int] | Scalar | None
"""What is taken of an axis: a start, a length and a step, or one index. None adds an axis."""

_NO_END = 2**62  # an open end may come as the largest int64, on which arithmetic would overflow


def checked_index(ctx: Context, index: Scalar, length: Scalar) -> Scalar:
    """Python's index counted from the start. A call in which it is out of range is refused."""
    place = ctx.sizes.simplified(from_either_end(index, length))
    ctx.require(inside([place], [length]), "an index inside its axis")
    return place


def span(ctx: Context, length: Scalar, start: Scalar, stop: Scalar, step: Scalar) -> list[Scalar]:
    """Where Python's slice starts, and how many elements it has. Either end may be None."""

    def clamped(index: Scalar) -> Scalar:
        if abs(known := static(index) or 0) >= _NO_END:
            return length if known > 0 else size(0)
        return tirx.min(tirx.max(from_either_end(index, length), size(0)), length)

    if ctx.sizes.proves(size(step) <= 0):
        ctx.refuse(f"for a step of {step}", "Flip the axis, and take a positive step")
    first = clamped(0 if start is None else start)
    last = clamped(_NO_END if stop is None else stop)
    taken = (tirx.max(last - first, size(0)) + step - 1) // step
    return [ctx.sizes.simplified(value) for value in (first, taken)]


def diagonal_length(x: Tensor, offset: int, axis1: int, axis2: int) -> Scalar:
    room = tirx.min(x.shape[axis1] - max(-offset, 0), x.shape[axis2] - max(offset, 0))
    return tirx.max(room, size(0))


def strided_index(
    ctx: Context,
    x: Tensor,
    shape: Shape,
    strides: Shape,
    offset: Scalar,
    order: Sequence[int] | None,
) -> Callable[..., Index]:
    """A function from each index of `views.as_strided`'s result to that element's index in `x`."""
    order = order or range(x.ndim)
    stored, first = [x.shape[axis] for axis in order], size(offset)
    last = sum(((n - 1) * stride for n, stride in zip(shape, strides, strict=True)), first)
    is_within = tirx.all(first >= 0, last < count(stored))
    if ctx.sizes.proves(tirx.Not(is_within)):
        ctx.refuse("over memory outside its operand", "Apply it to the tensor that owns the memory")
    ctx.require(is_within, "a view that lies inside its operand")

    def place(*index: Scalar) -> Index:
        position = sum((i * stride for i, stride in zip(index, strides, strict=True)), first)
        found = dict(zip(order, unflattened(position, stored), strict=True))
        return [found[axis] for axis in range(x.ndim)]

    return place


def along(index: Index, axis: int, loaded: Scalar) -> list[Scalar]:
    """`index`, with an integer that was read from a tensor at one axis."""
    return replaced(index, axis, cast(loaded, "int64"))


def require_within(ctx: Context, indices: Tensor, x: Tensor, axis: int | None) -> None:
    """Refuse each call in which `indices` is longer than `x` along any axis but `axis`."""
    for each, (length, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if each != axis:
            ctx.require(length <= limit, "an index tensor no larger than its operand")


class Selection:
    """The elements that NumPy's `x[indices]` picks. Each index is integers, or None for `:`."""

    def __init__(self, ctx: Context, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self._lengths = list(x.shape)
        self._indices = {axis: index for axis, index in enumerate(indices) if index is not None}
        picked = broadcast_shape([index.shape for index in self._indices.values()])
        for index in self._indices.values():
            require_broadcast(ctx, index.shape, picked)
        # The picked axes stay in place if they are neighbours, and come first if not.
        first, last = min(self._indices), max(self._indices)
        start = first if last - first < len(self._indices) else 0
        self._picked = slice(start, start + len(picked))
        kept = [n for axis, n in enumerate(x.shape) if axis not in self._indices]
        self.shape = [*kept[:start], *picked, *kept[start:]]

    def place(self, *index: Scalar) -> Index:
        """Where in `x` an element of the selection lies."""
        kept = iter((*index[: self._picked.start], *index[self._picked.stop :]))
        return [
            from_either_end(cast(broadcast(self._indices[axis], index[self._picked]), "int64"), n)
            if axis in self._indices
            else next(kept)
            for axis, n in enumerate(self._lengths)
        ]
