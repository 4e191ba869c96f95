"""Changing an array's dtype. A cast rounds as NumPy does, and repacks in the same pass."""

import enum
from typing import Any

import ml_dtypes
import numpy as np

from dlhub import _native
from dlhub._arrays.framework import Framework
from dlhub._arrays.layouts import unfold_lanes
from dlhub._arrays.memory import allocate, copy_into, duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag
from dlhub._base.devices import CPU, Device
from dlhub._base.dtypes import BCOMPLEX, BOOL, COMPLEX, HANDLE, INT, UINT, DType, encode_dtype
from dlhub._base.errors import ExchangeError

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
    source = _for_numpy(source, scope)
    fits = _native.fits(source, encode_dtype(dtype))
    if fits is None and source.nbytes:
        values, limits = _as_ndarray(source), ml_dtypes.iinfo(str(dtype))  # type: ignore[no-untyped-call]
        fits = limits.min <= int(values.min()) and int(values.max()) <= limits.max
    if fits is False:
        raise _overflow(source, dtype, remedy)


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
    destination: View, source: View, scope: StreamScope, remedy: str = CAST_FAILS
) -> None:
    """`copy_into`, as the destination's dtype. Device arrays are cast on the host.

    After the refusal of an integer that doesn't fit, the destination holds garbage.
    """
    source, dtype = _for_numpy(source, scope), destination.dtype
    if destination.device != CPU or (dtype.bits < 8 and not has_flag(destination, Flag.PADDED)):
        cast = cast_copy(source, dtype, CPU, Needs(padded=True), scope, None, remedy)
        if not destination.contiguous:
            cast = duplicate(cast, destination.device, Needs(), scope)
        copy_into(destination, cast, scope)
    elif (fits := _native.cast(destination, source)) is None:
        check_fit(source, dtype, scope, remedy)
        to, values = _as_ndarray(destination), _as_ndarray(source)
        if not np.can_cast(values.dtype, to.dtype, "unsafe"):  # some pairs of ml_dtypes
            values = values.astype(np.float64)
        with np.errstate(all="ignore"):
            np.copyto(to, values, casting="unsafe")
    elif not fits:
        raise _overflow(source, dtype, remedy)


def _for_numpy(view: View, scope: StreamScope) -> View:
    """Its values on the host, one to a byte if they are smaller."""
    view = unfold_lanes(view)
    if view.device != CPU or (view.dtype.bits < 8 and not has_flag(view, Flag.PADDED)):
        return duplicate(view, CPU, Needs(padded=True), scope)
    return view


def _as_ndarray(view: View) -> np.ndarray[Any, Any]:
    array: np.ndarray[Any, Any] = framework_named("numpy").adapter.wrap(view)
    return array


def _overflow(source: View, dtype: DType, remedy: str) -> ExchangeError:
    return ExchangeError(f"has {source.dtype} values that don't fit {dtype}{remedy}")
