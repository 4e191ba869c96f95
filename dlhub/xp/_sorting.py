"""Sorting and searching. Every sort is stable, and puts NaN last."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dlhub._compiler.ops import sorts
from dlhub.xp._array import Array
from dlhub.xp._control import stop_gradient
from dlhub.xp._current import context
from dlhub.xp._dispatch import implements
from dlhub.xp._dtypes import INT64, UINT64, held, is_float
from dlhub.xp._indexing import take, take_along_axis
from dlhub.xp._operands import as_array, common_dtype, converted
from dlhub.xp._reductions import count_nonzero
from dlhub.xp._ufuncs import where


@implements(np.argsort)
def argsort(
    a: Any, axis: int | None = -1, kind: Any = None, *, descending: bool = False, stable: Any = None
) -> Any:
    """The indices that sort an axis."""
    x = as_array(a).ravel() if axis is None else as_array(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    # The operator's keys are signed, and are a float's bits, which have no derivative.
    keys = converted(x ^ 2**63, INT64) if x.dtype == UINT64 else stop_gradient(x)
    return Array(sorts.sort(context(), keys.tensor, axis, descending=descending)[1], INT64)


@implements(np.sort)
def sort(
    a: Any, axis: int | None = -1, kind: Any = None, *, descending: bool = False, stable: Any = None
) -> Any:
    """`a` with an axis sorted."""
    return take_along_axis(a, argsort(a, axis, descending=descending), axis)


# A sorted axis is partitioned at every place.
implements(np.partition)(lambda a, kth, axis=-1: sort(a, axis))
implements(np.argpartition)(lambda a, kth, axis=-1: argsort(a, axis))


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """Where each element of `v` belongs in the sorted vector `a`."""
    edges, x = as_array(a) if sorter is None else take(a, sorter), as_array(v)
    if edges.ndim != 1:
        raise ValueError("searchsorted searches a vector")
    dtype, right = common_dtype(edges, x), {"left": False, "right": True}[side]
    if not is_float(dtype):
        found = sorts.searchsorted(
            context(), edges.tensor, x.tensor, right=right, dtype=held(dtype)
        )
        return Array(found, INT64)
    # The operator has no order for NaN, which NumPy puts after infinity.
    numbers, plain = count_nonzero(edges == edges), where(edges != edges, math.inf, edges)
    found = sorts.searchsorted(context(), plain.tensor, x.tensor, right=right, dtype=held(dtype))
    places = np.minimum(Array(found, INT64), numbers)
    return where(x != x, edges.shape[0] if right else numbers, places)
