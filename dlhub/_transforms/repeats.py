"""Checking that a function which runs again for its gradient gives what it gave before.

If it doesn't, the gradient would be that of another function. The arrays are torch's or JAX's, and
only the operators that both have are used.
"""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from dlhub._base.aliases import Array, Gradient
from dlhub._base.dtypes import printed_name
from dlhub._base.errors import ArgumentError

_EXCERPT_LENGTH = 1024


def excerpt(array: Array) -> Array:
    """Elements from all over an array, for a caller that can't keep the whole to compare."""
    flat = array.reshape(-1)
    return flat[:: len(flat) // _EXCERPT_LENGTH | 1]  # an odd step visits every column


def check_repeated(name: str, results: Sequence[Array], expected: Sequence[Gradient]) -> None:
    """`expected` has, for each result, its earlier values, an `excerpt` of them, or None."""
    for result, earlier in zip(results, expected, strict=True):
        # One of another framework's, such as a NumPy constant, has no gradient.
        if earlier is not None and not isinstance(result, np.ndarray | np.generic):
            found = result if result.shape == earlier.shape else excerpt(result)
            if found.shape != earlier.shape or not _are_close(found, earlier):
                raise ArgumentError(
                    f"{name} gave other results when it ran again for its gradient, which would "
                    "then be wrong. Between the two, keep its weights and its mode as they are. "
                    "Pass its random numbers in, or draw them from torch's default generator"
                )


def _are_close(found: Array, earlier: Array) -> bool:
    """Atomics, and the kernels that a framework picks when it differentiates, round differently."""
    if (found == earlier).all():
        return True
    magnitudes = abs(earlier)
    finite = magnitudes[magnitudes < math.inf]
    scale = max(finite.max().item() if len(finite) else 0, 1)
    limits = ml_dtypes.finfo(printed_name(earlier.dtype))  # type: ignore[no-untyped-call]
    precision = float(limits.eps)
    return not (abs(found - earlier) > math.sqrt(precision) * scale).any()
