"""From what a function is given to what an operator takes: tensors, dtypes, axes and shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dlhub._compiler.arithmetic.sealing import functions_in
from dlhub._compiler.ops import creation, elementwise, joins, scalars, views
from dlhub._compiler.ops.shapes import Tensor
from dlhub._compiler.tracing.authors import Unsupported
from dlhub.xp import _dtypes
from dlhub.xp._array import Array
from dlhub.xp._current import context
from dlhub.xp._dispatch import Dispatching
from dlhub.xp._dtypes import BOOL, DType, Type, held
from dlhub.xp._numbers import Number, Size, as_size, expression, is_number, is_surely, kind_of


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """A traced array as it is. A number, a NumPy array or a nested list becomes one."""
    if isinstance(value, Array):
        return value if dtype is None else converted(value, dtype)
    if isinstance(value, Number):
        own = np.dtype(kind_of(value))
        tensor = creation.full(context(), [], value.value, dtype=held(own))
        return as_array(Array(tensor, own), dtype)
    if isinstance(value, list | tuple) and is_traced(value):
        parts = [as_array(each, dtype) for each in value]
        if any(part.shape != parts[0].shape for part in parts):
            raise ValueError("the arrays in a list must have one shape")
        dtype = _dtypes.promoted([part.dtype for part in parts])
        rows = [converted(part, dtype)[None].tensor for part in parts]
        return Array(joins.concatenate(context(), rows, 0, dtype=held(dtype)), dtype)
    if getattr(value, "requires_grad", False):
        raise Unsupported("it reads a tensor that needs a gradient", "Pass it as an argument")
    return _constant(np.asarray(value, dtype))


def is_traced(value: Any) -> bool:
    """Whether it is a traced value, or a list that holds one."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, Dispatching)


def _constant(values: Any) -> Array:
    dtype = _dtypes.checked(values.dtype.newbyteorder("="))
    if not values.size:
        return Array(creation.full(context(), values.shape, 0, dtype=held(dtype)), dtype)
    return Array(creation.constant(context(), values, dtype=held(dtype)), dtype)


def converted(x: Array, dtype: DType) -> Array:
    """`x` in `dtype`, rounded to that even where it is held in float32."""
    if x.dtype == dtype:
        return x
    rounded = elementwise.astype(context(), x.tensor, dtype.name)
    return Array(elementwise.astype(context(), rounded, held(dtype)), dtype)


def loaded(tensor: Tensor) -> Array:
    """An array for a tensor of any dtype that lies in memory."""
    dtype = _dtypes.checked(str(tensor.dtype))
    widened = elementwise.astype(context(), tensor, _dtypes.held(dtype))
    return Array(widened, dtype, is_row_major=True)


def stored(x: Array, dtype: str | None = None) -> Tensor:
    """The tensor of `x` as memory holds it: in its own dtype, unless another is given."""
    return elementwise.astype(context(), x.tensor, dtype or x.dtype.name)


def as_operand(value: Any) -> Any:
    """An array, or a weak number."""
    return value if is_number(value) else as_array(value)


def type_of(operand: Any) -> Type:
    if isinstance(operand, Array):
        return operand.dtype
    return BOOL if (kind := kind_of(operand)) is bool else kind


def common_dtype(*operands: Any) -> DType:
    return _dtypes.promoted([type_of(each) for each in operands])


def lowered(operand: Any, dtype: DType) -> Any:
    """What an elementwise operator takes for an operand that joins `dtype`."""
    if isinstance(operand, Array):
        return operand.tensor
    if dtype.kind in "iu" and kind_of(operand) is int:
        limits, message = np.iinfo(dtype), f"a Python integer that {dtype} can hold"
        if isinstance(operand, int) and not limits.min <= operand <= limits.max:
            raise OverflowError(f"Python integer {operand} out of bounds for {dtype}")
        if isinstance(operand, Number) and dtype.itemsize < 8:
            context().require(expression(operand >= limits.min, "bool"), message)
            context().require(expression(operand <= limits.max, "bool"), message)
    elif isinstance(operand, int) and _dtypes.is_float(dtype):
        operand = float(operand)
    value = scalars.cast(operand.value if isinstance(operand, Number) else operand, held(dtype))
    if isinstance(operand, Number) and functions_in([value]):  # as in `d ** -0.5`: call it once
        return creation.full(context(), [], value, dtype=held(dtype))
    return value


def tensor_in(x: Array, dtype: DType) -> Tensor:
    """The tensor of `x` for arithmetic in `dtype`."""
    return elementwise.astype(context(), x.tensor, held(dtype))


def lengths(shape: Sequence[Size]) -> list[Any]:
    """A shape as operators take it."""
    return [expression(length) for length in shape]


def as_shape(shape: Any) -> tuple[Size, ...]:
    """One size, or a sequence of them."""
    is_sequence = isinstance(shape, list | tuple) or getattr(shape, "ndim", 0) > 0
    return tuple(map(as_size, shape if is_sequence else [shape]))


def axes_of(x: Array, axis: Any) -> tuple[int, ...]:
    """NumPy's `axis`, as axes that count from the start."""
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def joint_size(a: Size, b: Size) -> Size | None:
    """What two sizes broadcast to, or None. They become static if that varies with the call."""
    if is_surely(a == b) or is_surely(b == 1):
        return a
    if is_surely(a == 1):
        return b
    make_static(a, b)
    return None


def make_static(*sizes: Size) -> None:
    """Go on only if these are plain ints. Else the function is traced again, so that they are."""
    if symbolic := [each.value for each in sizes if isinstance(each, Number)]:
        context().make_static(*symbolic)


def mismatch(problem: str, a: Array, b: Array) -> Unsupported:
    make_static(*a.shape, *b.shape)  # so that the message has numbers
    return Unsupported(
        f"{problem}, got {a.described()} and {b.described()}", "Pass arrays whose shapes fit"
    )


def common_shape(operands: Sequence[Any], core: int = 0) -> tuple[Size, ...]:
    """The shape that the arrays among these broadcast to, but for their last `core` axes."""
    found: dict[int, tuple[Size, Array]] = {}
    for x in (each for each in operands if isinstance(each, Array)):
        for axis, length in enumerate(reversed(x.shape[: max(x.ndim - core, 0)])):
            known, other = found.setdefault(axis, (length, x))
            if (joint := joint_size(known, length)) is None:
                raise mismatch("sizes that broadcast together must be equal or 1", other, x)
            found[axis] = joint, other if joint is known else x
    return tuple(found[axis][0] for axis in reversed(range(len(found))))


def stretched(x: Array, like: Array) -> Tensor:
    """The tensor of `x`, broadcast to the shape of `like` as an assignment does it."""
    while x.ndim > like.ndim and x.shape[0] == 1:
        x = x[0, ...]
    if x.ndim > like.ndim or common_shape([like, x]) != like.shape:
        raise mismatch("a value must broadcast to what it is assigned to", x, like)
    return views.broadcast_to(context(), x.tensor, lengths(like.shape))


def writable(value: Any) -> Array:
    if not isinstance(value, Array):
        raise Unsupported(
            "it writes traced values to a NumPy array",
            "Make that array with np.zeros or dlhub.xp.asarray, or pass it as an argument",
        )
    return value
