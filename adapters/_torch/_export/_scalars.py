"""Single elements, with torch's dtypes and casts."""

import math
from typing import Any, TypeAlias

import torch
from tvm import te, tirx

Scalar: TypeAlias = Any
"""An expression of TVM's, or a Python number where a function says so."""


def dtype_of(value: Any) -> str:
    """The dtype of an expression or a te tensor, by the name that torch and TVM share."""
    return str(value.dtype if isinstance(value, te.Tensor) else value.ty)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def bits(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize) * 8


def working_dtype(dtype: str) -> str:
    """What one operation on `dtype` is computed in, before its result is rounded."""
    if dtype == "bool":
        return "int32"
    return "float32" if is_float(dtype) and bits(dtype) < 32 else dtype


def accumulator_dtype(dtype: str) -> str:
    """What a long sum is kept in. torch adds in pairs, and one float32 total would fall behind."""
    return "float64" if is_float(dtype) else "int64"


def cast(value: Scalar, dtype: str) -> Scalar:
    """An expression or a Python number as `dtype`."""
    if isinstance(value, bool | int | float):
        return _constant(value, dtype)
    source = dtype_of(value)
    if source == dtype:
        return value
    if isinstance(value, tirx.IntImm):
        return _constant(int(value.value), dtype)
    if is_float(source) and bits(source) < 32:
        return cast(tirx.Cast("float32", value), dtype)
    if dtype == "bool":
        return tirx.NE(value, like(value, 0))
    if is_float(dtype) and bits(dtype) < 32:
        return tirx.Cast(dtype, _saturated(cast(value, "float32"), dtype))
    if is_float(source) and not is_float(dtype) and bits(dtype) < 32:
        value = tirx.Cast("int64", value)  # so that it wraps around
    return tirx.Cast(dtype, value)


def widened(value: Scalar) -> Scalar:
    return cast(value, working_dtype(dtype_of(value)))


def _constant(value: float, dtype: str) -> Scalar:
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    number = exact.to(getattr(torch, dtype)).item()
    if not is_float(dtype):
        return tirx.const(number, dtype)
    return cast(tirx.const(number, working_dtype(dtype)), dtype)


def _saturated(value: Scalar, dtype: str) -> Scalar:
    """Some releases of torch give a float8's highest number for those beyond it, and not NaN."""
    highest = torch.tensor(math.inf).to(getattr(torch, dtype)).item()
    if not math.isfinite(highest):
        return value
    return tirx.Max(tirx.Min(value, like(value, highest)), like(value, -highest))


def like(value: Scalar, number: float) -> Scalar:
    """A number in the dtype of `value`. TVM would round a Python float to float32 first."""
    return tirx.const(number, dtype_of(value))


def extreme(dtype: str, *, highest: bool) -> Scalar:
    """The value that no other of a working dtype lies beyond."""
    if is_float(dtype):
        return tirx.const(math.inf if highest else -math.inf, dtype)
    limits = torch.iinfo(getattr(torch, dtype))
    return tirx.const(limits.max if highest else limits.min, dtype)


def is_nan(value: Scalar) -> Scalar:
    return tirx.isnan(value) if is_float(dtype_of(value)) else tirx.const(False, "bool")


def c_function(name: str, *operands: Scalar) -> Scalar:
    """A function of C's math library, which CUDA has too. TVM's own expansions lose digits."""
    dtype = dtype_of(operands[0])
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *operands)


def integer_bits(value: Scalar) -> Scalar:
    """A working float's bits, as the signed integer of its width."""
    return tirx.reinterpret(f"int{bits(dtype_of(value))}", value)
