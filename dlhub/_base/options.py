"""The options that conversions, kernels and libraries share, checked."""

import numbers
from dataclasses import dataclass

import numpy as np

from dlhub._base.aliases import Argument
from dlhub._base.dtypes import DType, scalar_of
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.limits import MAX_ALIGNMENT


@dataclass(frozen=True)
class Options:
    """The keyword options of a conversion, checked."""

    copy: bool | None = None
    readonly: bool = False
    contiguous: bool | None = None
    align: int | None = None
    narrow: bool = False
    dtype: DType | None = None
    in_container: bool = False  # `dtype` is then only for arrays of its own kind

    def spelled(self) -> dict[str, Argument]:
        """Those that aren't the defaults, as `convert` takes them."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not getattr(Options, name) and name != "in_container"
        }


def checked_options(
    copy: Argument = None,
    readonly: Argument = False,
    contiguous: Argument = None,
    align: Argument = None,
    narrow: Argument = False,
    dtype: Argument = None,
) -> Options:
    return Options(
        check_flag("copy", copy),
        bool(check_flag("readonly", readonly, optional=False)),
        check_flag("contiguous", contiguous),
        check_alignment(align),
        bool(check_flag("narrow", narrow, optional=False)),
        None if dtype is None else _element_type(DType(dtype)),
    )


def _element_type(dtype: DType) -> DType:
    if dtype.lanes > 1 and dtype.bits >= 8:  # lanes of under a byte are only a way of packing
        raise ArgumentError(
            f"dtype must be that of one number, got {dtype}. Pass '{scalar_of(dtype)}'"
        )
    return scalar_of(dtype)


def check_flag(name: str, value: Argument, *, optional: bool = True) -> bool | None:
    if value is None and optional:
        return None
    if isinstance(value, bool | np.bool_) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    choices = "True, False or None" if optional else "True or False"
    raise ArgumentError(f"{name} must be {choices}, got {type_name(value)}. Pass one of those")


def check_alignment(align: Argument, name: str = "align") -> int | None:
    if align is None:
        return None
    is_integer = isinstance(align, numbers.Integral) and not isinstance(align, bool)
    if not is_integer or not 0 < align <= MAX_ALIGNMENT or align & (align - 1):
        raise ArgumentError(
            f"{name} must be a power of two from 1 to {MAX_ALIGNMENT}, got "
            f"{align if is_integer else type_name(align)}. Pass a number of bytes, such as 64"
        )
    return int(align)
