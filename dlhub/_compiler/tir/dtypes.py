"""Small questions about TVM's names for dtypes, which may have lanes, as "float32x8" does."""

import functools
import re

import tvm_ffi

INDEX_TYPES = ("int32", "int64")


@functools.cache
def element_of(dtype: str) -> str:
    """The dtype of one lane."""
    return re.sub(r"x(vscalex)?\d+$", "", dtype)


def with_element(dtype: str, element: str) -> str:
    """As many lanes of `element` as `dtype` has."""
    return element + dtype.removeprefix(element_of(dtype))


def bits_of(dtype: str) -> int:
    """The width of one lane."""
    return int(tvm_ffi.dtype(dtype).bits)


def lanes_of(dtype: str) -> int:
    return int(tvm_ffi.dtype(dtype).lanes)


def limits(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    bits = 1 if dtype == "bool" else bits_of(dtype)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype[0] == "i" else (0, 2**bits - 1)


def is_narrow_float(dtype: str) -> bool:
    """Whether it is a half type or a smaller float."""
    return "float" in dtype and element_of(dtype) not in ("float32", "float64")


def working_dtype(dtype: str) -> str:
    """What a value is computed in: float32 for the floats that are narrower."""
    return with_element(dtype, "float32") if is_narrow_float(dtype) else dtype
