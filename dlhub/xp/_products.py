"""Sums of products, and norms."""

import collections
import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlhub._compiler.ops import products
from dlhub.xp import _dtypes
from dlhub.xp._array import Array, Link
from dlhub.xp._current import context
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._dtypes import BOOL, FLOAT64, held, is_float
from dlhub.xp._joins import stack
from dlhub.xp._numbers import Size
from dlhub.xp._operands import (
    as_array,
    axes_of,
    common_dtype,
    common_shape,
    converted,
    joint_size,
    mismatch,
)
from dlhub.xp._reductions import max_, min_, sum_
from dlhub.xp._shapes import diagonal, moveaxis, with_rank


def _check_summed(a: Array, i: int, b: Array, j: int) -> None:
    if a.shape[i] != b.shape[j]:
        axes = f"axis {i % a.ndim} of the first factor and axis {j % b.ndim} of the second"
        raise mismatch(f"{axes} must be equally long", a, b)


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    """The matrix product over the last two axes. The others broadcast."""
    a, b = as_array(x1), as_array(x2)
    if not (a.ndim and b.ndim):
        raise mismatch("the factors of a matrix product must have an axis", a, b)
    _check_summed(a, -1, b, -min(b.ndim, 2))
    common_shape([a, b], core=2)
    dtype = common_dtype(a, b) if dtype is None else _dtypes.checked(dtype)
    factors = converted(a, dtype).tensor, converted(b, dtype).tensor
    product = products.matmul(context(), *factors, dtype=held(dtype))
    return Array(product, dtype, is_row_major=product.ndim == 2)


def _contracted(arrays: list[Array], labels: list[list[str]], kept: Sequence[str]) -> Array:
    """Two factors at a time, each time the pair whose product has the fewest axes."""
    dtype = common_dtype(*arrays)
    factors = [(converted(x, dtype).tensor, own) for x, own in zip(arrays, labels, strict=True)]

    def left_by(pair: tuple[int, int]) -> list[str]:
        needed = {*kept, *(e for i, (_, own) in enumerate(factors) if i not in pair for e in own)}
        return [e for e in dict.fromkeys(e for i in pair for e in factors[i][1]) if e in needed]

    while len(factors) > 2:
        pairs = ((i, j) for j in range(len(factors)) for i in range(j))
        own = left_by(pair := min(pairs, key=lambda each: len(left_by(each))))
        tensors, names = zip(factors.pop(pair[0]), factors.pop(pair[1] - 1), strict=True)
        factors.append((products.einsum(context(), tensors, names, own), own))
    tensors, names = zip(*factors, strict=True)
    return Array(products.einsum(context(), tensors, names, kept), dtype)


def _labels(term: str, rank: int) -> list[str]:
    """The axes of `...` are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    spare = rank - len(before + after)
    if not set(before + after) <= set(string.ascii_letters) or spare < 0 or (spare and not dots):
        raise ValueError(f"the subscripts {term!r} don't fit an array of rank {rank}")
    return [*before, *map(str, reversed(range(spare))), *after]


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    """The sum of products that NumPy's subscripts describe."""
    if not isinstance(subscripts, str):
        raise lacking("np.einsum with lists of subscripts")
    arrays = [as_array(x, None if dtype is None else _dtypes.checked(dtype)) for x in operands]
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(arrays):
        raise ValueError(f"{subscripts!r} is for {len(terms)} arrays, got {len(arrays)}")
    labels = [_labels(term, x.ndim) for term, x in zip(terms, arrays, strict=True)]
    sizes: dict[str, tuple[Size, Array]] = {}
    for x, own in zip(arrays, labels, strict=True):
        for label, n in zip(own, x.shape, strict=True):
            known, other = sizes.setdefault(label, (n, x))
            if (joint := joint_size(known, n)) is None or n != x.shape[own.index(label)]:
                raise mismatch(
                    f"the axes of the subscript {label!r} must be equally long", other, x
                )
            sizes[label] = joint, other if joint is known else x
    counts = collections.Counter(label for own in labels for label in own)
    if not arrow:
        output = "..." + "".join(sorted(e for e, n in counts.items() if n == 1 and e.isalpha()))
    kept = _labels(output, len(output.replace("...", "")) + sum(map(str.isdigit, counts)))
    if len(set(kept)) < len(kept) or not set(kept) <= set(counts):
        raise ValueError(f"each of the subscripts {output!r} must come once, and from an input")
    if len(arrays) == 1 and len(kept) == len(counts):  # NumPy gives a view
        link = Link(arrays[0], lambda x: products.einsum(context(), [x], labels, kept), None)
        return arrays[0].view_by(link)
    return _contracted(arrays, labels, kept)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """The sum of products over some axes of each array: the last and the first, or those listed."""
    x, y = as_array(a), as_array(b)
    pair = axes if isinstance(axes, tuple | list) else (range(-axes, 0), range(axes))
    first, second = [f"a{i}" for i in range(x.ndim)], [f"b{i}" for i in range(y.ndim)]
    for i, j in zip(axes_of(x, pair[0]), axes_of(y, pair[1]), strict=True):
        _check_summed(x, i, y, j)
        second[j] = first[i]
    kept = [label for label in first + second if (label in first) != (label in second)]
    return _contracted([x, y], [first, second], kept)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    x, y = as_array(a), as_array(b)
    return tensordot(x, y, (-1, -min(y.ndim, 2))) if x.ndim and y.ndim else x * y


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    x, y = as_array(a), as_array(b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return matmul(as_array(a).ravel(), as_array(b).ravel())


@implements(np.outer)
def outer(a: Any, b: Any) -> Any:
    """The product of each element of `a` with each of `b`."""
    return as_array(a).ravel()[:, None] * as_array(b).ravel()


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(as_array(a).ndim, as_array(b).ndim)
    x, y, whole = with_rank(a, rank), with_rank(b, rank), slice(None)
    blocks = x[(whole, None) * rank] * y[(None, whole) * rank]
    return blocks.copy().reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


implements(np.linalg.multi_dot)(lambda arrays: functools.reduce(matmul, arrays))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The dot products of the vectors along an axis. The other axes broadcast."""
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    _check_summed(a, -1, b, -1)
    return einsum("...i,...i->...", a, b)


# NumPy 2.1 has neither.
implements(getattr(np, "matvec", None))(lambda a, v: vecdot(a, as_array(v)[..., None, :]))
implements(getattr(np, "vecmat", None))(lambda v, a: vecdot(as_array(v)[..., None], a, axis=-2))


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    """The cross products of the vectors along an axis of length 3."""
    x, y = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise mismatch("a cross product takes vectors of length 3", x, y)
    pairs = ((1, 2), (2, 0), (0, 1))
    return stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in pairs], axis)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    x, w = as_array(a), as_array(v)
    if x.ndim != 1 or w.ndim != 1:
        raise mismatch("it takes two vectors", x, w)
    k = int(w.shape[0])
    if x.shape[0] < k:
        return _correlate(w, x, mode)[::-1]
    widths = {"valid": (0, 0), "same": (k // 2, (k - 1) // 2), "full": (k - 1, k - 1)}[mode]
    return matmul(np.lib.stride_tricks.sliding_window_view(np.pad(x, widths), k), w)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    x, w = with_rank(a, 1), with_rank(v, 1)
    x, w = (w, x) if x.shape[0] < w.shape[0] else (x, w)
    return _correlate(x, w[::-1], mode)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    """The norm of the elements along some axes."""
    x = as_array(x)
    x = x if is_float(x.dtype) else converted(x, FLOAT64)
    if ord in (2, None):
        return np.sqrt(sum_(x * x, axis, keepdims=keepdims))
    if ord == math.inf:
        return max_(abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return min_(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return sum_(converted(x, BOOL), axis, x.dtype, keepdims=keepdims)
    return sum_(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of(x, axis)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in ("fro", 1, -1, math.inf, -math.inf):
        raise lacking(f"np.linalg.norm with ord={ord!r} over {len(axes)} axes")
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (max_ if ord > 0 else min_)(sums, axes, keepdims=keepdims)
