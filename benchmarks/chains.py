"""Chains of reductions: attention, linear cross-entropy and pairwise distances.

Their times are suites of `python -m benchmarks`. `python -m benchmarks.chains` prints their memory.
"""

import concurrent.futures
import ctypes
import functools
import math
import multiprocessing
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import torch
from torch.nn import functional

import dlhub
from benchmarks import gradients, kernels
from benchmarks.irregular import Traced
from benchmarks.timing import Case
from benchmarks.workloads import Function


def _attention(xp: Any, q: Any, k: Any, v: Any, reach: float | None = None) -> Any:
    """With a `reach`, a query sees only so many keys, up to its own."""
    scores = q @ k.mT * 0.125
    if reach is not None:
        i, j = xp.arange(q.shape[-2])[:, None], xp.arange(k.shape[-2])
        seen = j <= i if math.isinf(reach) else (j <= i) & (i < j + reach)
        scores = xp.where(seen, scores, -math.inf)
    powers = xp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def _grouped(xp: Any, q: Any, k: Any, v: Any) -> Any:
    return _attention(xp, q, xp.repeat(k, 4, axis=1), xp.repeat(v, 4, axis=1), math.inf)


def _torch_window(q: Any, k: Any, v: Any) -> Any:
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril().triu(-255)
    return functional.scaled_dot_product_attention(q, k, v, seen)


def _cross_entropy(xp: Any, x: Any, w: Any, labels: Any) -> Any:
    logits = x @ w.T
    top = logits.max(-1)
    totals = xp.log(xp.exp(logits - top[:, None]).sum(-1)) + top
    return totals - logits[xp.arange(x.shape[0]), labels]


def _kernel_sums(xp: Any, a: Any, b: Any) -> Any:
    """A Gaussian kernel's totals over each row and over each column."""
    near = xp.exp(-((a[:, None] - b) ** 2).sum(-1))
    return near.sum(1) + xp.sqrt(near.sum(0) + 1).mean()


def _workload(function: Function, in_torch: Function, inputs: str, **sizes: int) -> Traced:
    ours, in_jax = (functools.partial(function, xp) for xp in (dlhub.xp, jnp))
    return Traced(ours, in_torch, in_jax, inputs, sizes)


_HEADS = "b h n d, b h n d, b h n d"
_causal = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
CHAINS = {
    "Causal attention, n = 4096": _workload(
        functools.partial(_attention, reach=math.inf), _causal, _HEADS, b=1, h=8, n=4096, d=64
    ),
    "Attention, n = 1024": _workload(
        _attention, functional.scaled_dot_product_attention, _HEADS, b=2, h=8, n=1024, d=64
    ),
    "Attention in a window of 256, n = 2048": _workload(
        functools.partial(_attention, reach=256), _torch_window, _HEADS, b=1, h=8, n=2048, d=64
    ),
    "Causal attention with grouped heads, n = 2048": _workload(
        _grouped,
        functools.partial(_causal, enable_gqa=True),
        "b 8 n d, b 2 n d, b 2 n d",
        b=1,
        n=2048,
        d=64,
    ),
    "Linear cross-entropy, 2048 by 32000": _workload(
        _cross_entropy,
        lambda x, w, labels: functional.cross_entropy(x @ w.T, labels.long(), reduction="none"),
        "n d, v d, n #v",
        n=2048,
        v=32000,
        d=128,
    ),
    "Pairwise distances, 6000 by 8000": _workload(
        _kernel_sums, functools.partial(_kernel_sums, torch), "n 3, m 3", n=6000, m=8000
    ),
}


def forward() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    for name, workload in CHAINS.items():
        yield name, *kernels.contenders(workload), 2


def training() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    for name, workload in CHAINS.items():
        yield name, *gradients.contenders(workload), 1.3 if "4096" in name else 2


def _resident(field: str) -> float:
    """In MiB, as Linux reports it."""
    (amount,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(amount) / 1024


def _extra_memory(name: str, is_ours: bool) -> float:
    """The most that a forward and backward pass hold beyond their inputs and results, in MiB."""
    workload = CHAINS[name]
    function = workload.kernel() if is_ours else workload.torch

    def step(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        result = function(*tensors)
        return [result, seed := torch.ones_like(result), *torch.autograd.grad(result, leaves, seed)]

    # A smaller call compiles the same code, and starts the threads.
    smaller = {size: n // 8 + 5 if n > 1000 else n for size, n in workload.sizes.items()}
    step([*map(torch.from_numpy, replace(workload, sizes=smaller).arrays())])
    tensors = [*map(torch.from_numpy, workload.arrays())]
    ctypes.CDLL(None).malloc_trim(0)  # or the call could use what the compiler has freed
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = _resident("VmRSS")
    results = step(tensors)
    return _resident("VmHWM") - before - sum(x.nbytes for x in results) / 2**20


if __name__ == "__main__":
    print("| Extra memory, with backward | dlhub | torch eager |\n|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for case in CHAINS:
            amounts = processes.map(_extra_memory, [case, case], [True, False])
            print(f"| {case} | {' | '.join(f'{x:.0f} MiB' for x in amounts)} |", flush=True)
