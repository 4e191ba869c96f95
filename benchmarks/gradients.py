"""Derived gradients against the frameworks', and what a generic, mapped or tracked call costs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from tvm import topi

import dlhub
from benchmarks.irregular import IRREGULAR
from benchmarks.kernels import through_inductor
from benchmarks.timing import Case, Contender
from benchmarks.workloads import WORKLOADS, Workload


def training() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    for name, workload in (WORKLOADS | IRREGULAR).items():
        if workload.dtype == "float32" and "argmax" not in name:
            yield name, *contenders(workload), 2


def contenders(workload: Workload) -> tuple[Contender, tuple[Contender, ...]]:
    """The forward pass and the gradient of every float input. They are checked to agree first."""
    arrays = workload.arrays()
    tensors = dlhub.convert(arrays, "torch", copy=True)
    forms = workload.kernel(), workload.torch, through_inductor(workload)
    ours, *peers = (_step(form, tensors) for form in forms)
    peers.append(_jax_step(workload.jax, arrays))
    for peer in peers:
        for found, expected in zip(ours(), dlhub.convert(peer(), "torch", copy=True), strict=True):
            # Rounding may put a value on the other side of a ReLU.
            assert (found - expected).norm() <= 1e-2 * expected.norm()
    return ours, tuple(peers)


def _seed(shape: Sequence[int]) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _jax_step(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Callable[[], Any]:
    """The result is returned too, or XLA would leave the forward pass out."""

    @jax.jit
    def step(inputs: list[Any], grad: Any) -> Any:
        result, pull_back = jax.vjp(function, *inputs)
        return [each for each in pull_back(grad) if each.dtype == np.float32], result

    inputs = [jax.numpy.array(array) for array in arrays]
    grad = jax.numpy.array(_seed(jax.eval_shape(function, *inputs).shape).numpy())
    return lambda: jax.block_until_ready(step(inputs, grad))[0]


def _step(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    grad = _seed(function(*tensors).shape)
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
