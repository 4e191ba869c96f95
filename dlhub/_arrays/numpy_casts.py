"""NumPy's casts, which define dlhub's: carried out on the host, or written down as a table."""

from typing import Any

import numpy as np

from dlhub._base.dtypes import DType

_Array = np.ndarray[Any, Any]
_SAMPLED_BITS = 16


def cast_values(destination: _Array, values: _Array) -> None:
    """Cast with no check: an integer that doesn't fit wraps."""
    with np.errstate(all="ignore"):
        if values.dtype.name.endswith("complex32"):  # ml_dtypes 0.6 casts one to the other as bools
            values = values.astype(np.complex64)
        if not np.can_cast(values.dtype, destination.dtype, "unsafe"):  # some pairs of ml_dtypes
            values = values.astype(np.float64)
        np.copyto(destination, values, casting="unsafe")


def rounds_once(given: DType, wanted: DType) -> bool:
    """Whether a cast to 16-bit floats is direct. Before 0.7, ml_dtypes goes by way of float32.

    `given` has more digits than float32. The values tried are just past a tie of each 16-bit float.
    """
    values = np.array([2**30 + 2**22 + 1, 1 + 2**-11 + 2**-30]).astype(str(given))
    direct, indirect = np.empty((2, 2), str(wanted))
    cast_values(direct, values)
    cast_values(indirect, values.real.astype(np.float32))
    return direct.tobytes() != indirect.tobytes()


def cast_patterns(patterns: _Array, given: DType, wanted: DType) -> _Array:
    """The bits that a cast makes of each of these bit patterns. Both dtypes are real."""
    source = np.dtype(str(given))
    results = np.empty(len(patterns), str(wanted))
    cast_values(results, patterns.astype(f"u{source.itemsize}").view(source))
    return results.view(f"u{results.itemsize}")


def cast_steps(given: DType, wanted: DType) -> tuple[_Array, _Array]:
    """A cast to a float of at most 8 bits, as a step function of the source's bit pattern.

    Returns the pattern at which each step starts, in ascending order, and each step's result.
    """
    patterns = _samples(given.bits)
    while True:
        results = cast_patterns(patterns, given, wanted)
        changes = results[:-1] != results[1:]
        before, after = patterns[:-1][changes], patterns[1:][changes]
        if (after - before == 1).all():
            return np.append(patterns[:1], after), np.append(results[:1], results[1:][changes])
        middles = before + (after - before) // 2
        patterns = np.unique(np.concatenate([patterns[:1], before, middles, after]))


def _samples(bits: int) -> _Array:
    """Patterns so close that a cast is monotonic between each two, for floats and for integers."""
    grid = np.arange(1 << _SAMPLED_BITS, dtype=np.uint64) << np.uint64(bits - _SAMPLED_BITS)
    powers = np.uint64(1) << np.arange(bits, dtype=np.uint64)
    patterns = np.concatenate([grid, grid - np.uint64(1), powers, -powers])
    return np.unique(patterns & np.uint64(2**bits - 1))
