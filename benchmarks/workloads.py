"""Ordinary kernels, written in te with symbolic sizes, beside the same in torch and JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional
from tvm import te, tirx, topi

import dlhub

Function = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    """A function of te tensors, its twins in torch and JAX, and what to give them.

    `inputs` names each one's sizes, as in "m k, k n", and `sizes` has their values. A literal
    size is static. An input marked "#n" holds indices below n, and one marked "^n" holds offsets
    that rise from 0 to n. Any other has the type `dtype`.
    """

    te: Function
    torch: Function
    jax: Function
    inputs: str
    sizes: dict[str, int]
    dtype: str = "float32"

    def kernel(self) -> dlhub.Kernel:
        return dlhub.kernel(self.function())

    def function(self) -> tirx.PrimFunc:
        symbols = {name: te.var(name, "int64") for name in self.sizes}
        tensors = [
            te.placeholder(
                [symbols[size] if size in symbols else int(size) for size in shape],
                "int32" if limit else self.dtype,
                f"x{position}",
            )
            for position, (shape, limit) in enumerate(self._inputs())
        ]
        return te.create_prim_func([*tensors, self.te(*tensors)])

    def arrays(self) -> list[np.ndarray]:
        random, arrays = np.random.default_rng(0), []
        for shape, limit in self._inputs():
            sizes = [self.sizes.get(size) or int(size) for size in shape]
            if not limit:
                numbers = random.standard_normal(sizes, dtype=np.float32)
                arrays.append((numbers * 20 if "int" in self.dtype else numbers).astype(self.dtype))
                continue
            arrays.append(random.integers(self.sizes[limit[1:]], size=sizes, dtype=np.int32))
            if limit[0] == "^":
                arrays[-1].sort()
                arrays[-1][[0, -1]] = 0, self.sizes[limit[1:]]
        return arrays

    def _inputs(self) -> list[tuple[list[str], str]]:
        """Each input's sizes, and its mark if it has one."""
        parts = [part.split() for part in self.inputs.split(",")]
        return [(each[:-1], each[-1]) if each[-1][0] in "#^" else (each, "") for each in parts]


def _over(extent: Any) -> Any:
    return te.reduce_axis((0, extent))


def _matmul(a: Any, b: Any) -> Any:
    k = _over(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


def _transposed_matmul(a: Any, b: Any) -> Any:
    k = _over(a.shape[0])
    return te.compute((a.shape[1], b.shape[1]), lambda i, j: te.sum(a[k, i] * b[k, j], k))


def _linear_relu(x: Any, w: Any, b: Any) -> Any:
    k = _over(x.shape[1])
    y = te.compute((x.shape[0], w.shape[0]), lambda i, j: te.sum(x[i, k] * w[j, k], k))
    return te.compute(y.shape, lambda i, j: te.max(y[i, j] + b[j], 0.0))


def _scores(q: Any, keys: Any) -> Any:
    d, shape = _over(q.shape[2]), (*q.shape[:2], keys.shape[1])
    return te.compute(shape, lambda h, i, j: te.sum(q[h, i, d] * keys[h, j, d], d))


def _matvec(a: Any, x: Any) -> Any:
    k = _over(a.shape[1])
    return te.compute(a.shape[:1], lambda i: te.sum(a[i, k] * x[k], k))


def _manhattan(a: Any, b: Any) -> Any:
    k = _over(a.shape[1])
    return te.compute((a.shape[0], b.shape[0]), lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k))


def _gelu(x: Any) -> Any:
    return te.compute(x.shape, lambda i, j: 0.5 * x[i, j] * (1.0 + te.erf(x[i, j] * 0.5**0.5)))


def _row_mean(x: Any, term: Function) -> Any:
    k = _over(x.shape[1])
    total = te.compute(x.shape[:1], lambda i: te.sum(term(i, k), k))
    return te.compute(x.shape[:1], lambda i: total[i] / x.shape[1].astype("float32"))


def _layer_norm(x: Any, w: Any, b: Any) -> Any:
    mean = _row_mean(x, lambda i, k: x[i, k])
    variance = _row_mean(x, lambda i, k: (x[i, k] - mean[i]) * (x[i, k] - mean[i]))
    scale = te.compute(mean.shape, lambda i: te.rsqrt(variance[i] + 1e-5))
    return te.compute(x.shape, lambda i, j: (x[i, j] - mean[i]) * scale[i] * w[j] + b[j])


def _rms_norm(x: Any, w: Any) -> Any:
    square = _row_mean(x, lambda i, k: x[i, k] * x[i, k])
    return te.compute(x.shape, lambda i, j: x[i, j] * te.rsqrt(square[i] + 1e-5) * w[j])


def _laplacian(x: Any) -> Any:
    def at(i: Any, j: Any) -> Any:
        return x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2] - 4.0 * x[i + 1, j + 1]

    return te.compute((x.shape[0] - 2, x.shape[1] - 2), at)


def _sliced_laplacian(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4.0 * x[1:-1, 1:-1]


def _jax_conv(x: Any, w: Any, stride: int = 1, groups: int = 1) -> Any:
    padding = [(w.shape[-1] // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(x, w, (stride,) * 2, padding, feature_group_count=groups)


def _depthwise(x: Any, w: Any) -> Any:
    padded, y, z = topi.nn.pad(x, [0, 0, 1, 1]), _over(3), _over(3)
    return te.compute(
        x.shape, lambda n, c, i, j: te.sum(padded[n, c, i + y, j + z] * w[c, 0, y, z], [y, z])
    )


def _jax_pool(x: Any) -> Any:
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)


def _both(te_form: Function, other: Function, inputs: str, **sizes: int) -> Workload:
    """A workload that torch and JAX spell alike."""
    return Workload(te_form, other, other, inputs, sizes)


_ROWS = {"m": 2048, "n": 1000}
WORKLOADS: dict[str, Workload] = {
    "x * y + z": _both(
        lambda x, y, z: x * y + z, lambda x, y, z: x * y + z, "m n, m n, m n", **_ROWS
    ),
    "bias and ReLU": Workload(
        lambda x, b: topi.nn.relu(x + b),
        lambda x, b: torch.relu(x + b),
        lambda x, b: jax.nn.relu(x + b),
        "m n, n",
        {"m": 4096, "n": 1000},
    ),
    "GELU": Workload(_gelu, functional.gelu, lambda x: jax.nn.gelu(x, False), "m n", _ROWS),
    "SiLU": Workload(lambda x: x * topi.sigmoid(x), functional.silu, jax.nn.silu, "m n", _ROWS),
    "tanh": Workload(topi.tanh, torch.tanh, jnp.tanh, "m n", _ROWS),
    "sin": Workload(topi.sin, torch.sin, jnp.sin, "m n", _ROWS),
    "sum": _both(topi.sum, lambda x: x.sum(), "m n", m=4096, n=2000),
    "row sums": _both(lambda x: topi.sum(x, 1), lambda x: x.sum(1), "m n", m=4096, n=2000),
    "column sums": _both(lambda x: topi.sum(x, 0), lambda x: x.sum(0), "m n", m=4096, n=2000),
    "row maxima": Workload(
        lambda x: topi.max(x, 1),
        lambda x: x.amax(1),
        lambda x: x.max(1),
        "m n",
        {"m": 4096, "n": 2000},
    ),
    "softmax": Workload(topi.nn.softmax, lambda x: x.softmax(-1), jax.nn.softmax, "m n", _ROWS),
    "layer norm": Workload(
        _layer_norm,
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        lambda x, w, b: jax.nn.standardize(x, epsilon=1e-5) * w + b,
        "m n, n, n",
        _ROWS,
    ),
    "RMS norm": Workload(
        _rms_norm,
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
        "m n, n",
        _ROWS,
    ),
    "a @ b": _both(_matmul, lambda a, b: a @ b, "m k, k n", m=512, k=512, n=512),
    "a.T @ b, ragged": _both(
        _transposed_matmul, lambda a, b: a.T @ b, "k m, k n", m=771, k=650, n=333
    ),
    "linear and ReLU": Workload(
        _linear_relu,
        lambda x, w, b: torch.relu(functional.linear(x, w, b)),
        lambda x, w, b: jax.nn.relu(x @ w.T + b),
        "m k, n k, n",
        {"m": 128, "k": 384, "n": 1536},
    ),
    "attention scores": _both(_scores, lambda q, k: q @ k.mT, "h n d, h n d", h=12, n=197, d=64),
    "matrix by vector": _both(_matvec, lambda a, x: a @ x, "m k, k", m=4096, k=2000),
    "Manhattan distances": Workload(
        _manhattan,
        lambda a, b: torch.cdist(a, b, p=1),
        lambda a, b: abs(a[:, None] - b).sum(-1),
        "m k, n k",
        {"m": 512, "n": 512, "k": 128},
    ),
    "3 x 3 convolution": Workload(
        lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1),
        lambda x, w: functional.conv2d(x, w, padding=1),
        _jax_conv,
        "n 64 h w, 64 64 3 3",
        {"n": 2, "h": 56, "w": 56},
    ),
    "7 x 7 convolution, stride 2": Workload(
        lambda x, w: topi.nn.conv2d_nchw(x, w, 2, 3, 1),
        lambda x, w: functional.conv2d(x, w, stride=2, padding=3),
        lambda x, w: _jax_conv(x, w, stride=2),
        "n 3 h w, 64 3 7 7",
        {"n": 2, "h": 224, "w": 224},
    ),
    "depthwise convolution": Workload(
        _depthwise,
        lambda x, w: functional.conv2d(x, w, padding=1, groups=len(w)),
        lambda x, w: _jax_conv(x, w, groups=len(w)),
        "n c h w, c 1 3 3",
        {"n": 4, "c": 128, "h": 56, "w": 56},
    ),
    "max pooling": Workload(
        lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"),
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        _jax_pool,
        "n c h w",
        {"n": 4, "c": 64, "h": 112, "w": 112},
    ),
    "five-point stencil": _both(_laplacian, _sliced_laplacian, "m n", **_ROWS),
    "transpose": Workload(topi.transpose, lambda x: x.T.contiguous(), lambda x: x.T, "m n", _ROWS),
    "NCHW to NHWC": Workload(
        lambda x: topi.transpose(x, (0, 2, 3, 1)),
        lambda x: x.permute(0, 2, 3, 1).contiguous(),
        lambda x: x.transpose(0, 2, 3, 1),
        "n c h w",
        {"n": 8, "c": 96, "h": 56, "w": 56},
    ),
    "embedding lookup": Workload(
        lambda table, ids: te.compute((*ids.shape, table.shape[1]), lambda i, j: table[ids[i], j]),
        lambda table, ids: functional.embedding(ids, table),
        lambda table, ids: table[ids],
        "v d, n #v",
        {"v": 30000, "d": 384, "n": 8192},
    ),
}
