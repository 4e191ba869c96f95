"""Arrays that are made from sizes and numbers. The sizes stay symbolic."""

import math
from typing import Any

import numpy as np

from dlhub._compiler.ops import creation
from dlhub.xp import _dtypes
from dlhub.xp._array import Array
from dlhub.xp._current import context
from dlhub.xp._dispatch import implements
from dlhub.xp._dtypes import BOOL, FLOAT64, INT64, held
from dlhub.xp._indexing import positions
from dlhub.xp._numbers import Size, as_size, at_least, require
from dlhub.xp._operands import as_array, as_shape, converted, lengths, stretched
from dlhub.xp._shapes import with_rank
from dlhub.xp._ufuncs import where


def asarray(
    obj: Any, /, dtype: Any = None, *, device: None = None, copy: bool | None = None
) -> Any:
    """A number, a NumPy array or a nested list as a traced array."""
    x = as_array(obj, None if dtype is None else _dtypes.checked(dtype))
    if x is obj and not copy:
        return x
    if copy is False:
        raise ValueError("it can't make this array without a copy")
    return x.copy() if not isinstance(obj, Array) or obj.is_row_major else Array(x.tensor, x.dtype)


def from_dlpack(x: Any, /, *, device: None = None, copy: bool | None = None) -> Any:
    """A traced array as it is. Any other array on the host becomes a constant."""
    return asarray(x, copy=copy) if isinstance(x, Array) else asarray(np.from_dlpack(x))


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Any:
    return with_rank(asarray(object, dtype, copy=copy), ndmin)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: None = None) -> Any:
    """An array that holds `fill_value` everywhere."""
    value = as_array(fill_value, None if dtype is None else _dtypes.checked(dtype))
    sizes = as_shape(shape)
    for n in sizes:
        require(n >= 0, "sizes that aren't negative")
    blank = Array(creation.full(context(), lengths(sizes), 0, dtype=held(value.dtype)), value.dtype)
    return Array(stretched(value, blank), value.dtype, is_row_major=True)


def zeros(shape: Any, dtype: Any = None, *, device: None = None) -> Any:
    """An array of zeros. It also serves as `empty`."""
    return full(shape, 0, FLOAT64 if dtype is None else dtype)


def ones(shape: Any, dtype: Any = None, *, device: None = None) -> Any:
    """An array of ones."""
    return full(shape, 1, FLOAT64 if dtype is None else dtype)


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: None = None
) -> Any:
    """As `full`, with the shape and the dtype of `a`."""
    x = as_array(a)
    made = full(
        x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )
    return made if x.is_row_major else Array(made.tensor, made.dtype)


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None, device: None = None) -> Any:
    """As `zeros`, with the shape and the dtype of `a`. It also serves as `empty_like`."""
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None, device: None = None) -> Any:
    """As `ones`, with the shape and the dtype of `a`."""
    return full_like(a, 1, dtype, shape=shape)


@implements(np.copy)
def _copy(a: Any) -> Any:
    return array(a)


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: None = None
) -> Any:
    """The numbers from `start` up to `stop`, `step` apart."""
    start, stop = (0, start) if stop is None else (start, stop)
    own = _dtypes.promoted([INT64, *(as_array(each).dtype for each in (start, stop, step))])
    dtype = own if dtype is None else _dtypes.checked(dtype)
    if _dtypes.is_float(own):
        length = max(math.ceil((stop - start) / step), 0)
    else:
        start, stop, step = as_size(start), as_size(stop), int(step)
        length = at_least(
            -((start - stop) // step) if step < 0 else (stop - start + step - 1) // step, 0
        )
    if not (_dtypes.is_float(own) or _dtypes.is_float(dtype)):
        return converted(positions(length) * step + start, dtype)
    # NumPy takes the step from the first two elements, as they are rounded.
    first, second = as_array(start, dtype), as_array(start + step, dtype)
    return converted(first + converted(positions(length), dtype) * (second - first), dtype)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Size = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: None = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`."""
    own = (as_array(start * 1.0 + stop * 1.0)).dtype
    first, last, num = as_array(start, own), as_array(stop, own), as_size(num)
    require(num >= 0, "a count that isn't negative")
    i = positions(num)[(slice(None), *[None] * max(first.ndim, last.ndim))]
    steps = at_least(num - endpoint, 1)
    values = converted(i, own) * ((last - first) / steps) + first
    values = where(i == steps, last, values) if endpoint else values
    dtype = own if dtype is None else _dtypes.checked(dtype)
    return converted(values if _dtypes.is_float(dtype) else np.floor(values), dtype)


def _offsets(rows: Size, columns: Size | None) -> Any:
    """How far above the diagonal each element of a matrix lies."""
    rows, columns = as_shape([rows, rows if columns is None else columns])
    require(rows >= 0, "sizes that aren't negative")
    require(columns >= 0, "sizes that aren't negative")
    return positions(columns) - positions(rows)[:, None]


def eye(N: Size, M: Size = None, k: Size = 0, dtype: Any = None, *, device: None = None) -> Any:
    """A matrix with ones on its `k`th diagonal."""
    return asarray(_offsets(N, M) == k, FLOAT64 if dtype is None else dtype).copy()


def identity(n: Size, dtype: Any = None) -> Any:
    return eye(n, dtype=dtype)


def tri(N: Size, M: Size = None, k: Size = 0, dtype: Any = FLOAT64) -> Any:
    return asarray(_offsets(N, M) <= k, dtype).copy()


@implements(np.tril)
def tril(m: Any, k: Size = 0) -> Any:
    """`m` with zeros above its `k`th diagonal."""
    x = as_array(m)
    return where(_offsets(x.shape[-2:][0], x.shape[-1]) <= k, x, zeros((), x.dtype))


@implements(np.triu)
def triu(m: Any, k: Size = 0) -> Any:
    """`m` with zeros below its `k`th diagonal."""
    x = as_array(m)
    return where(_offsets(x.shape[-2:][0], x.shape[-1]) >= k, x, zeros((), x.dtype))


@implements(np.diag)
def _diag(v: Array, k: int = 0) -> Any:
    if v.ndim == 2:
        return v.diagonal(k)
    if v.ndim != 1:
        raise ValueError("np.diag takes a vector or a matrix")
    padded: Any = np.pad(v, (max(k, 0), max(-k, 0)))
    return where(eye(padded.shape[0], k=k, dtype=BOOL), padded, zeros((), v.dtype))


implements(np.diagflat)(lambda v, k=0: _diag(v.ravel(), k))
implements(np.diag_indices_from)(lambda arr: (positions(arr.shape[0]),) * arr.ndim)
implements(np.triu_indices_from)(lambda arr, k=0: np.triu_indices(len(arr), k, len(arr.T)))
implements(np.tril_indices_from)(lambda arr, k=0: np.tril_indices(len(arr), k, len(arr.T)))
