"""Functions of sampled values: interpolation, derivatives, integrals and polynomials."""

import math
from typing import Any

import numpy as np

from dlhub.xp._array import Array
from dlhub.xp._creation import ones_like, zeros_like
from dlhub.xp._dispatch import implements, lacking
from dlhub.xp._dtypes import FLOAT64, INT64, is_float, promoted
from dlhub.xp._joins import concat, diff, stack
from dlhub.xp._numbers import at_least, require
from dlhub.xp._operands import as_array, as_operand, axes_of, converted, mismatch
from dlhub.xp._shapes import moveaxis
from dlhub.xp._sorting import searchsorted
from dlhub.xp._ufuncs import where


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, values = (as_array(each, FLOAT64) for each in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape:
        raise mismatch("np.interp's xp and fp must be equally long vectors", knots, values)
    require((n := knots.shape[0]) > 0, "at least one point to interpolate between")
    before = (searchsorted(knots, at, "right") - 1).clip(0, at_least(n - 2, 0))
    after = np.minimum(before + 1, n - 1)
    x0, x1, y0, y1 = knots[before], knots[after], values[before], values[after]
    slope = (y1 - y0) / where(before == after, 1, x1 - x0)
    y = slope * (at - x0) + y0
    # An infinite value gives NaN from one end, and may not from the other.
    y = where(y != y, slope * (at - x1) + y1, y)
    y = where((y != y) & (y0 == y1) & ((at == at) | (n == 1)), y0, y)
    y = where((at == x0) & (y != y0), y0, where((at == x1) & (y != y1), y1, y))
    y = where(at < knots[0], values[0] if left is None else left, y)
    return where(at > knots[-1], values[-1] if right is None else right, y)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = as_array(f)
    x, axes = x if is_float(x.dtype) else converted(x, FLOAT64), axes_of(x, axis)
    is_shared = len(varargs) == 1 and not np.ndim(as_operand(varargs[0]))
    spacings = varargs * len(axes) if is_shared else varargs or (1.0,) * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError(
            "np.gradient takes one spacing or one for each axis, and an order of 1 or 2"
        )
    found = tuple(
        converted(moveaxis(_slopes(moveaxis(x, each, -1), spacing, edge_order), -1, each), x.dtype)
        for each, spacing in zip(axes, map(as_operand, spacings), strict=True)
    )
    return found[0] if len(found) == 1 else found


def _slopes(y: Array, spacing: Any, edge_order: int) -> Any:
    """Along the last axis. `spacing` is a number, or the coordinates."""
    require(y.shape[-1] > edge_order, f"more than {edge_order} elements along each axis")
    if not np.ndim(spacing):
        inner, steps = (y[..., 2:] - y[..., :-2]) / (2.0 * spacing), (spacing, spacing)
    elif spacing.shape != y.shape[-1:]:
        raise mismatch("np.gradient needs a coordinate for each element of an axis", spacing, y)
    elif edge_order == 2:
        raise lacking("np.gradient with coordinates and edge_order=2")
    else:
        gaps = diff(spacing if is_float(spacing.dtype) else converted(spacing, FLOAT64))
        sides = diff(y) / gaps
        inner = (sides[..., :-1] * gaps[1:] + sides[..., 1:] * gaps[:-1]) / (gaps[1:] + gaps[:-1])
        steps = gaps[0], gaps[-1]
    first, last = y[..., 1] - y[..., 0], y[..., -1] - y[..., -2]
    if edge_order == 2:
        first = 1.5 * first - 0.5 * (y[..., 2] - y[..., 1])
        last = 1.5 * last - 0.5 * (y[..., -2] - y[..., -3])
    return concat([(first / steps[0])[..., None], inner, (last / steps[1])[..., None]], -1)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    rows = moveaxis(y, axis, -1)
    if x is not None:
        dx = diff(x if as_array(x).ndim == 1 else moveaxis(x, axis, -1))
    elif np.ndim(dx := as_operand(dx)):
        raise lacking("np.trapezoid with an array for dx")
    return (dx * (rows[..., 1:] + rows[..., :-1]) / 2.0).sum(-1)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    total = zeros_like(at := as_array(x))
    for coefficient in as_array(p):
        total = total * at + coefficient
    return total


@implements(np.vander)
def _vander(x: Array, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError("np.vander takes a vector")
    columns, count = [ones_like(x, promoted([x.dtype, INT64]))], len(x) if N is None else int(N)
    for _ in range(count - 1):
        columns.append(columns[-1] * x)
    return stack(columns[:: 1 if increasing else -1], 1)[:, :count]


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    angle = math.pi * as_array(x)
    return where(angle == 0, 1, np.sin(angle) / angle)
