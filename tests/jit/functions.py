"""Whole functions as people write them in NumPy. A parameter names one of `cases.ARRAYS`."""

import numbers

import numpy as np
from numpy import zeros
from numpy.lib.stride_tricks import as_strided
from scipy import special
from scipy.special import logsumexp

TABLE = np.sin(np.arange(3000, dtype="float32")).reshape(500, 6)
WEIGHTS = {"out": np.cos(np.arange(12.0)).reshape(6, 2), "keep": np.arange(6) % 3 > 0}
ORDER = np.int8([4, -1, 0, 2, 1, 3])


def attention(cube):
    q, k = (each.reshape(len(each), 2, -1).transpose(1, 0, 2) for each in cube[:2])
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    scores += np.triu(np.full(scores.shape[1:], -np.inf), 1)
    weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.hstack(list(weights @ k))


def rotary(x):
    length, width = x.shape
    angles = np.outer(np.arange(length), 1.0 / 10000 ** (np.arange(0, width, 2) / width))
    out = np.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * np.cos(angles) - x[..., 1::2] * np.sin(angles)
    out[..., 1::2] = x[..., 0::2] * np.sin(angles) + x[..., 1::2] * np.cos(angles)
    return out


def k_means_step(x, y):
    labels = np.argmin(np.linalg.norm(x[:, np.newaxis] - y[:3], axis=2), axis=1)
    sums = np.zeros_like(y[:3])
    np.add.at(sums, labels, x)
    return sums / np.maximum(np.bincount(labels, minlength=len(sums)), 1)[:, None]


def accelerations(w, v):
    offsets = w[np.newaxis, :, :] - w[:, np.newaxis, :]
    distances = np.linalg.norm(offsets, axis=-1)
    np.fill_diagonal(distances, np.inf)
    return np.einsum("ijk,j,ij->ik", offsets, v, distances**-3)


def im2col(cube):
    padded = np.pad(cube, ((0, 0), (1, 1), (1, 1)))
    channels, height, width = cube.shape
    strides = padded.strides + padded.strides[1:]
    return as_strided(padded, (channels, 3, 3, height, width), strides).reshape(channels * 9, -1)


def cross_entropy(cube, ids):
    x, labels = cube[0], ids[:4] % 6
    one_hot = zeros(x.shape)
    one_hot[np.arange(len(labels)), labels] = 1
    logs = x - np.logaddexp.reduce(x, axis=1, keepdims=True)
    return -np.mean(np.sum(one_hot * logs, axis=1)), np.eye(6)[labels], logs[range(4), labels]


def embedded(ids, v):
    hidden = np.where(WEIGHTS["keep"], TABLE[ids * 100] + np.take(TABLE, ids, axis=0), v[ORDER])
    return hidden @ WEIGHTS["out"], np.array([10, 20, 30, 40])[ids], TABLE.T @ TABLE[:, 0] * v


def life(mask):
    shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    neighbours = np.sum([np.roll(mask, shift, (0, 1)) for shift in shifts], axis=0)
    return (neighbours == 3) | (mask & (neighbours == 2))


def pivoted(x):
    row = x[np.argmax(abs(x[:, 0]))]
    row /= row[0]
    for i in np.arange(len(x)):
        x[i][i] += 1
    turned = np.ascontiguousarray(x.T.copy())
    return x, turned, np.unravel_index(x.argmax(), x.shape)


def safe_quotients(i, x):
    quotients = np.floor_divide(100, i, out=np.zeros_like(i), where=i != 0)
    i[i >= 0] = 2 ** i[i >= 0]
    x[x[:, 0] > 0, 1] *= -1
    x[1:, x[0] < 0] = 5
    return quotients, i, x


class Embedding:
    def __init__(self):
        self.table = TABLE[:4]

    def __call__(self, ids):
        return self.table[ids]


EMBED = Embedding()


def regularized(cube, ids):
    gram = cube[0] @ cube[0].T
    gram.flat[:: len(gram) + 1] += logsumexp(cube[1], axis=1)
    offset = np.array([1.0, 2, 3, 4])
    offset[0] = round(gram.sum(), 1)
    shares = np.apply_along_axis(lambda row: row / abs(row).sum(), 0, special.softmax(cube, -1))
    return gram + offset, shares, EMBED(ids).view("int32") >> 23


def by_type(x):
    kinds = np.ndarray, np.floating, int, numbers.Real
    values = x, x.sum(), x.shape[0], x.shape[0] / 2
    return np.array([[isinstance(v, k) for k in kinds] + [np.isscalar(v)] for v in values])


FUNCTIONS = [
    attention,
    rotary,
    k_means_step,
    accelerations,
    im2col,
    cross_entropy,
    embedded,
    life,
    pivoted,
    safe_quotients,
    regularized,
    by_type,
]
SAMPLE = [k_means_step, embedded, pivoted, safe_quotients, by_type]
