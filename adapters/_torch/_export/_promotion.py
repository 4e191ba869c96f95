"""torch's dtypes: what it promotes operands to, and where it rounds in its own way."""

import functools
import math
from typing import Any

import torch

from dlhub._compiler.ops.arithmetic import maximum, minimum
from dlhub._compiler.ops.scalars import Scalar, cast, dtype_of, is_float, like
from dlhub._compiler.ops.shapes import is_tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def common_dtype(a: Any, b: Any) -> str:
    """What torch promotes two tensors or scalars to."""

    def example(operand: Any) -> Any:
        if is_tensor(operand):
            dtype = getattr(torch, dtype_of(operand))
            return torch.empty((1,) * min(operand.ndim, 1), dtype=dtype)
        if isinstance(operand, bool | int | float):
            return operand
        return 1.0 if is_float(dtype_of(operand)) else dtype_of(operand) == "bool" or 1

    return dtype_name(torch.result_type(example(a), example(b)))


def torch_cast(value: Scalar, dtype: str) -> Scalar:
    """Some releases of torch give a float8's highest number for those beyond it, and not NaN."""
    if not dtype.startswith("float8") or not math.isfinite(highest := _infinity_as(dtype)):
        return cast(value, dtype)
    if isinstance(value, int | float):
        return cast(min(max(value, -highest), highest), dtype)
    if dtype_of(value) == dtype:
        return value
    wide = cast(value, "float32")
    return cast(maximum(minimum(wide, like(wide, highest)), like(wide, -highest)), dtype)


@functools.cache
def _infinity_as(dtype: str) -> float:
    return torch.tensor(math.inf).to(getattr(torch, dtype)).item()
