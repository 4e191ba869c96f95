"""Functions that put a new array together from parts, or from repeats of one."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dlhub._compiler.ops import joins, views
from dlhub._compiler.tracing.authors import Unsupported
from dlhub.xp import _dtypes
from dlhub.xp._array import Array
from dlhub.xp._current import context
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._dtypes import BOOL, held
from dlhub.xp._indexing import positions, take
from dlhub.xp._numbers import Number, Size, as_size, expression, require
from dlhub.xp._operands import (
    as_array,
    as_operand,
    as_shape,
    common_dtype,
    converted,
    is_traced,
    lengths,
    mismatch,
)
from dlhub.xp._shapes import along, atleast_3d, broadcast_to, expand_dims, with_rank
from dlhub.xp._ufuncs import where


@implements(np.concatenate)
def concat(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> Any:
    """The arrays one after another along an axis. Their other axes must match."""
    parts = [as_array(each).ravel() if axis is None else as_array(each) for each in arrays]
    first, axis = parts[0], normalize_axis_index(axis or 0, parts[0].ndim)
    for x in parts:
        others = [(*each.shape[:axis], *each.shape[axis + 1 :]) for each in (first, x)]
        if x.ndim != first.ndim or others[0] != others[1]:
            raise mismatch(f"arrays that are joined may differ only along axis {axis}", first, x)
    dtype = common_dtype(*parts) if dtype is None else _dtypes.checked(dtype)
    tensors = [converted(x, dtype).tensor for x in parts]
    joined = joins.concatenate(context(), tensors, axis, dtype=held(dtype))
    return Array(joined, dtype, is_row_major=all(x.is_row_major for x in parts))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    """Arrays of one shape, along a new axis."""
    return concat([expand_dims(each, axis) for each in arrays], axis, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any) -> Any:
    return concat([with_rank(each, 2) for each in tup])


@implements(np.hstack)
def _hstack(tup: Any) -> Any:
    parts = [with_rank(each, 1) for each in tup]
    return concat(parts, min(parts[0].ndim - 1, 1))


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return concat([x if x.ndim > 1 else with_rank(x, 2).T for x in map(as_array, tup)], 1)


@implements(np.dstack)
def _dstack(tup: Any) -> Any:
    return concat(list(map(atleast_3d, tup)), 2)


@implements(np.block)
def _block(arrays: Any) -> Any:
    def depth(part: Any) -> int:
        return 1 + depth(part[0]) if isinstance(part, list) else 0

    def joined(part: Any, rank: int) -> Any:
        if not isinstance(part, list):
            return with_rank(part, rank)
        parts = [joined(each, rank) for each in part]
        rank = max(each.ndim for each in parts)
        return concat([with_rank(each, rank) for each in parts], -depth(part))

    return joined(arrays, depth(arrays))


def by_rows(parts: Any) -> Any:
    """`np.r_`, in which a Python number is weak."""
    return concat([with_rank(each, 1) for each in _in_one_dtype(parts)])


def by_columns(parts: Any) -> Any:
    """`np.c_`."""
    columns = [x if x.ndim > 1 else with_rank(x, 2).T for x in _in_one_dtype(parts)]
    return concat(columns, -1)


def _in_one_dtype(parts: Any) -> list[Array]:
    if any(isinstance(each, slice | str) for each in parts):
        raise lacking("np.r_ or np.c_ with a slice or a string")
    dtype = common_dtype(*map(as_operand, parts))
    return [as_array(each, dtype) for each in parts]


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    before, _, after, axis = _around(arr, obj, axis, "np.insert")
    shape = (*before.shape[:axis], *before.shape[axis + 1 :])
    if as_array(values).ndim > len(shape):
        raise lacking("np.insert of several slices")
    new = expand_dims(broadcast_to(as_array(values, before.dtype), shape), axis)
    return concat([before, new, after], axis)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    before, n, after, axis = _around(arr, obj, axis, "np.delete")
    require(obj < n, "an index inside its axis")
    return concat([before, after[along(axis, slice(1, None))]], axis)


def _around(a: Any, place: Any, axis: int | None, name: str) -> tuple[Array, Size, Array, int]:
    """What comes before one place on an axis, the axis's length, the rest, and the axis."""
    if not isinstance(place, int | np.integer | Number):
        raise lacking(f"{name} at anything but one int")
    x = as_array(a).ravel() if axis is None else as_array(a)
    n = x.shape[axis := normalize_axis_index(axis or 0, x.ndim)]
    for is_inside in (place >= -n, place <= n):
        require(is_inside, "an index inside its axis")
    return x[along(axis, slice(place))], n, x[along(axis, slice(place, None))], axis


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return concat([arr, values], axis)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    """`A` repeated whole, with a count for each of its last axes."""
    x, counts = as_array(A), as_shape(reps)
    for count in counts:
        require(count >= 0, "counts that aren't negative")
    counts = (*[1] * (x.ndim - len(counts)), *counts)
    return Array(views.tile(context(), x.tensor, lengths(counts)), x.dtype)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    """Each element of an axis, several times over. The counts may not be a traced array."""
    x = as_array(a).ravel() if axis is None else as_array(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if is_traced(repeats) and not isinstance(repeats, Number):
        raise Unsupported("the shape of np.repeat depends on its counts", "Give it an int")
    if np.ndim(repeats):
        return take(x, np.repeat(np.array(range(x.shape[axis]), int), repeats), axis)
    require((count := as_size(repeats)) >= 0, "a count that isn't negative")
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, n, count, *after))
    return spread.copy().reshape((*before, n * count, *after))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    """`a` with its elements moved along some axes, and those that fall off put at the start."""
    x = as_array(a)
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = as_shape(shift), normalize_axis_tuple(axis, x.ndim, None, True)
    count = max(len(shifts), len(axes))
    shifts, axes = (each * count if len(each) == 1 else each for each in (shifts, axes))
    for each, own in zip(shifts, axes, strict=True):
        x = Array(views.roll(context(), x.tensor, expression(each), own), x.dtype)
    return x


def _pairs(value: Any, rank: int) -> list[tuple[Any, Any]]:
    """A value for each end of each axis, from any of the forms that `np.pad` takes."""

    def listed(each: Any) -> list[Any]:
        is_sequence = isinstance(each, list | tuple) or np.ndim(each)
        return list(each) if is_sequence else [each]

    rows = listed(value)
    is_nested = isinstance(rows[0], list | tuple) or np.ndim(rows[0])
    rows = [listed(each) for each in rows] if is_nested else [rows]
    if len(rows) not in (1, rank) or any(len(row) > 2 for row in rows):
        raise ValueError(f"np.pad needs one pair, or a pair for each of {rank} axes")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


@implements(np.pad)
def _pad(array: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise lacking(f"np.pad with mode={mode!r}")
    x, values = array.copy(), _pairs(constant_values, array.ndim)
    for axis, pair in enumerate(_pairs(pad_width, x.ndim)):
        before, after = map(as_size, pair)
        require(before >= 0, "widths that aren't negative")
        require(after >= 0, "widths that aren't negative")
        if isinstance(before, int) and isinstance(after, int) and before == after == 0:
            continue
        if mode == "constant":
            x = _padded(x, axis, before, after, values[axis])
        else:
            ends = expression(before), expression(after)
            x = Array(views.extended(context(), x.tensor, axis, *ends, mode), x.dtype)
    return Array(x.tensor, x.dtype, is_row_major=array.is_row_major)


def _padded(x: Array, axis: int, before: Size, after: Size, values: tuple[Any, Any]) -> Any:
    widths = [(expression(before), expression(after)), *[(0, 0)] * (x.ndim - axis - 1)]
    if not is_traced(values) and values[0] == values[1]:
        value = np.asarray(values[0]).astype(x.dtype).astype(held(x.dtype)).item()
        return Array(joins.pad(context(), x.tensor, widths, value=value), x.dtype)
    padded = Array(joins.pad(context(), x.tensor, widths), x.dtype)
    i = positions(padded.shape[axis])[(slice(None), *[None] * (x.ndim - axis - 1))]
    first, last = (as_array(each, x.dtype) for each in values)
    return where(i < before, first, where(i < before + x.shape[axis], padded, last))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """The differences between neighbours along an axis, taken `n` times."""
    x = as_array(a)
    axis = normalize_axis_index(axis, x.ndim)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n and (prepend is not None or append is not None):
        slab = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [as_array(each) for each in (prepend, x, append) if each is not None]
        x = concat([each if each.ndim else broadcast_to(each, slab) for each in parts], axis)
    for _ in range(n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x
