"""Covariances, quantiles and histograms."""

import math
from typing import Any

import numpy as np

from dlhub._compiler.tracing.authors import Unsupported
from dlhub.xp._array import Array
from dlhub.xp._creation import linspace, ones_like
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._dtypes import FLOAT64, INT64, is_float
from dlhub.xp._indexing import segment_sum, take, take_along_axis
from dlhub.xp._joins import concat, diff
from dlhub.xp._numbers import Size, as_size, at_least, is_number, is_surely, require
from dlhub.xp._operands import as_array, as_operand, axes_of, common_dtype, converted
from dlhub.xp._reductions import all_, any_, max_, min_
from dlhub.xp._shapes import expand_dims, moveaxis, with_rank
from dlhub.xp._sorting import searchsorted, sort
from dlhub.xp._ufuncs import provided, where


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [as_array(each, FLOAT64) for each in (m, y) if each is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("np.cov takes vectors or matrices")
    # NumPy leaves a second operand of one row as it is.
    is_kept = [rowvar or x.ndim < 2 or (i and x.shape[0] == 1) for i, x in enumerate(parts)]
    rows = concat(
        [with_rank(x if kept else x.T, 2) for x, kept in zip(parts, is_kept, strict=True)]
    )
    centered = rows - rows.mean(1, keepdims=True)
    freedom = at_least(rows.shape[1] - as_size(int(not bias) if ddof is None else ddof), 0)
    return (centered @ centered.T / freedom).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    if not (covariances := _cov(x, y, rowvar)).ndim:
        return covariances / covariances
    deviations = np.sqrt(covariances.diagonal())
    return (covariances / deviations[:, None] / deviations).clip(-1, 1)


def _sorted_rows(x: Array, axis: Any) -> Any:
    """`x` with these axes joined into a last one, which is sorted."""
    axes = axes_of(x, axis)
    moved = moveaxis(x, axes, range(-len(axes), 0))
    kept = moved.shape[: x.ndim - len(axes)]
    require((n := math.prod(moved.shape[len(kept) :])) > 0, "at least one element")
    return sort(moved.reshape((*kept, n)))


@implements(np.median)
def _median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows = _sorted_rows(a, axis)
    n = rows.shape[-1]
    low, high = (take(rows, place, -1) for place in ((n - 1) // 2, n // 2))
    low, high = (low, high) if is_float(a.dtype) else (converted(e, FLOAT64) for e in (low, high))
    middle = where(n % 2 == 1, low, (low + high) / 2)
    middle = where(any_(rows != rows, -1), math.nan, middle)
    return expand_dims(middle, axes_of(a, axis)) if keepdims else middle


@implements(np.nanmedian)
def _nanmedian(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows = _sorted_rows(a if is_float(a.dtype) else converted(a, FLOAT64), axis)
    n = (rows == rows).sum(-1, keepdims=True)  # NaN comes last
    low, high = (take_along_axis(rows, place, -1) for place in ((n - 1) // 2, n // 2))
    middle = where(n % 2 == 1, low, (low + high) / 2)[..., 0]
    return expand_dims(middle, axes_of(a, axis)) if keepdims else middle[()]


@implements(np.quantile)
def _quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    if method != "linear":
        raise lacking(f"quantile with method={method!r}")
    x, share = as_array(a), as_array(q, FLOAT64)
    dtype = common_dtype(x, as_operand(q)) if is_float(x.dtype) else FLOAT64
    rows = converted(moveaxis(_sorted_rows(x, axis), -1, 0), dtype)
    is_inside, n = (share >= 0) & (share <= 1), rows.shape[0]
    place = provided(is_inside, share, "a quantile must be from 0 to 1. Pass such a one") * (n - 1)
    below = converted(np.floor(place), INT64).clip(0, n - 1)
    low, high = rows[below], rows[np.minimum(below + 1, n - 1)]
    weight = converted(place - below, dtype)[(..., *[None] * (rows.ndim - 1))]
    found = where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))
    found = where(any_(rows != rows, 0), math.nan, found)
    return expand_dims(found, [share.ndim + i for i in axes_of(x, axis)]) if keepdims else found


@implements(np.percentile)
def _percentile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    return _quantile(a, as_operand(q) / 100, axis, method=method, keepdims=keepdims)


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Size = 0) -> Any:
    ids, count = as_array(x), as_size(minlength)
    if is_surely(count == 0):
        raise Unsupported(
            "the shape of np.bincount depends on an array's values", "Give it minlength="
        )
    if ids.ndim != 1 or is_float(ids.dtype):
        raise ValueError("np.bincount takes a vector of integers")
    ids = converted(ids, INT64)
    message = "np.bincount's values must be from 0 to below minlength. Pass a larger minlength"
    terms = ones_like(ids) if weights is None else as_array(weights, FLOAT64)
    return segment_sum(terms, provided((ids >= 0) & (ids < count), ids, message), count)


def _in_order(edges: Array, name: str) -> Any:
    message = f"the bins of {name} must be in order. Sort them"
    return provided(all_(edges[:-1] <= edges[1:]), edges, message)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = as_array(bins)
    is_falling = any_(edges[:1] > edges[-1:])
    rising = _in_order(where(is_falling, edges[::-1], edges), "np.digitize")
    places = searchsorted(rising, x, "left" if right else "right")
    return where(is_falling, edges.shape[0] - places, places)


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str):
        raise Unsupported(
            f"the shape of bins={bins!r} depends on an array's values", "Give a count"
        )
    x = as_array(a).ravel()
    is_count = is_number(bins) or isinstance(bins, np.integer)
    edges = _even_edges(x, as_size(bins), range) if is_count else as_array(bins)
    edges = _in_order(edges, "np.histogram")
    require((count := edges.shape[0] - 1) > 0, "at least one bin")
    terms = ones_like(x, INT64) if weights is None else as_array(weights).ravel()
    ids = (searchsorted(edges, x, "right") - 1).clip(0, count - 1)
    totals = segment_sum(where((x >= edges[0]) & (x <= edges[-1]), terms, False), ids, count)
    return totals / converted(diff(edges), FLOAT64) / totals.sum() if density else totals, edges


def _even_edges(x: Array, count: Size, ends: Any) -> Any:
    low, high = (min_(x), max_(x)) if ends is None else map(as_operand, ends)
    dtype = common_dtype(x, low, high)
    dtype = dtype if is_float(dtype) else FLOAT64
    wide = dtype if ends is None else FLOAT64
    first, last = as_array(low, wide), as_array(high, wide)
    message = "the range of np.histogram must be finite. Give it range="
    margin = provided(
        np.isfinite(first) & np.isfinite(last), converted(first == last, wide), message
    )
    return converted(linspace(first - margin / 2, last + margin / 2, count + 1), dtype)
