"""Writing at indices that tensors hold. An index out of range refuses the call.

Each operator gives an updated copy of `x`. Updates are applied in row-major order, so of several at
one index the last wins, unless `combine` says how to join each with what is there. Without
`include_self`, an element that is updated doesn't count its old value.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from tvm import tirx

from dlhub._compiler.ops.context import Context, require_broadcast, result
from dlhub._compiler.ops.elementwise import astype
from dlhub._compiler.ops.indexing import Selection, along, require_within, strided_index
from dlhub._compiler.ops.loops import assign, for_each, written_by
from dlhub._compiler.ops.scalars import (
    Scalar,
    cast,
    dtype_of,
    extreme,
    is_float,
    widened,
    working_dtype,
)
from dlhub._compiler.ops.shapes import (
    Element,
    Index,
    Shape,
    Tensor,
    axis_of,
    broadcast,
    is_tensor,
    same,
    size,
)
from dlhub._compiler.tir.aliases import Buffer, Stmt

Combine: TypeAlias = Literal["add", "multiply", "maximum", "minimum", "mean"] | None

_COMBINERS: dict[Combine, Callable[[Scalar, Scalar], Scalar]] = {
    None: lambda _, new: new,
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "mean": operator.add,
}


def update_indexed(
    ctx: Context,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor | Scalar,
    combine: Combine = None,
) -> Tensor:
    """NumPy's `x[indices] = values`, or `np.add.at` and its like. See `gathers.index`."""
    selection = Selection(ctx, x, indices)
    given = values.shape if is_tensor(values) else ()
    require_broadcast(ctx, given, selection.shape)
    leading = [size(0)] * len(given)  # `values` may have extra axes of length 1

    def update(*i: Scalar) -> Scalar:
        return broadcast(values, [*leading, *i])

    return _scattered(ctx, x, selection.shape, selection.place, update, [*indices, values], combine)


def update_masked(
    ctx: Context, x: Tensor, mask: Tensor, value: Scalar, axis: int = 0, combine: Combine = None
) -> Tensor:
    """`x[mask] = value` for one value, with a mask that covers some axes from `axis` on."""
    axis, new = axis_of(x, axis), widened(ctx.cast(value, dtype_of(x)))

    def element(*i: Scalar) -> Scalar:
        old, is_updated = widened(x(*i)), cast(mask(*i[axis : axis + mask.ndim]), "bool")
        joined = _COMBINERS[combine](old, new)
        return tirx.Select(is_updated, _mean(joined, 2) if combine == "mean" else joined, old)

    return result(ctx, x.shape, dtype_of(x), element)


def put(
    ctx: Context,
    x: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int,
    combine: Combine = None,
    *,
    include_self: bool = True,
    scale: Scalar | None = None,
) -> Tensor:
    """Writes the slices that `gathers.take` reads, for 1-d indices. `scale` multiplies `values`."""
    axis = axis_of(x, axis)
    ctx.require(
        same(indices.shape[0], values.shape[axis]), "one index for each slice of the source"
    )

    def place(*i: Scalar) -> Index:
        return along(i, axis, indices(i[axis]))

    def update(*i: Scalar) -> Scalar:
        value = values(*i)
        return value if scale is None else widened(value) * widened(ctx.cast(scale, dtype_of(x)))

    return _scattered(ctx, x, values.shape, place, update, [indices, values], combine, include_self)


def put_along_axis(
    ctx: Context,
    x: Tensor,
    indices: Tensor,
    values: Tensor | Scalar,
    axis: int,
    combine: Combine = None,
    *,
    include_self: bool = True,
) -> Tensor:
    """Writes what `gathers.take_along_axis` reads. `values` may be larger than `indices`."""
    axis = axis_of(x, axis)
    require_within(ctx, indices, x, axis)
    if is_tensor(values):
        require_within(ctx, indices, values, None)

    def place(*i: Scalar) -> Index:
        return along(i, axis, indices(*i))

    update = values if is_tensor(values) else lambda *_: values
    return _scattered(
        ctx, x, indices.shape, place, update, [indices, values], combine, include_self
    )


def update_strided(
    ctx: Context,
    x: Tensor,
    values: Tensor,
    strides: Shape,
    offset: Scalar = 0,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Writes what `views.as_strided` reads for the shape of `values`."""
    place = strided_index(ctx, x, values.shape, strides, offset, order)
    return _scattered(ctx, x, values.shape, place, values, [values])


def _scattered(
    ctx: Context,
    x: Tensor,
    domain: Shape,
    place: Callable[..., Index],
    update: Element,
    operands: list[Tensor | Scalar],
    combine: Combine = None,
    include_self: bool = True,
) -> Tensor:
    """`x` with `update(*i)` combined into `place(*i)`, for each index of `domain`."""
    dtype = working_dtype(dtype_of(x)) if combine else dtype_of(x)

    def statements(totals: Buffer) -> list[Stmt]:
        def join(*i: Scalar) -> Stmt:
            new = cast(ctx.cast(update(*i), dtype_of(x)), dtype)
            return assign(totals, place(*i), _COMBINERS[combine](totals[tuple(place(*i))], new))

        def reset(*i: Scalar) -> Stmt:
            return assign(totals, place(*i), _identity(combine, dtype))

        copy = for_each(x.shape, lambda *i: assign(totals, i, cast(x(*i), dtype)))
        steps = [join] if include_self else [reset, join]
        return [copy, *(for_each(domain, step) for step in steps)]

    def counting(counts: Buffer) -> list[Stmt]:
        return [
            for_each(x.shape, lambda *i: assign(counts, i, size(0))),
            for_each(domain, lambda *i: assign(counts, place(*i), counts[tuple(place(*i))] + 1)),
        ]

    totals = ctx.store(written_by(x.shape, dtype, [x, *operands], statements, ctx.name))
    if combine != "mean":
        return astype(ctx, totals, dtype_of(x))
    counts = ctx.store(written_by(x.shape, "int64", [x, *operands], counting, ctx.name))

    def mean(*i: Scalar) -> Scalar:
        return _mean(totals(*i), tirx.max(counts(*i) + int(include_self), size(1)))

    return result(ctx, x.shape, dtype_of(x), mean)


def _mean(total: Scalar, terms: Scalar) -> Scalar:
    dtype = dtype_of(total)
    return total / cast(terms, dtype) if is_float(dtype) else total // cast(terms, dtype)


def _identity(combine: Combine, dtype: str) -> Scalar:
    if combine in ("maximum", "minimum"):
        return extreme(dtype, highest=combine == "minimum")
    return tirx.const(int(combine == "multiply"), dtype)
