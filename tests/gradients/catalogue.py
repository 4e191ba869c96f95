"""Kernels of every kind that has a derived gradient, each beside the same in torch."""

import functools
from typing import NamedTuple

import torch
from torch.nn import functional as F
from tvm import te, topi

import dlhub


class Case(NamedTuple):
    te: object
    torch: object
    signature: str
    shapes: list


def over(extent):
    return te.reduce_axis((0, extent))


def each(function):
    return lambda x: te.compute(x.shape, lambda *i: function(x(*i)))


def matmul(a, b):
    k = over(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


def rms_norm(x, w, eps=1e-5):
    d, k = x.shape[-1], over(x.shape[-1])
    total = te.compute(x.shape[:-1], lambda *i: te.sum(x(*i, k) * x(*i, k), k))
    scale = te.compute(total.shape, lambda *i: te.rsqrt(total(*i) / d + eps))
    return te.compute(x.shape, lambda *i: (x(*i) * scale(*i[:-1]) * w[i[-1]]).astype(x.dtype))


def gather(table, ids):
    return te.compute((*ids.shape, table.shape[1]), lambda *i: table[ids(*i[:-1]), i[-1]])


def clamped_blur(x):
    n, r = x.shape[0], over(5)
    return te.compute(
        x.shape, lambda i: te.sum(x[te.max(te.min(i + r - 2, n - 1), 0)] * (r + 1.0), r)
    )


def torch_blur(x):
    padded = F.pad(x[None, None], (2, 2), "replicate")[0, 0]
    return padded.unfold(0, 5, 1) @ torch.arange(1.0, 6.0, dtype=x.dtype)


def running_sum(x):
    r = over(x.shape[0])
    return te.compute(x.shape, lambda i: te.sum(te.if_then_else(r <= i, x[r], 0.0), r))


def upsampled(x):
    return te.compute((2 * x.shape[0],), lambda i: x[i // 2] * x[i // 2])


def depthwise(x, w):
    r, shape = over(3), (x.shape[0], x.shape[1] - 2)
    return te.compute(shape, lambda c, i: te.sum(x[c, i + r] * w[c, r], r))


def conv(stride, padding, dilation):
    return Case(
        lambda x, w: topi.nn.conv2d_nchw(x, w, stride, padding, dilation),
        lambda x, w: F.conv2d(x, w, None, stride, padding, dilation),
        "x: T[n, 2, h, v], w: T[3, 2, 3, 3]",
        [(2, 2, 7, 6), (3, 2, 3, 3)],
    )


def pool(kind, twin):
    return Case(
        lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind),
        lambda x: twin(x, 3, 2, 1),
        "x: T[n, c, h, w]",
        [(1, 2, 6, 5)],
    )


ROWS, VECTOR = ("x: T[m, n]", [(3, 4)]), ("x: T[n]", [(7,)])
CASES = {
    "matmul": Case(matmul, torch.matmul, "a: T[m, k], b: T[k, n]", [(3, 4), (4, 5)]),
    "rms norm": Case(
        rms_norm,
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
        "x: T[*s, d], w: T[d]",
        [(2, 3, 4), (4,)],
    ),
    "softmax": Case(lambda x: topi.nn.softmax(x), lambda x: x.softmax(-1), *ROWS),
    "product": Case(lambda x: topi.prod(x, 1), lambda x: x.prod(1), *ROWS),
    "extremes": Case(
        lambda x: (topi.max(x, 0), topi.min(x)), lambda x: (x.amax(0), x.amin()), *ROWS
    ),
    "broadcast": Case(
        lambda x, y: x * y, torch.mul, "x: T[m, 1, n], y: T[k, 1]", [(2, 1, 3), (4, 1)]
    ),
    "reshape": Case(
        lambda x: topi.reshape(x * x, (x.shape[1], x.shape[0])),
        lambda x: (x * x).reshape(x.shape[::-1]),
        *ROWS,
    ),
    "concatenate": Case(
        lambda x, y: topi.concatenate([x, topi.exp(y)]),
        lambda x, y: torch.cat([x, y.exp()]),
        "x: T[m], y: T[n]",
        [(3,), (4,)],
    ),
    "diagonal": Case(
        lambda x: te.compute(x.shape[:1], lambda i: x[i, i] * x[i, 0]),
        lambda x: x.diagonal() * x[:, 0],
        "x: T[n, n]",
        [(3, 3)],
    ),
    "pairs": Case(
        lambda x: te.compute((x.shape[0] // 2,), lambda i: x[2 * i] * x[2 * i + 1]),
        lambda x: x[:-1:2] * x[1::2],
        *VECTOR,
    ),
    "reversed": Case(lambda x: x * topi.flip(x), lambda x: x * x.flip(0), *VECTOR),
    "rolled": Case(
        lambda x: te.compute(x.shape, lambda i: x[i] * x[(i + 3) % x.shape[0]]),
        lambda x: x * x.roll(-3),
        *VECTOR,
    ),
    "upsampled": Case(upsampled, lambda x: x.repeat_interleave(2) ** 2, *VECTOR),
    "clamped window": Case(clamped_blur, torch_blur, *VECTOR),
    "running sum": Case(running_sum, lambda x: x.cumsum(0), *VECTOR),
    "convolution": conv(1, 1, 1),
    "strided convolution": conv(2, 1, 1),
    "dilated convolution": conv(3, 2, 2),
    "depthwise convolution": Case(
        depthwise,
        lambda x, w: F.conv1d(x, w[:, None], groups=len(w)),
        "x: T[c, n], w: T[c, 3]",
        [(2, 7), (2, 3)],
    ),
    "max pooling": pool("max", F.max_pool2d),
    "average pooling": pool("avg", functools.partial(F.avg_pool2d, count_include_pad=True)),
}


@functools.cache
def kernel(name):
    return dlhub.kernel(CASES[name].te, CASES[name].signature)


def random(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def leaves(name, dtype=torch.float64):
    shapes = CASES[name].shapes
    return tuple(random(*s, seed=i, dtype=dtype).requires_grad_() for i, s in enumerate(shapes))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_same_derivatives(ours, theirs, inputs, *, forward=True):
    """The values, the gradients and the tangents, for random seeds."""
    results = [as_tuple(function(*inputs)) for function in (ours, theirs)]
    torch.testing.assert_close(*results)
    grads = [random(*y.shape, seed=9 + i, dtype=y.dtype) for i, y in enumerate(results[0])]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, grads, materialize_grads=True) for each in results)
    )
    if forward:
        tangents = tuple(random(*x.shape, seed=5 + i, dtype=x.dtype) for i, x in enumerate(inputs))
        torch.testing.assert_close(*(torch.func.jvp(f, inputs, tangents) for f in (ours, theirs)))
