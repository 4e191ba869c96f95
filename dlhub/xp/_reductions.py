"""Reductions and running totals."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dlhub._compiler.ops import reductions, scans
from dlhub.xp import _dtypes
from dlhub.xp._array import Array
from dlhub.xp._control import stop_gradient
from dlhub.xp._creation import full
from dlhub.xp._current import context
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._dtypes import BOOL, FLOAT64, INT64, UINT64, DType, held, is_float
from dlhub.xp._joins import concat
from dlhub.xp._numbers import Size
from dlhub.xp._operands import as_array, axes_of, converted, stretched, tensor_in
from dlhub.xp._shapes import moveaxis, squeeze
from dlhub.xp._ufuncs import provided
from dlhub.xp._ufuncs import where as choose


def _total_dtype(x: Array, dtype: Any) -> DType:
    """NumPy sums small integers in 64 bits."""
    if dtype is not None:
        return _dtypes.checked(dtype)
    return x.dtype if is_float(x.dtype) else UINT64 if x.dtype.kind == "u" else INT64


def _terms(x: Array, dtype: DType, mask: Any, identity: Any) -> Array:
    """`x` in `dtype`, with the identity where a reduction's `where=` leaves an element out."""
    x = converted(x, dtype)
    if mask is True:
        return x
    chosen: Array = choose(_mask_for(x, mask), x, as_array(identity, dtype))
    return chosen


def _mask_for(x: Array, mask: Any) -> Array:
    return Array(stretched(as_array(mask, BOOL), x), BOOL)


@implements(np.sum)
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """The sum over some axes."""
    x = as_array(a)
    x = _terms(x, dtype := _total_dtype(x, dtype), where, 0)
    ctx, terms, axes = context(), x.tensor, axes_of(x, axis)
    if (key := (terms.op, terms.value_index, tuple(axes), keepdims)) not in ctx.sums:
        ctx.sums[key] = reductions.plain_sum(ctx, terms, axes, keepdims)
    total = Array(ctx.sums[key], dtype)
    return total if initial is None else total + as_array(initial, dtype)


@implements(np.prod)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """The product over some axes."""
    x = as_array(a)
    x = _terms(x, dtype := _total_dtype(x, dtype), where, 1)
    tensor = reductions.prod(context(), x.tensor, axes_of(x, axis), keepdims, dtype=held(dtype))
    return (
        Array(tensor, dtype) if initial is None else Array(tensor, dtype) * as_array(initial, dtype)
    )


def _count(x: Array, axis: Any, keepdims: bool, mask: Any) -> Size:
    """How many elements are reduced together: a size, or with a mask an array of floats."""
    if mask is True:
        return math.prod(x.shape[each] for each in axes_of(x, axis))
    return _beside(x, sum_(_mask_for(x, mask), axis, keepdims=keepdims))


def _beside(x: Array, count: Any) -> Array:
    """A count in the dtype of `x`, but not rounded to a half type."""
    return Array(tensor_in(count, x.dtype), x.dtype)


def _as_floats(a: Any, dtype: Any = None) -> Array:
    x = as_array(a)
    if dtype is not None and not is_float(_dtypes.checked(dtype)):
        raise lacking(f"mean or variance in {np.dtype(dtype)}")
    return converted(
        x, _dtypes.checked(dtype) if dtype else x.dtype if is_float(x.dtype) else FLOAT64
    )


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    """The mean over some axes."""
    x = _as_floats(a, dtype)
    return sum_(x, axis, keepdims=keepdims, where=where) / _count(x, axis, keepdims, where)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: Any = None,
) -> Any:
    """The variance over some axes. `correction`, or `ddof`, is taken from its divisor."""
    x = _as_floats(a, dtype)
    squares = np.square(x - mean(x, axis, keepdims=True, where=where))
    freedom = _count(x, axis, keepdims, where) - (ddof if correction is None else correction)
    divisor = _beside(x, np.maximum(as_array(freedom), 0))
    return sum_(squares, axis, keepdims=keepdims, where=where) / divisor


@implements(np.std)
@functools.wraps(var, assigned=())
def std(*args: Any, **named: Any) -> Any:
    """The square root of `var`."""
    return np.sqrt(var(*args, **named))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x, w = as_array(a), as_array(weights)
    dtype = _dtypes.promoted([x.dtype, w.dtype, *([] if is_float(x.dtype) else [FLOAT64])])
    if w.ndim == 1 < x.ndim:
        w = moveaxis(w[(None,) * (x.ndim - 1)], -1, axis)
    w = Array(stretched(converted(w, dtype), x), dtype)
    total, message = sum_(w, axis, keepdims=keepdims), "weights must not sum to 0. Pass others"
    return sum_(x * w, axis, keepdims=keepdims) / provided(total != 0, total, message)


def _extreme(operator: Any, of_two: np.ufunc, doc: str) -> Callable[..., Any]:
    def extreme(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        x = as_array(a)
        if where is not True and initial is None:
            raise ValueError("a maximum or minimum with where= needs initial=")
        x, named = _terms(x, x.dtype, where, initial), {"may_be_empty": initial is not None}
        best = Array(operator(context(), x.tensor, axes_of(x, axis), keepdims, **named), x.dtype)
        return best if initial is None else of_two(best, as_array(initial, x.dtype))

    extreme.__doc__ = doc
    return extreme


max_ = implements(np.max, np.amax)(
    _extreme(reductions.max_, np.maximum, "The largest element over some axes, or a NaN.")
)
min_ = implements(np.min, np.amin)(
    _extreme(reductions.min_, np.minimum, "The smallest element over some axes, or a NaN.")
)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


def _place(operator: Any, a: Any, axis: int | None, keepdims: bool) -> Array:
    x = as_array(a)
    axes = None if axis is None else normalize_axis_index(axis, x.ndim)
    return Array(operator(context(), x.tensor, axes, keepdims)[1], INT64)


@implements(np.argmax)
def argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN, or else of the first largest element."""
    return _place(reductions.max_and_argmax, a, axis, keepdims)


@implements(np.argmin)
def argmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN, or else of the first smallest element."""
    return _place(reductions.min_and_argmin, a, axis, keepdims)


@implements(np.any)
def any_(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    """Whether any element is nonzero."""
    x = _terms(as_array(a), BOOL, where, False)
    return Array(reductions.any_(context(), x.tensor, axes_of(x, axis), keepdims), BOOL)


@implements(np.all)
def all_(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    """Whether every element is nonzero."""
    return ~any_(~as_array(a, BOOL), axis, keepdims=keepdims, where=where)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """How many elements are nonzero."""
    return sum_(as_array(a, BOOL), axis, keepdims=keepdims)


def _skipping_nan(reduction: Any) -> Callable[..., Any]:
    @functools.wraps(reduction)
    def skipping(a: Any, *args: Any, where: Any = True, **named: Any) -> Any:
        return reduction(a, *args, where=~np.isnan(a) & where, **named)

    return skipping


def _nan_extreme(extreme: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def skipping(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
        if not is_float(a.dtype):
            return extreme(a, axis, keepdims=keepdims)
        best = extreme(choose(np.isnan(a), worst, a), axis, keepdims=keepdims)
        return choose(all_(np.isnan(a), axis, keepdims=keepdims), math.nan, best)

    return skipping


for _name, _reduction in {"sum": sum_, "prod": prod, "mean": mean, "var": var, "std": std}.items():
    implements(getattr(np, f"nan{_name}"))(_skipping_nan(_reduction))
implements(np.nanmax)(_nan_extreme(max_, -math.inf))
implements(np.nanmin)(_nan_extreme(min_, math.inf))


def _nan_place(place: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def skipping(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Any:
        if not is_float(a.dtype):
            return place(a, axis, keepdims=keepdims)
        found = place(choose(np.isnan(a), worst, a), axis, keepdims=keepdims)
        message = "a slice must hold a number, got one that is all NaN. Fill it first"
        return provided(any_(a == a, axis, keepdims=keepdims), found, message)

    return skipping


implements(np.nanargmax)(_nan_place(argmax, -math.inf))
implements(np.nanargmin)(_nan_place(argmin, math.inf))


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(a)))`, without overflow."""
    x = _as_floats(a, np.exp(as_array(a)).dtype)
    peak = stop_gradient(max_(x, axis, keepdims=True, initial=-math.inf))
    shift = choose(np.isfinite(peak), peak, 0)
    total = np.log(sum_(np.exp(x - shift), axis, keepdims=True)) + shift
    return total if keepdims else squeeze(total, axes_of(x, axis))[()]


def _running(operator: Any, a: Any, axis: int | None, dtype: Any) -> Array:
    x = as_array(a)
    x = converted(x.ravel() if axis is None or not x.ndim else x, dtype := _total_dtype(x, dtype))
    axis = normalize_axis_index(axis or 0, x.ndim)
    return Array(operator(context(), x.tensor, axis, dtype=held(dtype)), dtype)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return _running(scans.cumsum, a, axis, dtype)


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return _running(scans.cumprod, a, axis, dtype)


implements(np.nancumsum)(lambda a, axis=None: cumsum(choose(a != a, False, a), axis))
implements(np.nancumprod)(lambda a, axis=None: cumprod(choose(a != a, True, a), axis))


def _cumulative(running: Callable[..., Any], identity: int, doc: str) -> Callable[..., Any]:
    def cumulative(
        x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and as_array(x).ndim > 1:
            raise ValueError("an array of more than one axis needs axis=")
        totals = running(x, axis, dtype)
        if not include_initial:
            return totals
        shape = list(totals.shape)
        shape[axis or 0] = 1
        return concat([full(shape, identity, totals.dtype), totals], axis or 0)

    cumulative.__doc__ = doc
    return cumulative


# NumPy 2.0 has neither.
cumulative_sum = implements(getattr(np, "cumulative_sum", None))(
    _cumulative(cumsum, 0, "The running sum along an axis.")
)
cumulative_prod = implements(getattr(np, "cumulative_prod", None))(
    _cumulative(cumprod, 1, "The running product along an axis.")
)


def _running_extreme(operator: Any, a: Array, axis: int = 0) -> Array:
    return Array(operator(context(), a.tensor, normalize_axis_index(axis, a.ndim))[0], a.dtype)


def _as_method(function: Any) -> Callable[..., Any]:
    """A ufunc's methods work along the first axis by default."""

    def method(a: Any, axis: Any = 0, dtype: Any = None, **named: Any) -> Any:
        return function(a, axis, **named, **({} if dtype is None else {"dtype": dtype}))

    return method


for _key, _function in {
    (np.add, "reduce"): sum_,
    (np.multiply, "reduce"): prod,
    (np.maximum, "reduce"): max_,
    (np.minimum, "reduce"): min_,
    (np.logical_or, "reduce"): any_,
    (np.logical_and, "reduce"): all_,
    (np.logaddexp, "reduce"): logsumexp,
    (np.logaddexp, "accumulate"): lambda a, axis: _running(
        scans.logcumsumexp, a, axis, np.exp(a).dtype
    ),
    (np.add, "accumulate"): cumsum,
    (np.multiply, "accumulate"): cumprod,
    (np.maximum, "accumulate"): functools.partial(_running_extreme, scans.cummax),
    (np.minimum, "accumulate"): functools.partial(_running_extreme, scans.cummin),
}.items():
    implements(_key)(_as_method(_function))
