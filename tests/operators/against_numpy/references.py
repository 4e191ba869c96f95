"""In NumPy, the operators that it has no one function for."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def of_floats(function):
    """One of Python's `math` functions, for arrays."""
    return lambda x: np.vectorize(function)(x).astype(x.dtype)


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def at(ufunc, x, index, values):
    x = x.copy()
    ufunc.at(x, index, values)
    return x


def running(ufunc, x):
    """Along the rows of a matrix: the running extreme, and the last place that holds it."""
    values = ufunc.accumulate(x, 1)
    holds = (x == values) | np.isnan(x)
    return values, np.maximum.accumulate(np.where(holds, np.arange(x.shape[1]), 0), 1)


def ranked(x, ranks, sign=1):
    """Along the rows of a matrix: the elements at some ranks of a stable sort, and their places."""
    places = np.argsort(sign * x, 1, kind="stable")[:, ranks]
    return np.take_along_axis(x, places, 1), places


def windows(x, window, stride, padding, dilation=(1, 1), fill=0):
    """Those of an image, as `[batch, channel, row, column, window's row, window's column]`."""
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    reach = [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)]
    steps = (slice(None, None, step) for step in (*stride, *dilation))
    return sliding_window_view(x, reach, (2, 3))[(..., *steps)]


def max_pool(x, window, **geometry):
    places = np.broadcast_to(np.arange(x[0, 0].size).reshape(x.shape[2:]), x.shape)
    values = windows(x, window, **geometry, fill=-np.inf)
    values, places = (
        each.reshape(*values.shape[:4], -1)
        for each in (values, windows(places, window, **geometry))
    )
    return values.max(-1), np.take_along_axis(places, values.argmax(-1, keepdims=True), -1)[..., 0]


def adaptive(function, x, parts):
    """`function(part, start)` of each part of the last axis."""
    n = x.shape[-1]
    ends = [(i * n // parts, math.ceil((i + 1) * n / parts)) for i in range(parts)]
    return np.stack([function(x[..., start:stop], start) for start, stop in ends], -1)


def convolution(x, weight, groups=1, **geometry):
    pieces = np.split(windows(x, weight.shape[2:], **geometry), groups, 1)
    pairs = zip(pieces, np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", a, w) for a, w in pairs], 1)


def transposed_convolution(y, weight, shape, **options):
    """By its definition: the transpose of the convolution's matrix, for a batch of one."""
    basis = np.eye(math.prod(shape), dtype=y.dtype).reshape(-1, *shape[1:])
    return (convolution(basis, weight, **options).reshape(len(basis), -1) @ y.ravel()).reshape(
        shape
    )


def keys(distance, a):
    d = np.abs(distance)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], d), a * np.polyval([1, -5, 8, -4], d)
    return np.select([d < 1, d < 2], [near, far])


def centers(x, length):
    """Where the results of resizing the last axis lie, if element `k` lies at `k`."""
    return (np.arange(length) + 0.5) * x.shape[-1] / length - 0.5


def interpolated(x, places):
    return np.array([np.interp(places, np.arange(len(row)), row) for row in x], x.dtype)


def cubic(x, length):
    weights = keys(np.arange(-2, x.shape[1] + 2)[:, None] - centers(x, length), -0.75)
    return (np.pad(x, [(0, 0), (2, 2)], "edge") @ weights).astype(x.dtype)


def antialiased(x, length, curve):
    weights = curve((np.arange(x.shape[1])[:, None] - centers(x, length)) * length / x.shape[1])
    return (x @ (weights / weights.sum(0))).astype(x.dtype)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def normalized(x, axes, weight, bias, eps, keepdims=True):
    mean, scale = x.mean(axes, keepdims=True), 1 / np.sqrt(x.var(axes, keepdims=True) + eps)
    statistics = (each if keepdims else each.squeeze(axes) for each in (mean, scale))
    return (x - mean) * scale * weight + bias, *statistics
