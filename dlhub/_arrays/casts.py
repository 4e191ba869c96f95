"""Changing an array's dtype. A cast rounds as NumPy does, and repacks in the same pass."""

import enum
from typing import Any

import numpy as np

from dlhub._arrays.cast_code import integer_range
from dlhub._arrays.device_casts import cast_on_device, fits_on_device
from dlhub._arrays.framework import Framework
from dlhub._arrays.layouts import unfold_lanes
from dlhub._arrays.memory import allocate, copy_into, duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.numpy_casts import cast_values
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag
from dlhub._base.devices import CPU, Device
from dlhub._base.dtypes import BCOMPLEX, BOOL, COMPLEX, HANDLE, INT, UINT, DType, encode_dtype
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native

# The ways to end the refusal of an integer that doesn't fit.
CAST_FAILS = ". Choose a wider dtype, or clip the values first"
NARROWING_FAILS = ", so narrow=True can't help. Enable the target's 64-bit types"


class Kind(enum.IntEnum):
    """The kinds of number. Each can hold those before it."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


_KINDS = {
    BOOL: Kind.BOOL,
    INT: Kind.INTEGER,
    UINT: Kind.INTEGER,
    HANDLE: Kind.INTEGER,
    COMPLEX: Kind.COMPLEX,
    BCOMPLEX: Kind.COMPLEX,
}
_LOWERING = {
    Kind.INTEGER: "Compare it with zero",
    Kind.FLOAT: "Round it",
    Kind.COMPLEX: "Take its real part",
}


def kind_of(dtype: DType) -> Kind:
    return _KINDS.get(dtype.code, Kind.FLOAT)


def check_cast(given: DType, wanted: DType) -> None:
    """Refuse a cast between two scalar dtypes that no values would make right."""
    if kind_of(wanted) < kind_of(given):
        raise ExchangeError(
            f"is {given}, and a cast to {wanted}, a lower kind, would lose part of each value. "
            f"{_LOWERING[kind_of(given)]} in its own framework first"
        )
    for dtype in (given, wanted):
        if not framework_named("numpy").adapter.supports(dtype):
            raise ExchangeError(
                f"can't be cast from {given} to {wanted}, since NumPy has no {dtype}. "
                "Cast it in its own framework first"
            )


def check_fit(source: View, dtype: DType, scope: StreamScope, remedy: str = CAST_FAILS) -> None:
    """Refuse integers that `dtype` can't hold, for a caller that must know before it writes."""
    if kind_of(dtype) is not Kind.INTEGER:
        return
    source = unfold_lanes(source)
    if not (fits_on_device if source.device.type == "cuda" else _fits)(source, dtype, scope):
        raise _overflow(source, dtype, remedy)


def _fits(source: View, dtype: DType, scope: StreamScope) -> bool:
    source = _for_numpy(source, scope)
    fits = _native.fits(source, encode_dtype(dtype))
    if fits is None and source.nbytes:
        values, (low, high) = _as_ndarray(source), integer_range(dtype)
        fits = low <= int(values.min()) and int(values.max()) <= high
    return fits is not False


def cast_copy(
    source: View,
    dtype: DType,
    device: Device,
    needs: Needs,
    scope: StreamScope,
    framework: Framework | None = None,
    remedy: str = CAST_FAILS,
) -> View:
    """`duplicate`, as the scalar `dtype`. Lanes become an axis."""
    copy = allocate(unfold_lanes(source).shape, dtype, device, needs, scope, framework)
    cast_into(copy, source, scope, remedy)
    return copy


def cast_into(
    destination: View,
    source: View,
    scope: StreamScope,
    remedy: str = CAST_FAILS,
    *,
    is_checked: bool = False,
) -> None:
    """`copy_into`, as the destination's dtype. It `is_checked` if it has passed `check_fit`.

    After the refusal of an integer that doesn't fit, the destination holds garbage.
    """
    source, dtype = unfold_lanes(source), destination.dtype
    if source.device.type == destination.device.type == "cuda":
        if not cast_on_device(destination, source, scope, checks=not is_checked):
            raise _overflow(source, dtype, remedy)
        return
    source = _for_numpy(source, scope)
    if destination.device != CPU or (dtype.bits < 8 and not has_flag(destination, Flag.PADDED)):
        cast = cast_copy(source, dtype, CPU, Needs(padded=True), scope, None, remedy)
        if not destination.contiguous:
            cast = duplicate(cast, destination.device, Needs(), scope)
        copy_into(destination, cast, scope)
    elif (fits := _native.cast(destination, source)) is None:
        check_fit(source, dtype, scope, remedy)
        cast_values(_as_ndarray(destination), _as_ndarray(source))
    elif not fits:
        raise _overflow(source, dtype, remedy)


def _for_numpy(view: View, scope: StreamScope) -> View:
    """Its values on the host, one to a byte if they are smaller."""
    if view.device != CPU or (view.dtype.bits < 8 and not has_flag(view, Flag.PADDED)):
        return duplicate(view, CPU, Needs(padded=True), scope)
    return view


def _as_ndarray(view: View) -> np.ndarray[Any, Any]:
    array: np.ndarray[Any, Any] = framework_named("numpy").adapter.wrap(view)
    return array


def _overflow(source: View, dtype: DType, remedy: str) -> ExchangeError:
    return ExchangeError(f"has {source.dtype} values that don't fit {dtype}{remedy}")
