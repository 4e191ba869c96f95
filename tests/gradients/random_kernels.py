"""Random dataflows over matrices, each written in te and in torch at once."""

import random

import torch
from tvm import te, tirx, topi

# Each is bounded and defined everywhere, so that stages can be chained at will.
UNARY = [
    (te.tanh, torch.tanh),
    (te.sin, torch.sin),
    (te.sigmoid, torch.sigmoid),
    (te.erf, torch.erf),
    (te.abs, torch.abs),
    (lambda x: te.exp(-x * x), lambda x: torch.exp(-x * x)),
    (lambda x: te.log(x * x + 1.0), lambda x: torch.log(x * x + 1)),
    (lambda x: te.rsqrt(x * x + 0.5), lambda x: torch.rsqrt(x * x + 0.5)),
    (lambda x: te.max(x, 0.1) * 2.0, lambda x: torch.maximum(x, x.new_tensor(0.1)) * 2),
    (
        lambda x: te.if_then_else(x > 0.25, te.sqrt(x), x * x),
        lambda x: torch.where(x > 0.25, x.clamp(min=0.125).sqrt(), x * x),
    ),
]
BINARY = [
    (lambda a, b: a + b, torch.add),
    (lambda a, b: a - b, torch.sub),
    (lambda a, b: a * b, torch.mul),
    (lambda a, b: a / (b * b + 1.0), lambda a, b: a / (b * b + 1)),
    (
        lambda a, b: tirx.Select(a > b + 0.125, a * b, b),
        lambda a, b: (a * b).where(a > b + 0.125, b),
    ),
    (lambda a, b: te.min(a, b + 0.25), lambda a, b: torch.minimum(a, b + 0.25)),
]
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))
REDUCTIONS = [
    (te.sum, torch.sum),
    (te.max, torch.amax),
    (te.min, torch.amin),
    (PRODUCT, torch.prod),
]


def _unary(chance):
    ours, theirs = chance.choice(UNARY)
    return (lambda x, y: te.compute(x.shape, lambda i, j: ours(x[i, j])), lambda x, y: theirs(x))


def _binary(chance):
    ours, theirs = chance.choice(BINARY)
    return (lambda x, y: te.compute(x.shape, lambda i, j: ours(x[i, j], y[i, j])), theirs)


def _reduced_and_broadcast(chance):
    (reduce, twin), (join, twin_join) = chance.choice(REDUCTIONS), chance.choice(BINARY)
    axis = chance.randrange(2)

    def ours(x, y):
        r = te.reduce_axis((0, x.shape[axis]))
        at = (lambda i: x[r, i]) if axis == 0 else (lambda i: x[i, r])
        line = te.compute((x.shape[1 - axis],), lambda i: reduce(at(i), axis=r))
        return te.compute(x.shape, lambda i, j: join(y[i, j], line[j if axis == 0 else i]))

    return ours, lambda x, y: twin_join(y, twin(x, axis, keepdim=True).expand_as(y))


def _window(chance):
    """Along rows, with any stride, dilation and offset, and a border of any kind."""
    reduce, twin = chance.choice(REDUCTIONS)
    stride, dilation = chance.choice([-2, -1, 1, 1, 2, 3]), chance.choice([-1, 1, 1, 2])
    width, offset, divisor = chance.randint(1, 4), chance.randint(-4, 4), chance.choice([1, 1, 2])
    border = chance.choice(["clamp", "wrap", "pad"])

    def ours(x, y):
        n, r = x.shape[1], te.reduce_axis((0, width))

        def at(i, j):
            k = (j * stride + r * dilation + offset) // divisor
            if border == "pad":
                return te.if_then_else(te.all(k >= 0, k < n), x[i, k], 0.5)
            return x[i, k % n if border == "wrap" else te.max(te.min(k, n - 1), 0)]

        return te.compute(x.shape, lambda i, j: reduce(at(i, j), axis=r))

    def theirs(x, y):
        n = x.shape[1]
        k = (torch.arange(n)[:, None] * stride + torch.arange(width) * dilation + offset) // divisor
        found = x[:, k % n if border == "wrap" else k.clamp(0, n - 1)]
        return twin(found.where((k >= 0) & (k < n), 0.5) if border == "pad" else found, 2)

    return ours, theirs


def _products(chance):
    def ours(x, y):
        (m, n), k, r = x.shape, te.reduce_axis((0, x.shape[1])), te.reduce_axis((0, x.shape[0]))
        scores = te.compute((m, m), lambda i, j: te.sum(x[i, k] * y[j, k], k))
        return te.compute((m, n), lambda i, j: te.sum(te.tanh(scores[i, r]) * x[r, j], r))

    return ours, lambda x, y: (x @ y.T).tanh() @ x


def _reshaped(chance):
    return (
        lambda x, y: topi.reshape(topi.transpose(x), x.shape),
        lambda x, y: x.T.reshape(x.shape),
    )


def _gathered(chance):
    """By indices that are data."""

    def ours(x, y):
        ids = te.compute(x.shape, lambda i, j: (y[i, j] > 0.125).astype("int32"))
        return te.compute(x.shape, lambda i, j: x[ids[i, j], j] * y[i, j])

    return ours, lambda x, y: x.gather(0, (y > 0.125).long()) * y


STAGES = [_unary, _unary, _binary, _reduced_and_broadcast, _window, _window]
STAGES += [_products, _reshaped, _gathered]


def random_kernel(seed):
    """A function of two te matrices of one shape, the same in torch, and a shape to try."""
    chance = random.Random(seed)
    steps = [
        (chance.choice(STAGES)(chance), chance.randrange(count))
        for count in range(2, 2 + chance.randint(2, 4))
    ]

    def in_language(which):
        def function(x, y):
            values = [y, x]
            for stage, other in steps:
                values.append(stage[which](values[-1], values[other]))
            return values[-1]

        return function

    return in_language(0), in_language(1), (chance.randint(2, 4), chance.randint(1, 7))
