"""Other descriptions of the same memory, and whether two descriptions overlap."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from dlhub._arrays.view import Shape, View, byte_span, item_bits, may_overlap_itself, redescribe
from dlhub._base.dtypes import DType, scalar_of

# Deciding overlap is NP-hard; past this much work it is assumed.
_OVERLAP_WORK = 100_000
_MAX_ENUMERATED = 1 << 20


def unfold_lanes(view: View) -> View:
    """A vector's lanes as a trailing axis."""
    lanes = view.dtype.lanes
    if lanes == 1:
        return view
    strides = (*(stride * lanes for stride in view.strides), 1)
    return redescribe(
        view, shape=(*view.shape, lanes), strides=strides, dtype=scalar_of(view.dtype)
    )


def unfolded_shape(shape: Shape, dtype: DType) -> Shape:
    """The shape in single numbers. See `regrouped`."""
    return regrouped(shape, dtype, scalar_of(dtype)) or ()


def regrouped(shape: Shape, dtype: DType, wanted: DType) -> Shape | None:
    """The shape of the same elements in `wanted`'s lanes, or None if they can't be so grouped.

    Lanes of under a byte are a way of packing, so they run along the last axis. Wider ones are an
    axis of their own.
    """
    if dtype == wanted:
        return shape
    if scalar_of(dtype) != scalar_of(wanted):
        return None
    if dtype.bits < 8:
        groups, rest = divmod(math.prod(shape[-1:]) * dtype.lanes, wanted.lanes)
        return None if rest else (*shape[:-1], groups)
    if dtype.lanes > 1:
        shape = (*shape, dtype.lanes)
    if wanted.lanes == 1:
        return shape
    return shape[:-1] if shape[-1:] == (wanted.lanes,) else None


def identity(view: View | None) -> object:
    """Equal for views of the very same elements."""
    return view and (view.data_ptr, view.shape, view.strides, view.dtype, view.device)


def overlap(a: View, b: View) -> bool:
    (a_low, a_high), (b_low, b_high) = byte_span(a), byte_span(b)
    if a.device != b.device or a_low >= b_high or b_low >= a_high:
        return False
    if item_bits(a) % 8 or item_bits(b) % 8:
        return True
    try:
        return bool(np.shares_memory(_outline(a), _outline(b), _OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    if not may_overlap_itself(view):
        return False
    if math.prod(view.shape) > _MAX_ENUMERATED:
        return True
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(view.shape, view.strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < len(offsets)


def _outline(view: View) -> np.ndarray[Any, Any]:
    """An array at `view`'s addresses. It is never read, so they may be a device's."""
    item = item_bits(view) // 8
    interface = {
        "version": 3,
        "data": (view.data_ptr, True),
        "shape": view.shape,
        "strides": tuple(stride * item for stride in view.strides),
        "typestr": f"|V{item}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
