"""Common operators at their edges, where TVM's conventions aren't torch's."""

import functools
import math

import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from support.comparison import Case, Verdict, judge

NAN, INF = math.nan, math.inf
ODD = tensor([NAN, -INF, INF, -0.0, 0.0, 1.0, -2.5, NAN])
BYTES = tensor([250, 10, 128], dtype=torch.uint8)
FLAGS = tensor([True, False, True])
INTEGERS = tensor([7, -7, 3, 0])


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


IMAGE, MATRIX, FILTERS = values(1, 2, 6, 7), values(4, 5), values(2, 2, 3, 3)
RECURRENT = [
    kind(2, 3).requires_grad_(False) for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
]

# By kind and name: a function, and its arguments. The cases of one kind share a model.
# fmt: off
KINDS = {
    "promotion": {
        "uint8 / 255": (lambda x: x / 255, BYTES),
        "int64 * 0.5": (lambda x: x * 0.5, INTEGERS),
        "bool * -1e4": (lambda x: x * -1e4, FLAGS),
        "int64 >= 3.5": (lambda x: x >= 3.5, INTEGERS),
        "uint8 with wide numbers": (lambda x: (x > -1, x == 506, x < 300, x - 20, 1 - x), BYTES),
        "uint8 + int8": (torch.add, BYTES, tensor([-100, 100, 1], dtype=torch.int8)),
        "bool + bool": (lambda x, y: (x + y, x * y, x + 1), FLAGS, FLAGS.roll(1)),
        "0-d operands": (lambda x, y: (x * y, x.half() * y), INTEGERS, tensor(0.1).double()),
        "functions of integers": (lambda x: (x.sqrt(), x.sigmoid(), 2.0**x, x**0.5), INTEGERS),
        "where": (lambda c, x: torch.where(c, x, 0.5), FLAGS, BYTES),
        "clamp": (lambda x: x.clamp(0.5, 3.5), INTEGERS),
        "cat": (lambda x, y: torch.cat([x, y]), INTEGERS, ODD),
        "large integers": (lambda x: (x + 2**40, x // 3, x == 2**53), tensor([2**53 + 1, -5])),
        "float64 numbers": (lambda x: (x * 0.1, x + 1e-300, x * 1e300), ODD.double()),
        "float16 scaled": (lambda x: (x * 1e5, x / 1e5), tensor([0.25, 6e4]).half()),
    },
    "accumulators": {
        "uint8 cumsum": (lambda x: (x.cumsum(0), x.cumprod(0), x.sum(), x.prod()), BYTES),
        "bool sum": (lambda x: (x.sum(), x.cumsum(0)), FLAGS),
        "float16 ones": (lambda x: (x.sum(), x.mean(), x.cumsum(0)), torch.ones(4096).half()),
        "float16 product": (lambda x: x[None] @ x[:, None], torch.ones(4096).half()),
        "bfloat16": (lambda x: (x.sum(), x.softmax(0), x.norm()), torch.ones(4096).bfloat16()),
        "float16 pooling": (lambda x: F.avg_pool2d(x, 64), torch.ones(1, 64, 64).half()),
        "float16 layer norm": (lambda x: F.layer_norm(x, [512]), values(2, 512).half() * 300),
        "a long sum": (lambda x: x.expand(2**12, -1).sum(), torch.full([2**13], 0.1)),
    },
    "arguments": {
        "alpha": (lambda x: (x.add(10, alpha=2), x.sub(x, alpha=3), torch.rsub(x, 1, alpha=2)),
                  tensor([1.0])),
        "divisor_override": (lambda x: F.avg_pool2d(x, 2, divisor_override=3), IMAGE),
        "count_include_pad": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), IMAGE),
        "return_indices": (lambda x: F.max_pool2d(x, 3, 2, 1, 1, True, True), IMAGE),
        "antialias": (lambda x: [F.interpolate(x, (3, 3), mode=mode, antialias=True)
                                 for mode in ("bilinear", "bicubic")], IMAGE),
        "dropout when not training": (lambda x: F.dropout(x, 0.5, training=False), MATRIX),
        "beta": (lambda x: torch.addmm(x[0, :4], x, x.T, beta=0.5, alpha=2), MATRIX),
        "softplus": (lambda x: F.softplus(x, beta=3, threshold=1), MATRIX),
        "correction": (lambda x: (x.var(1, correction=2), x.std(0, correction=0)), MATRIX),
        "dtype": (lambda x: x.softmax(0, dtype=torch.float32), MATRIX.half()),
        "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=2),
                      IMAGE),
        "cross entropy": (lambda x, y: F.cross_entropy(x, y, ignore_index=1, label_smoothing=0.1),
                          MATRIX, tensor([0, 1, 4, 2])),
    },
    "conventions": {
        "nearest": (lambda x: F.interpolate(x, 4), torch.arange(6.0).view(1, 1, 6)),
        "a factor": (lambda x: [F.interpolate(x, scale_factor=1.7, mode=mode)
                                for mode in ("nearest", "bilinear", "bicubic", "area")], IMAGE),
        "1 // 0.1": (lambda x: (x // 0.1, x % 0.1, x.fmod(-0.3)), tensor([1.0, -1.0, 0.5])),
        "signs": (lambda x: (x // -2, x % -2, x.fmod(2), x.div(2, rounding_mode="trunc")),
                  INTEGERS),
        "the lowest over -1": (lambda x, y: x % y, tensor([-(2**63)]), tensor([-1])),
        "halves": (torch.round, tensor([0.5, 1.5, 2.5, -0.5])),
        "ties": (lambda x: (x.argmax(), x.argmin(), *x.sort(stable=True, descending=True)),
                 tensor([1, 3, 3, 1])),
        "median": (torch.median, tensor([1.0, 2.0, 3.0, 4.0])),
        "powers": (lambda x: (x**2, x**0, x**41, x**x.abs(), x[0] ** x[2], (-2.0) ** x, 3**x.abs(),
                              (x % 4 - 1) ** x), INTEGERS),
    },
    "NaN and infinity": {
        "softmax's gradient": (lambda g, y: torch._softmax_backward_data(g, y, 0, torch.float32),
                               tensor([INF, 1.0, 2.0]), tensor([0.25, 0.5, 0.25])),
        "activations": (lambda x: (x.relu(), F.relu6(x), F.leaky_relu(x), F.elu(x), x.tanh(),
                                   x.sigmoid(), F.hardsigmoid(x), F.softplus(x)), ODD),
        "comparisons": (lambda x: (x != x, x == x, ~(x < 0), x >= x, x.bool()), ODD),
        "identities": (lambda x: (x - x, x * 0, x / x, 1 / (x + 0.0), 1 / -x), ODD),
        "extremes": (lambda x: (x.argmax(), x.argmin(), x.max(), *x.min(0), x.clamp(-1, 1),
                                x.maximum(x.flip(0)), *x.cummax(0)), ODD),
        "order": (lambda x: (*x.sort(stable=True), x.topk(3).values, x.median()), ODD),
        "all -inf": (lambda x: (x.max(), x.argmax(), x.logsumexp(0), x.softmax(0),
                                F.max_pool1d(x[None], 2, padding=1)), torch.full([4], -INF)),
        "distances": (lambda x: [torch.cdist(x.view(4, 2), x.view(4, 2)[2:3], p)
                                 for p in (0, 1, 2, 3, INF)], ODD),
        "sampling outside": (lambda x, grid: [
            F.grid_sample(x.log(), grid, mode, padding, False)
            for mode in ("nearest", "bilinear") for padding in ("zeros", "reflection")
        ], IMAGE.where(IMAGE[0, 0, 0, 0] != IMAGE, -1), 2 * values(1, 3, 3, 2)),
        "margins": (F.multi_margin_loss, ODD.view(2, 4), torch.tensor([1, 2])),
        "pooling": (lambda x: F.max_pool2d(x.view(1, 2, 4), (1, 2)), ODD),
        "a masked row": (lambda x, m: F.scaled_dot_product_attention(x, x, x, m),
                         IMAGE, torch.ones(6, 6).tril(-1).bool()),
    },
    "cancellation": {
        "small": (lambda x: [f(x) / x for f in (torch.log1p, torch.expm1, torch.tanh, torch.sinh,
                                                torch.asinh, torch.atanh, torch.erf, F.elu)],
                  tensor([1e-8, -1e-8, 1e-5, 1e-3])),
        "large": (lambda x: (F.softplus(x), F.logsigmoid(x), x.tanh(), x.asinh(), x.logaddexp(x),
                             x.log_softmax(0)), tensor([200.0, -200.0, 1e20])),
        "a mean of 1000": (lambda x: (F.group_norm(x, 1), F.layer_norm(x, [7]), F.instance_norm(x),
                                      x.var(), x.std(-1)), IMAGE + 1000),
        "long rows": (lambda x: [F.layer_norm(y, y.shape[1:]) for y in (x, x[:, :4096])],
                      torch.stack([values(9000) + 1000, torch.full([9000], 1000.1)])),
        "an outlier": (lambda x: (F.layer_norm(x, [4096]), x.div(200).softmax(0) * 4096),
                       torch.cat([tensor([500.0]), values(4095)])),
    },
    "indices": {
        "from the end": (lambda x, i: x[torch.arange(2), i], MATRIX, tensor([-1, -1])),
        "a list": (lambda x: x[torch.arange(2), [-1, -1]], MATRIX),
        "take": (torch.take, MATRIX, tensor([-1, 0, -20])),
        "put": (lambda x, i: x.index_put([i], x[0]), MATRIX, tensor([-1, 1], dtype=torch.int32)),
        "repeated": (lambda x, i: x.index_put([i], x[0], True), MATRIX, tensor([-1, 3, 3])),
        "slices past the ends": (lambda x: (x[-9:9], x[3:1], x[:, 7:], x[::3, -2::2]), MATRIX),
    },
    "layers": {
        "masked_select": (lambda x: x.masked_select(x[0] > 0), MATRIX),
        "isin": (torch.isin, INTEGERS, tensor([3, 7])),
        "isin, of many": (lambda x: torch.isin(x, torch.arange(99.0), invert=True), ODD),
        "searchsorted": (lambda x, y: [torch.searchsorted(y.sort()[0], x, right=right)
                                       for right in (False, True)], ODD, MATRIX[0].round()),
        "bilinear": (F.bilinear, MATRIX[:, :3], MATRIX[:, 2:], FILTERS[0]),
        "flat indices": (lambda x, i: (x.take(i), x.put(i, x[0, :2]), x.angle(), F.pdist(x)),
                         MATRIX, torch.tensor([7, -1])),
        "masked_scatter": (lambda x: x.masked_scatter(x[0] > 0, -x.T), MATRIX),
        "recurrent": (lambda x: [layer(x[0]) for layer in RECURRENT], IMAGE[..., :3, :2]),
        "transposed convolutions": (lambda x, w: [
            F.conv_transpose2d(x, weight, None, 2, 1, 1, groups=2) for weight in (FILTERS, w)
        ], IMAGE, FILTERS.log()),
        "sparse": (lambda x: torch.sparse.mm(x.relu().to_sparse(), x.T), MATRIX),
        "windows": (lambda x: [x * f(5) for f in (torch.hamming_window, torch.hann_window)] +
                    [torch.hamming_window(5, False, 0.6, 0.4), torch.hamming_window(1)], MATRIX),
    },
}
# fmt: on


def case(name, function, *tensors):
    return Case(name, lambda *xs: torch.utils._pytree.tree_leaves(function(*xs)), list(tensors))


@functools.cache
def verdicts(kind):
    cases = [case(name, *parts) for name, parts in KINDS[kind].items()]
    return dict(zip(KINDS[kind], judge(cases), strict=True))


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in KINDS[kind]])
def test_the_result_is_torchs(kind, name):
    assert verdicts(kind)[name] == (Verdict.RIGHT, "")
