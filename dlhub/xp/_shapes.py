"""Functions that give a view: the same elements, in another shape or order."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dlhub._compiler.ops import elementwise, views
from dlhub._compiler.ops.shapes import Tensor, matching_runs
from dlhub.xp import _dtypes
from dlhub.xp._array import Array, Link
from dlhub.xp._current import context
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._numbers import Size, as_size, is_surely, require
from dlhub.xp._operands import (
    as_array,
    as_shape,
    axes_of,
    common_shape,
    lengths,
    loaded,
    make_static,
    stored,
)

_ALL = slice(None)

implements(np.shape)(lambda a: a.shape if isinstance(a, Array) else ())
implements(np.ndim)(lambda a: len(np.shape(a)))
implements(np.size)(lambda a, axis=None: math.prod(np.shape(a)) if axis is None else a.shape[axis])


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The key that applies `key` to one axis."""
    return (*[_ALL] * axis, key)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    """The same elements in row-major order. One length may be -1."""
    x, sizes = as_array(a), list(as_shape(shape))
    if order == "F":
        return reshape(x.T, sizes[::-1], copy=copy).T
    if order != "C":
        raise lacking(f"reshape with order={order!r}")
    unknown = [axis for axis, n in enumerate(sizes) if n < 0]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    for axis in unknown:
        sizes[axis] = _quotient(x.shape, sizes[:axis] + sizes[axis + 1 :])
    if (fits := math.prod(sizes) == x.size) is False:
        raise ValueError(f"cannot reshape {x.described()} into shape {shape}")
    for old, new in matching_runs(lengths(x.shape), lengths(sizes)):
        if min(len(x.shape[old]), len(sizes[new])) > 1:  # else each element would take divisions
            make_static(*(n for n in sizes[new] if not any(is_surely(n == m) for m in x.shape)))
    require(fits, f"a shape that holds every element of {x.described()}")
    read = functools.partial(views.reshape, context(), shape=lengths(sizes))
    link = Link(
        x,
        read,
        lambda old, new: views.reshape(context(), new, old.shape),
        is_dense=True,
        may_be_copy=not x.is_row_major and x.ndim > 1,
    )
    return x.view_by(link).copy() if copy else x.view_by(link)


def _quotient(shape: tuple[Size, ...], known: list[Size]) -> Size:
    """The length that -1 stands for, with the sizes that both shapes have cancelled."""
    if any(is_surely(n == 0) for n in known):
        raise ValueError("cannot reshape with an unknown dimension beside one of 0")
    left, divisor = list(shape), 1
    for n in known:
        if matches := [i for i, each in enumerate(left) if is_surely(each == n)]:
            del left[matches[0]]
        else:
            divisor *= n
    return math.prod(left) // operator.index(divisor)


@implements(np.ravel)
def _ravel(a: Any, order: str = "C") -> Any:
    if order not in ("C", "F"):
        raise lacking(f"ravel with order={order!r}")
    x = as_array(a).T if order == "F" else as_array(a)
    if x.is_row_major:
        return reshape(x, -1)
    read = functools.partial(views.reshape, context(), shape=lengths([x.size]))
    return x.view_by(Link(x, read, lambda _, new: new, may_be_copy=True))


@implements(np.ndarray.view)
def _view(x: Array, dtype: Any) -> Array:
    """A read-only view of the same bits as another number of that width."""
    new = _dtypes.checked(dtype)

    def read(tensor: Tensor) -> Tensor:
        bits = stored(Array(tensor, x.dtype))
        return loaded(elementwise.bitcast(context(), bits, new.name)).tensor

    return Array(read(x.tensor), new, Link(x, read, None))


def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    x = with_rank(as_array(a, None if dtype is None else _dtypes.checked(dtype)), 1)
    if not x.is_row_major:
        x = x.view_by(Link(x, lambda same: same, lambda _, new: new, may_be_copy=True))
        x.is_row_major = True
    return x


def as_strided(x: Array, shape: Any, strides: Any, *, writeable: bool = True) -> Any:
    """A read-only view, which must lie inside `x`."""
    sizes, steps = as_shape(shape), as_shape(strides)
    if len(x.strides) == 0 or len(sizes) != len(steps):
        raise ValueError("as_strided takes an array, and a stride for each axis")
    for step in steps:
        require(step >= 0, "strides that aren't negative")
        require(step % x.itemsize == 0, "strides of whole elements")
    named = {"shape": lengths(sizes), "strides": lengths([step // x.itemsize for step in steps])}
    return x.view_by(Link(x, functools.partial(views.as_strided, context(), **named), None))


@implements(np.transpose)
def permute_dims(a: Any, axes: Any = None) -> Any:
    """`a` with its axes in the given order, or else reversed."""
    x = as_array(a)
    order = axes_of(x, axes)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise ValueError("axes don't match array")
    back = [order.index(axis) for axis in range(x.ndim)]
    read = functools.partial(views.transpose, context(), axes=order)
    link = Link(x, read, lambda _, new: views.transpose(context(), new, back), back == sorted(back))
    return x.view_by(link)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return permute_dims(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    """`x` with its last two axes swapped."""
    return _swapaxes(as_array(x), -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    """`a` with some axes moved, and the others in their order."""
    x = as_array(a)
    moved = axes_of(x, source)
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(axes_of(x, destination), moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any = 0) -> Any:
    """`a` with new axes of length 1."""
    x = as_array(a)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    added = normalize_axis_tuple(axis, rank)
    return x[(*(None if each in added else _ALL for each in range(rank)), ...)]


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    """`a` without some axes of length 1."""
    x = as_array(a)
    dropped = [each for each in axes_of(x, axis) if x.shape[each] == 1]
    if axis is not None and len(dropped) != len(axes_of(x, axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return x[(*(0 if each in dropped else _ALL for each in range(x.ndim)), ...)]


def with_rank(a: Any, rank: int) -> Any:
    """With leading axes of length 1, up to this rank."""
    x = as_array(a)
    return x[(None,) * (rank - x.ndim)] if rank > x.ndim else x


implements(np.atleast_1d)(lambda a: with_rank(a, 1))
implements(np.atleast_2d)(lambda a: with_rank(a, 2))


@implements(np.atleast_3d)
def atleast_3d(a: Any) -> Any:
    x = as_array(a)
    return x if x.ndim > 2 else with_rank(x, 2)[..., None]


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    """`m` with some axes running backwards."""
    x = as_array(m)
    flipped = axes_of(x, axis)
    return x[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(x.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def _rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(m, axes)
    turned = flip(m, [(), second, (first, second), first][int(k) % 4])
    return _swapaxes(turned, first, second) if k % 2 else turned


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    """A read-only view of `array`, repeated along new leading axes and those of length 1."""
    x, sizes = as_array(array), as_shape(shape)
    pairs = zip(reversed(x.shape), reversed(sizes), strict=False)
    if x.ndim > len(sizes) or not all(is_surely(n == 1) or n == wanted for n, wanted in pairs):
        raise ValueError(f"cannot broadcast {x.described()} to shape {shape}")
    for n in sizes:
        require(n >= 0, "sizes that aren't negative")
    read = functools.partial(views.broadcast_to, context(), shape=lengths(sizes))
    return x.view_by(Link(x, read, None))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    """The arrays, each broadcast to the shape that they have together."""
    arrays = [as_array(each) for each in args]
    return tuple(broadcast_to(x, common_shape(arrays)) for x in arrays)


def broadcast_shapes(*shapes: Any) -> tuple[Size, ...]:
    """The shape that these broadcast to."""
    return common_shape([broadcast_to(0, shape) for shape in shapes])


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    """A grid for each vector, along whose own axis it runs."""
    axes = list(range(len(xi)))
    axes[:2] = axes[:2][:: {"xy": -1, "ij": 1}[indexing]]
    lines = [
        as_array(x).ravel()[tuple(_ALL if each == axis else None for each in range(len(xi)))]
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(x.copy() for x in (lines if sparse else broadcast_arrays(*lines)))


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """A read-only view of the elements at `i` along `axis1` and `i + offset` along `axis2`."""
    x = as_array(a)
    first, second = axes_of(x, (axis1, axis2))
    named: dict[str, Any] = {"offset": operator.index(offset), "axis1": first, "axis2": second}
    return x.view_by(Link(x, functools.partial(views.diagonal, context(), **named), None))


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for each, length in zip(axes, as_shape(window_shape), strict=True):
        read = functools.partial(
            views.sliding_windows, context(), axis=each, length=operator.index(length)
        )
        x = x.view_by(Link(x, read, None))
    return x


@implements(np.array_split)
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = normalize_axis_index(axis, ary.ndim)
    if isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections):
        ends = [0, *map(as_size, indices_or_sections), None]
    else:
        make_static(ary.shape[axis], indices_or_sections)
        length, longer = divmod(ary.shape[axis], indices_or_sections)
        ends = [i * length + min(i, longer) for i in range(indices_or_sections + 1)]
    return [ary[along(axis, slice(*pair))] for pair in itertools.pairwise(ends)]


@implements(np.split)
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = _array_split(ary, indices_or_sections, axis)
    is_count = not isinstance(indices_or_sections, list | tuple) and not np.ndim(
        indices_or_sections
    )
    if is_count and ary.shape[axis] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    return parts


implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections))
implements(np.hsplit)(
    lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1))
)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    """The slices of `x` along an axis."""
    return tuple(moveaxis(x, axis, 0))


implements(getattr(np, "unstack", None))(unstack)  # NumPy 2.0 has none
