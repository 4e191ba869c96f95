"""Scalar arguments: each must be of its parameter's kind and within its range."""

import math
import numbers

import ml_dtypes
import numpy as np

from dlhub._base.dtypes import BOOL, INT, UINT, DType
from dlhub._base.errors import ArgumentError, type_name

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = {
    name: float(ml_dtypes.finfo(name).max)  # type: ignore[no-untyped-call]
    for name in ("float16", "bfloat16", "float32", "float64")
}

SCALAR_TYPES: dict[DType, tuple[float, float]] = {
    DType("bool"): (0, 1),
    **{DType(name): (np.iinfo(name).min, np.iinfo(name).max) for name in _INTEGERS},
    **{DType(name): (-highest, highest) for name, highest in _FLOATS.items()},
}
"""The lowest and highest finite value of each type that a scalar parameter may have."""


def checked_scalar(subject: str, dtype: DType, value: object) -> bool | int | float:
    """`value` as the Python number that is passed for `dtype`."""
    if isinstance(value, np.generic):
        value = value.item()
    if dtype.code == BOOL:
        if isinstance(value, bool):
            return value
        raise _wrong_kind(subject, dtype, value, "True or False")
    is_integer = dtype.code in (INT, UINT)
    kind = numbers.Integral if is_integer else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise _wrong_kind(subject, dtype, value, "an int" if is_integer else "a float")
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    lowest, highest = SCALAR_TYPES[dtype]
    if lowest <= number <= highest or (isinstance(number, float) and not math.isfinite(number)):
        return number if is_integer else float(number)
    raise ArgumentError(
        f"{subject} must be {dtype}, from {lowest} to {highest}, got a number "
        f"{'below' if number < lowest else 'above'} that range. "
        "Pass one within it, or give the kernel a wider parameter"
    )


def _wrong_kind(subject: str, dtype: DType, value: object, wanted: str) -> ArgumentError:
    return ArgumentError(
        f"{subject} must be a scalar of type {dtype}, got {type_name(value)}. "
        f"A call converts no scalar, so pass {wanted}"
    )
