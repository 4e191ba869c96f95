"""Columns and tables: pandas, polars, xarray, and Arrow's chunked and bool arrays."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import dlhub
from support import kernels
from support.arrays import FRAMEWORKS, address, assert_same

COLUMN, TABLE = np.float32([1, 2, 3]), np.float32([[1, 4], [2, 5], [3, 6]])
TRUTHS = np.array([True, False, True])
BY_NAME = {"a": TABLE[:, 0].copy(), "b": TABLE[:, 1].copy()}

# name: (a way to make it, its values, whether they lie in one block of memory)
HOLDERS = {
    "pandas column": (lambda: pd.Series(COLUMN), COLUMN, True),
    "pandas index": (lambda: pd.Index(COLUMN), COLUMN, True),
    "pandas reversed": (lambda: pd.Series(COLUMN[::-1])[::-1], COLUMN, True),
    "pandas nullable": (lambda: pd.Series(COLUMN, dtype="Float32"), COLUMN, None),
    "pandas over Arrow": (lambda: pd.Series(COLUMN, dtype="float32[pyarrow]"), COLUMN, None),
    "pandas categories": (lambda: pd.Series(COLUMN, dtype="category"), COLUMN, False),
    "pandas block": (lambda: pd.DataFrame(TABLE), TABLE, True),
    "pandas mixed": (lambda: pd.DataFrame(BY_NAME).astype({"a": "int8"}), TABLE, False),
    "pandas nullable table": (lambda: pd.DataFrame(TABLE, dtype="Float32"), TABLE, False),
    "polars column": (lambda: pl.Series(COLUMN), COLUMN, True),
    "polars chunks": (lambda: pl.Series(COLUMN[:1]).append(pl.Series(COLUMN[1:])), COLUMN, False),
    "polars bools": (lambda: pl.Series(TRUTHS), TRUTHS, False),
    "polars rows": (lambda: pl.Series(TABLE), TABLE, True),
    "polars table": (lambda: pl.DataFrame(BY_NAME), TABLE, False),
    "xarray": (lambda: xr.DataArray(TABLE.T.copy()).T, TABLE, True),
    "Arrow chunk": (lambda: pa.chunked_array([COLUMN]), COLUMN, True),
    "Arrow chunks": (lambda: pa.chunked_array([COLUMN[:1], COLUMN[1:]]), COLUMN, False),
    "Arrow no chunks": (lambda: pa.chunked_array([], pa.float32()), COLUMN[:0], None),
    "Arrow bools": (lambda: pa.array([False, *TRUTHS])[1:], TRUTHS, False),
    "Arrow bool chunks": (lambda: pa.chunked_array([TRUTHS[:1], TRUTHS[1:]]), TRUTHS, False),
    "Arrow table": (lambda: pa.table(BY_NAME), TABLE, False),
    "Arrow batch": (lambda: pa.record_batch(BY_NAME), TABLE, False),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_it_is_read_when_it_is_the_argument_and_copied_only_for_a_reason(kind):
    make, expected, is_one_block = HOLDERS[kind]
    for target in FRAMEWORKS:
        assert_same(dlhub.convert(make(), target), expected)
    holder = make()
    if is_one_block:
        assert address(dlhub.convert(holder, "numpy", copy=False)) == address(np.asarray(holder))
        assert dlhub.view(holder).shape == expected.shape
    elif is_one_block is False:
        assert dlhub.explain(holder, "numpy").bytes_copied == expected.nbytes
        with pytest.raises(dlhub.ExchangeError, match="copy=False"):
            dlhub.convert(holder, "numpy", copy=False)
        with pytest.raises(dlhub.ExchangeError, match="has no view"):
            dlhub.view(holder)


@pytest.mark.parametrize("kind", ["pandas column", "pandas block", "polars column", "Arrow chunk"])
def test_memory_that_its_library_shares_is_never_written(kind):
    make, expected, _ = HOLDERS[kind]
    holder, kept = make(), expected.copy()
    dlhub.convert(holder, "torch").zero_()
    assert_same(np.asarray(holder), kept)


def test_a_kernel_reads_columns_and_writes_only_those_that_lend_their_memory():
    add, out = dlhub.kernel(kernels.add()), xr.DataArray(np.zeros(3, "f"))
    for make, expected, _ in HOLDERS.values():
        if expected is COLUMN:
            assert add(make(), COLUMN).tolist() == [2, 4, 6]
    assert add(COLUMN, COLUMN, out=out).values.tolist() == [2, 4, 6]
    with pytest.raises(dlhub.ExchangeError, match="must be writable"):
        add(COLUMN, COLUMN, out=HOLDERS["Arrow chunks"][0]())


def test_in_a_container_it_passes_through_and_explain_says_so():
    batch = {"table": pd.DataFrame(TABLE), "x": COLUMN}
    assert dlhub.convert(batch, "torch")["table"] is batch["table"]
    passed, converted = dlhub.explain(batch, "torch").steps
    assert (passed.name, passed.copies, converted.name) == ("x['table']", False, "x['x']")
    assert "passed through" in passed.reason
    assert dlhub.bridge(lambda table, x: type(table), "torch")(**batch) is pd.DataFrame


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pd.Series([1, None], dtype="Int64"), "missing values"),
        (lambda: pd.array([1, None], dtype="Int64"), "missing values"),
        (lambda: pd.Index([1, None], dtype="Int64"), "missing values"),
        (lambda: pd.DataFrame({"a": pd.array([1, None], dtype="Int8")}), "missing values"),
        (lambda: pl.Series([1, None]), "missing values"),
        (lambda: pl.Series([[1, None]], dtype=pl.Array(pl.Int64, 2)), "missing values"),
        (lambda: pl.DataFrame({"a": [1, None]}), "missing values"),
        (lambda: pl.DataFrame({"a": [1, None]}).to_struct(), "missing values"),
        (lambda: pa.chunked_array([[1], [None]], pa.int64()), "missing values"),
        (lambda: pa.array([True, None]), "missing values"),
        (lambda: pd.Series(["a"]), "dtype that DLPack has"),
        (lambda: pd.DataFrame({"a": [1], "b": ["text"]}), "only numbers"),
        (lambda: pd.DataFrame({"a": [2**53 + 1], "b": [0.5]}), "would round"),
        (lambda: pl.DataFrame({"a": [2**53 + 1], "b": [0.5]}), "would round"),
        (lambda: pa.table({"a": [2**53 + 1], "b": [0.5]}), "would round"),
    ],
)
def test_what_would_lose_values_is_refused(make, message):
    with pytest.raises(dlhub.ExchangeError, match=message):
        dlhub.convert(make(), "torch")
