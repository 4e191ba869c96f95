"""Derived gradients against torch's own, and what a generic, mapped or tracked call costs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from tvm import topi

import dlhub
from benchmarks.timing import Case, Contender
from benchmarks.workloads import WORKLOADS, Workload


def training() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    for name, workload in WORKLOADS.items():
        yield name, *contenders(workload), 4


def contenders(workload: Workload) -> tuple[Contender, Contender]:
    """The forward pass and the gradient of every float input. They are checked to agree first."""
    tensors = [torch.from_numpy(array).clone() for array in workload.arrays()]
    ours, theirs = (_step(f, tensors) for f in (dlhub.kernel(workload.function()), workload.torch))
    for found, expected in zip(ours(), theirs(), strict=True):
        # Rounding may put a value on the other side of a ReLU.
        assert (found - expected).norm() <= 1e-2 * expected.norm()
    return ours, theirs


def _step(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    grad = torch.randn(function(*tensors).shape, generator=torch.Generator().manual_seed(0))
    return lambda: torch.autograd.grad(function(*tensors), leaves, grad)


def calls() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    declared, inferred = dlhub.kernel(topi.multiply, "x: T[*s], y: T[*s]"), dlhub.kernel(_product)
    for kind, generic in [("with a signature", declared), ("with none", inferred)]:
        for name, x in [("NumPy", np.ones(16, np.float32)), ("torch", torch.ones(16))]:
            ours, plain = (functools.partial(k, x, x) for k in (generic, generic.specialize(x, x)))
            yield f"Generic {kind}, 16 floats of {name} / ordinary kernel", ours, plain, 1.5
    yield from _mapped()
    pair = [torch.ones(16), torch.ones(16)]
    for kind, kernel in [("ordinary", declared.specialize(*pair)), ("generic", declared)]:
        label = f"Tracked {kind} call and backward, 16 floats / torch.mul"
        yield label, _step(kernel, pair), _step(torch.mul, pair), 2


def _product(x: Any, y: Any) -> Any:
    return x * y


def _mapped() -> Iterator[Case]:
    """Many small examples, where a loop would cost the most, in over 1 ms of work."""
    workload, random = WORKLOADS["RMS norm"], np.random.default_rng(0)
    kernel = dlhub.kernel(workload.function())
    batch, gain = (random.standard_normal(s, dtype=np.float32) for s in [(8192, 4, 256), (256,)])
    for name, vmap in [("torch", torch.vmap), ("jax", jax.vmap)]:
        x, flat, w = dlhub.convert([batch, batch.reshape(-1, 256), gain], name, copy=True)
        pairs = {f"{name}.vmap": (vmap(kernel, (0, None)), kernel)}
        if name == "jax":
            pairs["jax.jit of vmap"] = (jax.jit(vmap(kernel, (0, None))), jax.jit(kernel))
        for label, (ours, theirs) in pairs.items():
            both = (
                functools.partial(_finished, ours, x, w),
                functools.partial(_finished, theirs, flat, w),
            )
            yield f"{label}, RMS norm of 8192 examples / one flat call", *both, 2


def _finished(function: Callable[..., Any], *arrays: Any) -> Any:
    return jax.block_until_ready(function(*arrays))
