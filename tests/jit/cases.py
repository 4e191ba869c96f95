"""NumPy expressions for `jit` to reproduce, by family. A parameter names one of `ARRAYS`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_random = np.random.default_rng(0)
ARRAYS = {
    "x": _random.standard_normal((4, 6), "float32"),
    "y": _random.standard_normal((4, 6), "float32"),
    "w": _random.standard_normal((6, 3), "float32"),
    "v": _random.standard_normal(6, "float32"),
    "cube": _random.standard_normal((3, 4, 6)),
    "half": _random.standard_normal((4, 6)).astype("float16"),
    "odd": np.float32([np.nan, -np.inf, -0.0, 2.5, np.inf, -4]),
    "i": np.int32([3, -7, 0, 12, -1, 5]),
    "u": np.uint8([0, 3, 250, 128, 7, 255]),
    "big": np.uint64([0, 2**63, 2**64 - 1, 12, 7, 5]),
    "ids": np.int64([3, -1, 0, 3, 1]),
    "mask": _random.random((4, 6)) < 0.5,
}
TAPS = np.float32([0.25, 0.5, -1])


def assigned(x, key, value):
    x[key] = value
    return x


def overlapping(v):
    v[1:] += v[:-1]
    v[::-1] = v
    return v


def through_views(x):
    row, flat, turned, element = x[1], x.reshape(-1), x.T, x[0, 0]
    row *= 2
    flat[::5] = -1
    turned[2:4, ::-2] += 10
    element += 1
    return x, row, flat, turned, element


def through_masks(x, y):
    x[x < 0] *= 2
    y[x > 0] = np.sqrt(x[x > 0]) + y[x > 0]
    x[:, y[0] > 0] = 7
    return x, y


def into_a_new_array(x):
    out = np.zeros((x.shape[0], 3), x.dtype)
    for k in range(3):
        out[:, k] = x[:, k] * k
    total = np.zeros(3)
    total += out[0]
    return out, total


def with_out_and_where(x, y, mask):
    np.add(x, y, out=x, where=mask)
    np.sum(x, axis=0, out=y[0])
    np.copyto(y[1:], 3, where=mask[1:])
    return x, y


def at_indices(x, ids):
    np.add.at(x, ids, 1.5)
    np.maximum.at(x, (ids, ids), x[0, :5])
    x[ids] += 1
    return x


def after_a_transpose(x):
    flat = (x.T * 2).reshape(-1)
    flat += 1
    return flat


FAMILIES = {
    "promotion": [
        lambda x, i: (x + i, x * 2, i * 2.5, i / 2, i // 2, i % 5, -i, x * np.float64(2)),
        lambda u, i: (u + 10, u + i, u * u, u - 1, u / 2, u >> 1, ~u, u & 15, u**2, i**3),
        lambda u, big, i: (u < 300, u == -1, big > i, big + 1, i < 2**70, big.max()),
        lambda mask: (mask + mask, mask * mask, ~mask, mask ^ True, mask * 2, mask.sum()),
        lambda half, x: (half * 0.1, half + x, half.astype("float32"), x.astype("float16")),
        lambda x: (x / x.shape[1], x * x.shape[0] ** -0.5, x / np.sqrt(x.shape[1]), x.size),
        lambda x, i: (x.astype(int), i.astype(bool), i.astype("uint8"), np.add(i, 1, dtype="f4")),
        lambda u: (np.sqrt(u), u.sum(), u.mean(), u.sum(dtype="uint8"), np.abs(u), 2**u),
    ],
    "elementwise": [
        lambda odd: (odd - odd, odd * 0, np.sign(odd), np.maximum(odd, 0), np.fmin(odd, 1)),
        lambda odd: (np.isfinite(odd), np.signbit(odd), np.nan_to_num(odd), np.clip(odd, -1, 1)),
        lambda odd: (odd // 2, odd % 2, np.signbit(odd % -2)[2:4], np.logaddexp(odd, odd[::-1])),
        lambda x: (x**2, x**3, abs(x) ** 0.5, 2**x, x**-1, x**0, np.round(x, 1), np.rint(x)),
        lambda v: (np.exp(v), np.log1p(v * v), np.tanh(v), np.arctan2(v, 2), np.deg2rad(v)),
        lambda odd: (np.expm1(odd), np.expm1(odd / 9), np.hypot(odd, 1e30), np.log2(odd)),
        lambda v: (np.arcsinh(v * 1e30), np.log10(v), np.sinh(v / 1e9) * 1e9, np.nextafter(v, 0)),
        lambda x, y: (np.where(x > y, x, 0), np.logical_and(x > 0, y), np.isclose(x, y, 0.5)),
        lambda v, i: (np.select([v > 0, i > 0], [v, i], 9), divmod(i, 4), np.add.outer(v, v)),
    ],
    "indexing": [
        lambda x: (x[1], x[-1, 2], x[:, None], x[..., ::2], x[::-1, 4:1:-2], x[9:], x[-2:, :-1]),
        lambda v: (v[1:] - v[:-1], v[2:] - 2 * v[1:-1] + v[:-2], v[: v.shape[0] // 2]),
        lambda x, ids: (x[ids], x[:, ids], x[ids, ids], x[ids[:, None], ids], x[[0, 2], 1:]),
        lambda cube, ids: (cube[0, :, ids], cube[:, ids, None, ids], cube[..., ids[0]]),
        lambda x: (x[np.arange(x.shape[0]), x.argmax(1)], x[np.array([True, False, True, True])]),
        lambda x, i: (np.take(x, i, 1, mode="wrap"), np.take(x, i, mode="clip")),
    ],
    "assignment": [
        lambda x, v: (assigned(x, 0, v), assigned(x, np.s_[1:, ::2], 5), assigned(x, x > 1, 0)),
        lambda x, ids: assigned(x, np.s_[ids, 1:3], ids[:, None]),
        lambda i, v: assigned(i, np.s_[...], v * 3),
        overlapping,
        through_views,
        through_masks,
        into_a_new_array,
        with_out_and_where,
        at_indices,
        after_a_transpose,
    ],
    "reductions": [
        lambda cube: (cube.sum(), cube.sum((0, 2)), cube.mean(-1, keepdims=True), cube.prod(0)),
        lambda x: (x.max(1), x.min(), x.argmax(), x.argmin(0), x.var(0, ddof=1), x.std()),
        lambda mask: (mask.any(0), mask.all(), np.count_nonzero(mask, 1), mask.max(0)),
        lambda x, mask: (x.sum(1, where=mask), x.max(0, where=mask, initial=-9), np.ptp(x)),
        lambda odd: (odd.max(), odd.argmin(), np.nanmax(odd), np.nansum(odd[:1]), odd[:0].sum()),
        lambda x: np.nanstd(np.where(x > 1, np.nan, x), axis=1),
        lambda x, i: (x.cumsum(1), x.cumprod(0), i.cumsum(), np.maximum.accumulate(x)),
        lambda x, v: (np.average(x, 1, v * v), np.linalg.norm(x), np.linalg.norm(x, 1, axis=1)),
        lambda x: (np.linalg.norm(x, np.inf), np.add.reduce(x), np.trace(x)),
    ],
    "products": [
        lambda x, w, v: (x @ w, x @ v, v @ w, v @ v, np.outer(v, v), np.inner(x, x)),
        lambda cube, w: (cube @ w, cube.dot(w), np.tensordot(cube, w, ([2, 0], [0, 1]))),
        lambda cube, x: (np.einsum("bij,ij->b", cube, x), np.einsum("...j,kj", cube, x)),
        lambda x, w: (np.einsum("ij,jk,lk->il", x, w, w), np.einsum("ii", w[:3])),
        lambda i, u, mask: (i @ u, mask @ mask.T),
        lambda v, w: (np.convolve(v, TAPS), np.correlate(v, TAPS, "same"), np.cross(w, w[::-1])),
    ],
    "shapes": [
        lambda cube: (cube.reshape(cube.shape[0], -1), cube.transpose(2, 0, 1), cube.ravel()),
        lambda x: (
            x.reshape(x.shape[0] // 2, 2, -1, 2),
            x.reshape(x.shape[::-1]),
            x[:1].reshape(-1),
        ),
        lambda x: (np.moveaxis(x[None], 0, -1).squeeze(), np.flip(x), x.diagonal(1), x.mT),
        lambda x, i: (np.concatenate([x, i[None]]), np.stack([x, x], -1), np.hstack([i, 1])),
        lambda x: (np.split(x, 3, 1), np.array_split(x, [1, 3]), np.broadcast_to(x[0], (2, 6))),
        lambda x: (np.tile(x, 2), x.repeat(2, 0), x.repeat([1, 0, 2, 1], 0), np.roll(x, -7)),
        lambda x: (np.pad(x, ((1, 0), (2, 3))), np.pad(x, 1, constant_values=(4, 5))),
        lambda v: [np.pad(v, (2, 13), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
        lambda x: (np.diff(x, 2), np.diff(x, axis=0, prepend=0), np.tril(x), np.triu(x, 1)),
        lambda x, v: (sliding_window_view(x, (2, 3)), np.diag(v, -1), np.meshgrid(v, x[:, 0])),
        lambda v: (np.arange(v.shape[0]), np.linspace(0, 1, v.size), np.eye(v.size, k=1)),
        lambda v: (np.arange(7, 0, -2), np.arange(0.5, 2, 0.4), np.array([v[0], 1]), TAPS),
    ],
    "samples": [
        lambda x, v: np.interp(x * 2, np.arange(6) - 2.5, v, left=9),
        lambda odd: np.interp(odd, [-4, 0, 3], [np.inf, 1, 2]),
        lambda x, v: (np.gradient(x, 0.5), np.gradient(x, (v * v).cumsum(), axis=1)),
        lambda i, x: (np.gradient(i, edge_order=2), np.trapezoid(x, dx=2, axis=0), np.sinc(i / 2)),
        lambda v, i: (np.trapezoid(v, i), np.polyval([2, 0, 1], v), np.vander(i, 3), np.cbrt(i)),
    ],
    "statistics": [
        lambda x, v: (np.cov(x), np.cov(x, rowvar=False, bias=True), np.corrcoef(v, x[0])),
        lambda x: (np.quantile(x, 0.3, 1), np.percentile(x, [0, 40, 100], keepdims=True)),
        lambda v, u: (np.bincount(u % 4, v, 5), np.digitize(v, [1, 0, -1]), np.isin(u, [3, 7])),
        lambda x, i: (np.histogram(x, 4), np.histogram(i, 3, (0, 12), density=True)),
        lambda odd: (np.nanargmax(odd), np.isposinf(odd), np.cbrt(odd), np.allclose(odd, odd)),
    ],
    "blocks": [
        lambda odd, x: (np.nanmedian(odd), np.logaddexp.accumulate(x), np.diagflat(x[:1])),
        lambda x, ids: (np.put(x, ids[:2], 7), np.putmask(x, x < 0, 1), x)[2],
        lambda ids: np.ravel_multi_index((ids % 4, ids % 2), (4, 2)),
        lambda x, v: (np.kron(x, v[:2]), np.block([[x, x], [v, v]]), np.dstack([x, x])),
        lambda x, v: (np.r_[0, v], np.c_[x, x[:, 0]], np.insert(x, 0, 1, 1), np.delete(v, -1)),
        lambda x, ids: (np.rot90(x), np.rot90(x, -1), x.ravel("F"), x[np.ix_(ids, [0, 2])]),
        lambda w, i: (
            np.linalg.matrix_power(w[:3], 3),
            np.choose(i % 2, [i, 0.5]),
            np.hsplit(i, 2),
        ),
        lambda cube: [
            f(cube) for f in (np.linalg.trace, np.linalg.diagonal, np.linalg.matrix_norm)
        ],
    ],
    "sorting": [
        lambda x: (np.sort(x), x.argsort(0), np.median(x, 1)),
        lambda odd, big: (np.sort(odd), np.sort(big)),
        lambda odd: [np.searchsorted(np.sort(odd), odd, side) for side in ("left", "right")],
    ],
}
