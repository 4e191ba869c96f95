"""NumPy's promotion, with bfloat16 and float8 promoted as float16 is."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from dlhub._compiler.tir.dtypes import is_narrow_float, working_dtype
from dlhub._compiler.tracing.authors import Unsupported

DType: TypeAlias = np.dtype[Any]
Type: TypeAlias = DType | type
"""An operand's dtype, or `int` or `float` for a Python number, which is weak."""

BOOL, INT64, UINT64 = np.dtype("bool"), np.dtype("int64"), np.dtype("uint64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")


def checked(dtype: Any) -> DType:
    """Anything that names a dtype which a kernel can compute in."""
    found: DType = np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
    if not (found.kind in "biu" or is_float(found)) or found.itemsize > 8:
        raise Unsupported(
            f"a kernel can't compute in {found}", "Use bools, integers or real floats"
        )
    return found


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def held(dtype: DType) -> str:
    """The dtype of the te tensor behind an array. Floats of under 32 bits are held in float32."""
    return working_dtype(dtype.name)


def promoted(types: Sequence[Type]) -> DType:
    """`np.result_type`."""
    plain, half = _as_float16(types)
    found = np.result_type(*(each() if isinstance(each, type) else each for each in plain))
    return half if found == FLOAT16 else found


def resolved(ufunc: np.ufunc, types: Sequence[Type], dtype: Any = None) -> list[DType]:
    """The dtypes in which a ufunc takes its operands, and then that of its result."""
    plain, half = _as_float16([*types, *([] if dtype is None else [checked(dtype)])])
    named: dict[str, Any] = {}
    if dtype is not None:
        named["signature"] = (*[None] * len(types), plain.pop())
    found = ufunc.resolve_dtypes((*plain, None), **named)
    return [half if each == FLOAT16 else each for each in found]


def can_cast(source: DType, target: DType, casting: Any = "safe") -> bool:
    first, second = _as_float16([source, target])[0]
    return bool(np.can_cast(first, second, casting))


def _as_float16(types: Sequence[Type]) -> tuple[list[Any], DType]:
    """The types with float16 for each narrow float, and the dtype which that stands for."""
    narrow = {t for t in types if isinstance(t, np.dtype) and is_narrow_float(t.name)}
    plain = [FLOAT16 if each in narrow else each for each in types]
    return plain, FLOAT32 if len(narrow) > 1 else next(iter(narrow), FLOAT16)


def finfo(type: Any, /) -> Any:
    """The limits of a float dtype, or of an array's, as Python numbers."""
    found = ml_dtypes.finfo(_dtype_in(type))  # type: ignore[no-untyped-call]
    limits = {
        name: float(getattr(found, name)) for name in ("eps", "max", "min", "smallest_normal")
    }
    return SimpleNamespace(bits=found.bits, dtype=found.dtype, **limits)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_in(type))


def _dtype_in(thing: Any) -> DType:
    own = getattr(thing, "dtype", None)
    return own if isinstance(own, np.dtype) else checked(thing)
