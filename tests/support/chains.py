"""Chains of reductions, written so that `jit` and torch both run them."""

import math

import numpy as np
import torch

import dlhub.xp

MASKS = {
    "none": lambda xp, s, i, j: s,
    "causal": lambda xp, s, i, j: xp.where(j <= i, s, -math.inf),
    "finite": lambda xp, s, i, j: xp.where(j > i, -1e9, s) * 0.5,
    "added": lambda xp, s, i, j: s + xp.where(j <= i, xp.zeros_like(s), -1e9),
    "window": lambda xp, s, i, j: xp.where((j == 0) | (abs(i - j) < 20), s, -math.inf),
    "band": lambda xp, s, i, j: xp.where(abs(i - j) < 30, s, -1e30),
    "zeroed": lambda xp, s, i, j: xp.where(j <= i, s, 0.0),
}
"""Each is given the scores, and the numbers of their rows and columns."""


def namespace(x):
    return torch if isinstance(x, torch.Tensor) else dlhub.xp


def largest(x, axis):
    return x.amax(axis, keepdim=True) if namespace(x) is torch else x.max(axis, keepdims=True)


def softmax(s, axis=-1):
    powers = namespace(s).exp(s - largest(s, axis))
    return powers / powers.sum(axis, keepdims=True)


def masked(mask, s):
    xp = namespace(s)
    return mask(xp, s, xp.arange(s.shape[-2])[:, None], xp.arange(s.shape[-1])[None, :])


def attention(mask):
    return lambda q, k, v: softmax(masked(mask, q @ k.mT * 0.25)) @ v


def linear_cross_entropy(x, w, labels):
    xp, logits = namespace(x), x @ w.T
    top = largest(logits, -1)
    totals = xp.log(xp.exp(logits - top).sum(-1)) + top[:, 0]
    return (totals - logits[xp.arange(x.shape[0]), labels]).mean()


def squared_distances(a, b):
    return ((a[..., :, None, :] - b[..., None, :, :]) ** 2).sum(-1)


def mutual_softmax(a, b):
    scores = -squared_distances(a, b)
    return softmax(scores, 0) * softmax(scores, 1) @ b


class RandomChain:
    """Scores for pairs of rows, perhaps a bias and a mask, weights, and reductions of those."""

    def __init__(self, chance):
        self._chance = chance
        self._batch = chance.choice([0, 1, 1, 2])
        self._shares_keys = self._batch > 0 and chance.random() < 0.3
        self._dtype = chance.choice([np.float32, np.float32, np.float64])
        score = chance.choice(
            [lambda q, k: q @ k.mT * 0.3] * 3 + [lambda q, k: -squared_distances(q, k)]
        )
        biased = chance.choice(
            [lambda s, bias: s, lambda s, bias: s + bias, lambda s, bias: s + bias[:1]]
        )
        mask = chance.choice(list(MASKS.values()))
        weights = chance.choice(
            [softmax] * 3
            + [
                lambda s: namespace(s).exp(s),
                lambda s: namespace(s).tanh(s),
                lambda s: softmax(s) * namespace(s).exp(softmax(s)),
                lambda s: softmax(namespace(s).tanh(s), -2),
            ]
        )
        result = chance.choice(
            [lambda p, q, v: p @ v] * 3
            + [
                lambda p, q, v: p.mT @ q,
                lambda p, q, v: (p * p).sum(-1),
                lambda p, q, v: p.mT @ (p @ v),
                lambda p, q, v: (p @ v).sum(-2) + (p.sum(-2) ** 2).mean(),
            ]
        )

        def function(q, k, v, bias):
            return result(weights(masked(mask, biased(score(q, k), bias))), q, v)

        self.function = function

    def arguments(self):
        chance = self._chance
        batch = [chance.choice(sizes) for sizes in ([2, 5], [3, 4])[: self._batch]]
        shared = [*batch[:-1], 1] if self._shares_keys else batch
        rows, columns = chance.sample([10, 26, 49, 97, 130, 200], 2)
        shapes = (*batch, rows, 6), (*shared, columns, 6), (*shared, columns, 17), (rows, columns)
        return [x.astype(self._dtype) for x in random_arrays(*shapes)]


def random_arrays(*shapes):
    numbers = np.random.default_rng(0)
    return [numbers.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, arrays, gradients=True):
    """Its result, and the gradients of a weighted sum of that."""
    tensors = [torch.tensor(x, requires_grad=gradients and x.dtype.kind == "f") for x in arrays]
    result = function(*tensors)
    if not gradients:
        return [result]
    weights = torch.tensor(random_arrays(result.shape)[0], dtype=result.dtype)
    inputs = [x for x in tensors if x.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, inputs, weights, materialize_grads=True)]


def assert_like_torch(kernel, function, arrays, gradients=True):
    exact = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    expected = with_gradients(function, exact, gradients)
    for own, other in zip(with_gradients(kernel, arrays, gradients), expected, strict=True):
        scale = max(other.nan_to_num().abs().max().item(), 1e-2)
        torch.testing.assert_close(own.double(), other, atol=1e-4 * scale, rtol=0, equal_nan=True)
