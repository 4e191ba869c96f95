"""Reading at indices that tensors hold. An index out of range refuses the call."""

from collections.abc import Sequence

from tvm import tirx

from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.indexing import Selection, along, require_within
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of
from dlhub._compiler.ops.shapes import Tensor, axis_of, compute, replaced


def index(ctx: Context, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """NumPy's `x[indices]`. Each is None for `:`, or integers that may count from the end."""
    selection = Selection(ctx, x, indices)
    return result(ctx, selection.shape, dtype_of(x), lambda *i: x(*selection.place(*i)))


def take(ctx: Context, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The slices of an axis at `indices`, whose axes take its place. None may be negative."""
    first = axis_of(x, axis)
    last = first + indices.ndim

    def element(*i: Scalar) -> Scalar:
        return x(*i[:first], cast(indices(*i[first:last]), "int64"), *i[last:])

    return result(ctx, replaced(x.shape, first, *indices.shape), dtype_of(x), element)


def take_along_axis(ctx: Context, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """For each element of `indices`, the element of `x` that it points to along `axis`.

    Unlike NumPy's, it broadcasts nothing and takes no negative index. `indices` may be shorter than
    `x` along the other axes.
    """
    axis = axis_of(x, axis)
    require_within(ctx, indices, x, axis)
    return result(ctx, indices.shape, dtype_of(x), lambda *i: x(*along(i, axis, indices(*i))))


def one_hot(ctx: Context, ids: Tensor, classes: Scalar, *, dtype: str) -> Tensor:
    """For each of `ids`, a last axis of zeros with a 1 at that index."""
    # Looked up, so that a class out of range is an error and not a row of zeros.
    numbers = ctx.store(compute([classes], lambda i: i, "classes"))
    shape = [*ids.shape, classes]
    return result(ctx, shape, dtype, lambda *i: tirx.EQ(numbers(ids(*i[:-1])), i[-1]))
