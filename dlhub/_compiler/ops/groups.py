"""Counting elements by their values, and operators on runs of consecutive rows."""

import functools
import math

from tvm import te, tirx

from dlhub._compiler.ops import scans, scatters
from dlhub._compiler.ops.arithmetic import isnan
from dlhub._compiler.ops.axes import Axes
from dlhub._compiler.ops.context import Context, result
from dlhub._compiler.ops.creation import arange, full
from dlhub._compiler.ops.scalars import (
    Scalar,
    cast,
    constant,
    dtype_of,
    is_float,
    like,
    working_dtype,
)
from dlhub._compiler.ops.shapes import Tensor, compute, same, size


def bincount(
    ctx: Context, x: Tensor, weights: Tensor | None, length: Scalar, *, dtype: str
) -> Tensor:
    """How often each integer below `length` is in the vector `x`, or the sum of its weights."""
    terms = full(ctx, x.shape, 1 if weights is None else weights, dtype=dtype)
    if weights is not None:
        ctx.require(same(weights.shape[0], x.shape[0]), "one weight for each element")
    zeros = ctx.store(full(ctx, [length], 0, dtype=dtype))
    return scatters.put(ctx, zeros, x, ctx.store(terms), 0, "add")


def bins_needed(ctx: Context, x: Tensor, at_least: Scalar = 0) -> Tensor:
    """The length that `bincount` needs for the vector `x`, as a 0-d int64."""
    largest = Axes(x, None).reduce(te.max, lambda i: cast(x(i), "int64"))
    return result(ctx, [], "int64", lambda: tirx.max(largest() + 1, size(at_least)))


def histogram(
    ctx: Context, x: Tensor, bins: int, range_: tuple[float, float] | None, *, dtype: str
) -> Tensor:
    """How many of the vector's elements lie in each of `bins` equal parts of a closed range.

    With no range it is that of the elements, or 1 to either side if they are all equal. The call
    is then refused if one of them isn't finite.
    """
    working = working_dtype(dtype_of(x)) if is_float(dtype_of(x)) else "float64"
    if range_ is None:
        reduce = functools.partial(Axes(x, None).reduce, element=lambda i: cast(x(i), working))
        low, high = reduce(te.min)(), reduce(te.max)()
        margin = cast(tirx.EQ(low, high), working)
        start, stop = low - margin, high + margin
    else:
        start, stop = (constant(end, working) for end in range_)

    def place(i: Scalar) -> Scalar:
        value = cast(x(i), working)
        position = cast((value - start) * like(value, bins) / (stop - start), "int64")
        is_inside = tirx.all(value >= start, value <= stop)
        if range_ is None:  # no count has the index -1
            is_inside = tirx.all(is_inside, stop - start < like(value, math.inf))
        outside = size(-1 if range_ is None else bins)
        return tirx.Select(is_inside, tirx.min(position, size(bins - 1)), outside)

    counts = bincount(ctx, ctx.store(compute(x.shape, place, "bin")), None, bins + 1, dtype="int64")
    return result(ctx, [bins], dtype, ctx.store(counts))


def run_ids(ctx: Context, ends: Tensor, length: Scalar) -> Tensor:
    """For each of `length` rows, how many runs have ended before it. No end may be past them."""
    marks = ctx.store(bincount(ctx, ends, None, length + 1, dtype="int64"))
    return result(ctx, [length], "int64", ctx.store(scans.cumsum(ctx, marks, 0, dtype="int64")))


def take_bags(
    ctx: Context,
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    bags: Scalar,
    combine: scatters.Combine,
    scales: Tensor | None = None,
    skipped: int | None = None,
) -> Tensor:
    """Combines the rows of `table` at each of the first `bags` runs of `indices`.

    Each row is multiplied by its one of `scales`, and the row `skipped` counts in no bag. An empty
    bag gives zeros. A maximum passes over a NaN, unless that is in the bag's first row.
    """
    dtype, wide, (length,) = dtype_of(table), working_dtype(dtype_of(table)), indices.shape
    started = ctx.store(run_ids(ctx, starts, length))

    def bag(i: Scalar) -> Scalar:
        own = tirx.min(started(i) - 1, size(bags))  # one more bag takes what is left out
        return (
            own
            if skipped is None
            else tirx.Select(tirx.EQ(cast(indices(i), "int64"), size(skipped)), size(bags), own)
        )

    ids = ctx.store(compute([length], bag, "bag"))
    if combine == "maximum":
        nowhere = ctx.store(full(ctx, [bags + 1], length, dtype="int64"))
        positions = ctx.store(arange(ctx, length, dtype="int64"))
        firsts = ctx.store(scatters.put(ctx, nowhere, ids, positions, 0, "minimum"))

    def term(i: Scalar, j: Scalar) -> Scalar:
        value = cast(table(cast(indices(i), "int64"), j), wide)
        if combine == "maximum":
            is_ignored = tirx.all(isnan(value), firsts(ids(i)) < i)
            return tirx.Select(is_ignored, like(value, -math.inf), value)
        return value if scales is None else value * cast(scales(i), wide)

    terms = ctx.store(compute([length, table.shape[1]], term, "rows"))
    zeros = ctx.store(full(ctx, [bags + 1, table.shape[1]], 0, dtype=wide))
    totals = ctx.store(scatters.put(ctx, zeros, ids, terms, 0, combine, include_self=False))
    return result(ctx, [bags, table.shape[1]], dtype, totals)


def grouped_matmul(
    ctx: Context, x: Tensor, matrices: Tensor, ends: Tensor, *, dtype: str
) -> Tensor:
    """Each run of the rows of `x` times its own matrix. Rows after the last run give zeros."""
    (rows, inner), (groups, _, columns) = x.shape, matrices.shape
    ctx.require(same(inner, matrices.shape[1]), "operands with the same inner size")
    ctx.require(tirx.all(same(ends.shape[0], groups), groups > 0), "one end for each matrix")
    ids, wide = ctx.store(run_ids(ctx, ends, rows)), working_dtype(dtype)

    def product(i: Scalar, j: Scalar) -> Scalar:
        k, group = te.reduce_axis((size(0), inner), "k"), tirx.min(ids(i), groups - 1)
        return te.sum(cast(x(i, k), wide) * cast(matrices(group, k, j), wide), k)

    sums = compute([rows, columns], product, "products")
    zero = tirx.const(0, wide)
    return result(
        ctx, sums.shape, dtype, lambda i, j: tirx.Select(ids(i) < groups, sums(i, j), zero)
    )
