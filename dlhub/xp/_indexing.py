"""`x[key]` and `x[key] = value`, and the functions that gather and scatter."""

import functools
import math
import operator
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin

from dlhub._compiler.ops import creation, gathers, joins, scatters, views
from dlhub._compiler.ops.indexing import Pick
from dlhub._compiler.ops.shapes import Tensor
from dlhub._compiler.tracing.authors import Unsupported, running_line
from dlhub.xp import _dtypes
from dlhub.xp._array import Array, Link
from dlhub.xp._current import context
from dlhub.xp._dispatch import KEEP_THE_SHAPE, Dispatching, implements, lacking
from dlhub.xp._dtypes import BOOL, INT64, held
from dlhub.xp._numbers import Size, as_size, at_least, at_most, expression, is_surely, require
from dlhub.xp._operands import (
    as_array,
    as_shape,
    common_shape,
    is_traced,
    lengths,
    mismatch,
    stretched,
    writable,
)
from dlhub.xp._ufuncs import copyto, harmless, provided, where


class Span(NamedTuple):
    """The elements that a slice takes from an axis."""

    start: Size
    length: Size
    step: int


def span(key: slice, n: Size) -> Span:
    """Its length has a plain form, so that `x[1:]` and `x[:-1]` are seen to be equally long."""
    step = 1 if key.step is None else operator.index(key.step)
    start, stop = (None if end is None else as_size(end) for end in (key.start, key.stop))
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if step < 0:  # as a slice of the reversed axis
        start, stop = (None if end is None else -1 - end for end in (start, stop))
        mirror = span(slice(start, stop, -step), n)
        return Span(n - 1 - mirror.start, mirror.length, step)
    first = 0 if start is None else at_least(n + start, 0) if start < 0 else start
    last = n if stop is None else n + stop if stop < 0 else at_most(stop, n)
    return Span(first, (at_least(last - first, 0) + step - 1) // step, step)


def _position(index: Size, n: Size) -> Size:
    is_inside = n + index >= 0 if (from_end := bool(index < 0)) else index < n
    if is_inside is False:
        raise IndexError(f"index {index} is out of bounds for an axis of size {n}")
    require(is_inside, "an index inside its axis")
    return n + index if from_end else index


def _entries(x: Array, key: Any) -> list[Any]:
    """The key with an entry for each axis: a size, a slice or an array. A None adds an axis."""
    entries: list[Any] = []
    for each in key if isinstance(key, tuple) else (key,):
        entries += _read_entry(each)
    used = sum(_axes_used(each) for each in entries)
    dots = [i for i, each in enumerate(entries) if each is ...]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > x.ndim:
        raise IndexError(f"too many indices for an array of rank {x.ndim}: got {used}")
    at = dots[0] if dots else len(entries)
    if used == x.ndim and 0 < at < len(entries) - 1 and any(map(_is_array, entries)):
        raise Unsupported("it has a `...` for no axis among array indices", "Leave it out")
    entries[at : at + 1] = [slice(None)] * (x.ndim - used)
    return entries


def _read_entry(entry: Any) -> list[Any]:
    if entry is None or entry is ... or isinstance(entry, slice):
        return [entry]
    if isinstance(entry, bool | np.bool_):
        raise Unsupported("it indexes with a bool", "Index with None to add an axis")
    if not isinstance(entry, Array | np.ndarray | list | tuple | range):
        return [as_size(entry)]
    if not is_traced(entry):
        entry = np.asarray(entry, None if np.size(entry) else INT64)
        if entry.dtype == BOOL:
            return [_KnownMask(*pair) for pair in zip(entry.nonzero(), entry.shape, strict=True)]
    if (indices := as_array(entry)).dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return [indices]


class _KnownMask(NamedTuple):
    """One axis of a mask that is a constant."""

    indices: Any
    length: int


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Array | _KnownMask)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Array) and entry.dtype == BOOL


def _axes_used(entry: Any) -> int:
    return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1


def basic_view(x: Array, entries: list[Any]) -> Array:
    """The view for a key that has a size or a slice for each axis, and any Nones."""
    picks: list[Pick] = []
    sizes, is_dense, is_open = iter(x.shape), True, False
    for entry in entries:
        if entry is None:
            picks.append(None)
        elif isinstance(entry, slice):
            start, length, step = span(entry, n := next(sizes))
            picks.append((expression(start), expression(length), step))
            is_dense &= step == 1 and (not is_open or is_surely(length == n))
            is_open = True
        else:
            picks.append(expression(_position(entry, next(sizes))))
            is_dense &= not is_open
    read = functools.partial(views.picked, context(), picks=picks)
    write = functools.partial(joins.update_picked, context(), picks=picks)
    return x.view_by(Link(x, read, write, is_dense))


def _advanced(x: Array, entries: list[Any]) -> tuple[Array, list[Tensor | None]]:
    """A view for the slices of a key, and the integer arrays that then index that."""
    sizes, indices = iter(x.shape), list[Array | None]()
    for entry in entries:
        n = 1 if entry is None else next(sizes)
        if isinstance(entry, _KnownMask):
            if n != entry.length:
                raise IndexError(f"a mask of size {entry.length} can't index an axis of size {n}")
            entry = entry.indices
        indices.append(None if entry is None or isinstance(entry, slice) else as_array(entry))
    common_shape(indices)
    kept = [e if i is None else slice(None) for e, i in zip(entries, indices, strict=True)]
    return basic_view(x, kept), [None if each is None else each.tensor for each in indices]


class Masked(Dispatching, NDArrayOperatorsMixin):
    """`x[mask]`, whose length depends on the mask. So it can only be computed with, and assigned.

    `whole` has a value for every element, picked or not, and `mask` broadcasts to it.
    """

    def __init__(self, whole: Array, mask: Array, key: Tensor, trailing: int) -> None:
        self.whole, self.mask, self.key, self.trailing = whole, mask, key, trailing
        self.line = running_line()

    def spread(self, value: Any) -> Any:
        """An operand beside it, as something that broadcasts to `whole`."""
        if not isinstance(value, Masked):
            return value if np.ndim(value) <= self.trailing else self._refuse()
        is_alike = (value.whole.ndim, value.trailing) == (self.whole.ndim, self.trailing)
        return (
            value.whole if is_alike and context().are_alike(value.key, self.key) else self._refuse()
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        (out,) = named.pop("out", (None,))
        if method != "__call__" or named or ufunc.signature or not (out is None or out is self):
            self._refuse()
        whole = ufunc(*harmless(ufunc, [*map(self.spread, inputs)], self.mask))
        if out is None:
            return Masked(whole, self.mask, self.key, self.trailing)
        copyto(self.whole, whole)
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("the shape of x[mask] depends on the mask's values", KEEP_THE_SHAPE)

    __array_function__ = __array__ = __getattr__ = __getitem__ = __len__ = __bool__ = _refuse


def _masked(x: Array, entries: list[Any]) -> tuple[Array, Masked]:
    """The view for the rest of a key that has a mask, and what the mask picks of that."""
    (at, mask), *others = [(i, each) for i, each in enumerate(entries) if _is_array(each)]
    # An integer that a slice parts from the mask would move the picked axis to the front.
    picking = [i for i, each in enumerate(entries) if not isinstance(each, slice | None)]
    if others or picking[-1] - picking[0] >= len(picking):
        raise Unsupported("it indexes with a mask and with another index", "Index in two steps")
    view = basic_view(x, [*entries[:at], *[slice(None)] * mask.ndim, *entries[at + 1 :]])
    first = picking[0]
    if mask.shape != view.shape[first : first + mask.ndim]:
        raise mismatch("a mask must have the shape of the axes that it indexes", mask, x)
    trailing = view.ndim - first - mask.ndim
    return view, Masked(view.copy(), mask[(..., *[None] * trailing)], mask.tensor, trailing)


@implements(operator.getitem)
def _getitem(x: Array, key: Any) -> Any:
    entries = _entries(x, key)
    if any(map(_is_mask, entries)):
        return _masked(x, entries)[1]
    if any(map(_is_array, entries)):
        view, indices = _advanced(x, entries)
        read = functools.partial(gathers.index, context(), indices=indices)
        if not all(getattr(each, "is_scalar", False) for each in entries if _is_array(each)):
            return Array(read(view.tensor), x.dtype)
        # One of NumPy's integers, as argmax gives, indexes as Python's do.
        view = view.view_by(
            Link(view, read, lambda old, new: scatters.update_indexed(context(), old, indices, new))
        )
    else:
        view = basic_view(x, entries)
    has_dots = any(each is ... for each in (key if isinstance(key, tuple) else (key,)))
    return view if view.ndim or has_dots else Array(view.tensor, x.dtype)


@implements(operator.setitem)
def _setitem(x: Array, key: Any, value: Any) -> None:
    entries = _entries(x, key)
    if any(map(_is_mask, entries)):
        view, picked = _masked(x, entries)
        new = where(picked.mask, as_array(picked.spread(value), x.dtype), view)
        view.write(stretched(new, view))
    elif any(map(_is_array, entries)):
        _scatter(x, entries, as_array(value, x.dtype), None)
    else:
        view = basic_view(x, entries)
        view.write(stretched(as_array(value, x.dtype), view))


def _scatter(x: Array, entries: list[Any], values: Array, combine: scatters.Combine) -> None:
    view, indices = _advanced(x, entries)
    picked = Array(gathers.index(context(), view.tensor, indices), x.dtype)
    updates = stretched(values, picked)
    view.write(scatters.update_indexed(context(), view.tensor, indices, updates, combine))


def _at(combine: Any, a: Any, indices: Any, b: Any) -> None:
    """`ufunc.at`, which applies every update of an element that is indexed several times."""
    x, ufunc = writable(a), getattr(np, combine)
    entries = _entries(x, indices)
    if any(map(_is_mask, entries)) or not any(map(_is_array, entries)):
        x[indices] = ufunc(x[indices], b)
    elif _dtypes.can_cast(
        np.result_type(x, b) if np.isscalar(b) else as_array(b).dtype, x.dtype, "same_kind"
    ):
        _scatter(x, entries, as_array(b, x.dtype), combine)
    else:
        raise Unsupported(f"it updates an array of {x.dtype} by another kind", "Cast the values")


for _name in ("add", "multiply", "maximum", "minimum"):
    implements((getattr(np, _name), "at"))(functools.partial(_at, _name))
implements((np.subtract, "at"))(lambda a, indices, b: _at("add", a, indices, -b))


def positions(n: Size) -> Array:
    """`arange(n)`."""
    return Array(creation.arange(context(), expression(n), dtype="int64"), INT64)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    """The slices of an axis at `indices`, whose axes take its place."""
    x, ids = as_array(a).ravel() if axis is None else as_array(a), as_array(indices, None)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', got {mode!r}")
    if mode != "raise" or ids.dtype == BOOL:
        ids, n = as_array(ids, INT64), x.shape[axis]
        ids = ids % n if mode == "wrap" else ids.clip(0, n - 1) if mode == "clip" else ids
    return x[(*[slice(None)] * axis, ids.copy())]


def _along(x: Array, indices: Any, axis: int) -> tuple[Any, ...]:
    ids, axis = as_array(indices), normalize_axis_index(axis, x.ndim)
    if ids.ndim != x.ndim:
        raise mismatch("indices must have the rank of the array", ids, x)
    return tuple(
        ids if each == axis else positions(n)[(slice(None), *[None] * (x.ndim - 1 - each))]
        for each, n in enumerate(x.shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    """For each element of `indices`, the element of `arr` that it points to along `axis`."""
    x = as_array(arr).ravel() if axis is None else as_array(arr)
    return x[_along(x, indices, axis or 0)]


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    writable(arr)[_along(arr, indices, axis)] = values


@implements(np.put)
def _put(a: Any, ind: Any, v: Any) -> None:
    writable(a).flat[ind] = v


@implements(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    if np.ndim(values) and as_array(values).shape != a.shape:
        raise lacking("np.putmask with values that are repeated")
    copyto(a, values, "unsafe", as_array(mask).reshape(a.shape))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    x, value = writable(a), as_array(val, writable(a).dtype)
    if x.ndim != 2 or value.ndim > 1:
        raise lacking("np.fill_diagonal but for a matrix, and a number or a vector")
    rows = positions(x.shape[0])[:, None]
    value = take(value, rows, mode="wrap") if value.ndim else value
    x.write(where(rows == positions(x.shape[1]), value, x).tensor)


@implements(np.ix_)
def _ix(*args: Any) -> tuple[Any, ...]:
    return tuple(
        as_array(each)[(None,) * i + (slice(None),) + (None,) * (len(args) - 1 - i)]
        for i, each in enumerate(args)
    )


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    ids, sizes = as_array(indices), as_shape(shape)
    if _dtypes.is_float(ids.dtype):
        raise TypeError("np.unravel_index takes integers")
    message = "an index of np.unravel_index must lie inside the shape. Pass indices that fit"
    ids = provided((ids >= 0) & (ids < math.prod(sizes)), as_array(ids, INT64), message)
    return tuple(ids // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes))


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    message = "an index of np.ravel_multi_index must lie inside dims. Pass indices that fit"
    flat = as_array(0)
    for ids, n in zip(map(as_array, multi_index), as_shape(dims), strict=True):
        flat = np.add(flat * n, provided((ids >= 0) & (ids < n), ids, message), dtype=INT64)
    return flat


def segment_sum(data: Any, ids: Any, count: Size) -> Any:
    """Sums the rows of `data` by `ids` into `count` rows. An id out of range refuses the call."""
    rows, ids = as_array(data), as_array(ids)
    if ids.shape != rows.shape[: ids.ndim]:
        raise mismatch("segment_sum needs an id for each row", ids, rows)
    shape = lengths([as_size(count), *rows.shape[ids.ndim :]])
    totals = Array(creation.full(context(), shape, 0, dtype=held(rows.dtype)), rows.dtype)
    message = "an id of segment_sum must not be negative. Pass ids from 0 to below the count"
    _at("add", totals, provided(ids >= 0, ids, message), rows)
    return totals
