"""Objects that offer only NumPy's `__array__`: the columns and tables of pandas and its kin."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dlhub._arrays.adapter import StreamSource
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.registry import framework_named
from dlhub._arrays.view import View
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType, encode_dtype
from dlhub._base.errors import ExchangeError, type_name
from dlhub._base.extension import _native

_Values: TypeAlias = np.ndarray[Any, Any]


def read_values(value: Array, stream: StreamSource) -> View | CopyOnlyArray:
    """Its memory where it has one block of it, and else the way to a copy."""
    reader, columns = framework_named("numpy").reader, _columns_of(value)
    if any(map(_has_missing_values, columns or [value])):
        raise ExchangeError(
            "has missing values, and DLPack can't carry a mask. Fill or drop the nulls first"
        )
    chunks = value.chunks if hasattr(type(value), "num_chunks") else []
    if (shared := _shared(chunks[0] if len(chunks) == 1 else value)) is not None:
        return reader.read(shared, stream)
    if columns:
        reason = Reason("its columns lie apart", "keep them in one array of one dtype")
        return _joined(list(map(np.asarray, columns)), _stack, reason, is_table=True)
    if len(chunks) > 1:
        reason = Reason(f"it is in {len(chunks)} chunks", "call combine_chunks() once")
        return _joined(list(map(np.asarray, chunks)), _concatenate, reason, is_table=False)
    made = reader.read(np.asanyarray(value), stream)
    reason = Reason(f"a {type_name(value)} must make an array of its values", "convert it once")
    fetch = made.fetch if isinstance(made, CopyOnlyArray) else lambda: made
    return CopyOnlyArray(made.shape, made.dtype, CPU, "dlpack", reason, fetch)


def is_bit_packed(value: Array) -> bool:
    """Whether it is an Arrow array of bools, which `__dlpack__` refuses."""
    return hasattr(value, "__arrow_c_array__") and str(getattr(value, "type", "")) == "bool"


def _columns_of(value: Array) -> list[Array]:
    cls = type(value)
    if hasattr(cls, "null_count") and hasattr(getattr(value, "dtype", None), "fields"):
        return _columns_of(value.struct.unnest())  # polars' column of records
    for method in ("iter_columns", "itercolumns"):  # polars, Arrow
        if hasattr(cls, method):
            return list(getattr(value, method)())
    return [column for _, column in value.items()] if hasattr(cls, "itertuples") else []


def _has_missing_values(column: Array) -> bool:
    """`__array__` would turn them into NaN, and the integers beside them into floats."""
    is_nested = hasattr(getattr(column, "dtype", None), "inner")  # polars' column of arrays
    if is_nested and len(column) and _has_missing_values(column.explode()):
        return True
    if hasattr(type(column), "null_count"):
        return bool(column.null_count() if callable(column.null_count) else column.null_count)
    is_masked = hasattr(type(column), "isna") and not isinstance(column.dtype, np.dtype)
    return is_masked and bool(column.isna().any())


def _shared(value: Array) -> _Values | None:
    """An array over its own memory. Not every library heeds copy=False, so it is asked twice."""

    def ask() -> Array:
        try:
            return np.asanyarray(value.__array__(copy=False))
        except TypeError:  # from before NumPy 2
            return np.asanyarray(value.__array__())

    try:
        first, second = ask(), ask()
    except (ValueError, RuntimeError):
        return None
    return first if first.ctypes.data == second.ctypes.data or not first.size else None


def _joined(
    parts: list[_Values],
    join: Callable[[list[_Values], _Values], None],
    reason: Reason,
    *,
    is_table: bool,
) -> CopyOnlyArray:
    for part in parts:
        if part.dtype.kind not in "biufc" or part.ndim != 1:
            raise ExchangeError(
                f"must hold only numbers, got a column of {part.dtype}. Drop it, or cast it"
            )
    dtype = DType(np.result_type(*(part.dtype for part in parts)))
    shape = (len(parts[0]), len(parts)) if is_table else (sum(map(len, parts)),)

    def fetch() -> View:
        view = _native.allocate(shape, encode_dtype(dtype), 0, False, False)
        join(parts, framework_named("numpy").adapter.wrap(view))
        return view

    return CopyOnlyArray(shape, dtype, CPU, "dlpack", reason, fetch)


def _concatenate(chunks: list[_Values], whole: _Values) -> None:
    np.concatenate(chunks, out=whole)


def _stack(columns: list[_Values], table: _Values) -> None:
    for position, column in enumerate(columns):
        table[:, position] = column
        if column.dtype.kind in "iu" and table.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                is_exact = np.array_equal(table[:, position].real.astype(column.dtype), column)
            if not is_exact:
                raise ExchangeError(
                    f"has {column.dtype} values in column {position} that {table.dtype}, which its "
                    "other columns call for, would round. Convert that column by itself"
                )
