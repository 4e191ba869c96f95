"""The array API standard's linear algebra, but for what takes a matrix decomposition."""

from typing import Any

import numpy as np

from dlhub.xp import _products, _shapes
from dlhub.xp._creation import eye
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._operands import as_array, mismatch
from dlhub.xp._products import cross, matmul, tensordot, vecdot, vector_norm
from dlhub.xp._reductions import sum_
from dlhub.xp._shapes import matrix_transpose

__all__ = [
    "cross",
    "diagonal",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_transpose",
    "outer",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


@implements(np.linalg.diagonal)
def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """A diagonal of each matrix in the last two axes."""
    return _shapes.diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """The sum of `diagonal`."""
    return sum_(diagonal(x, offset=offset), -1, dtype)


@implements(np.linalg.outer)
def outer(x1: Any, x2: Any, /) -> Any:
    """The product of each element of one vector with each of another."""
    a, b = as_array(x1), as_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise mismatch("linalg.outer takes two vectors", a, b)
    return _products.outer(a, b)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """The norm of each matrix. The orders 2, -2 and "nuc" take singular values, so are refused."""
    return _products.norm(as_array(x), ord, (-2, -1), keepdims)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    """Each square matrix times itself, `n` times over. A negative power is refused."""
    x, n = as_array(a), int(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"matrix_power takes square matrices, got {x.described()}")
    if n < 0:
        raise lacking("matrix inverse, which a negative matrix_power takes")
    if n < 2:
        return x if n else _shapes.broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape).copy()
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half
