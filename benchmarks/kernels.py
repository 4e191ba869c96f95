"""Whole kernels, as dlhub schedules them, against the fastest of torch eager, Inductor and XLA."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
import torch

import dlhub
from benchmarks.irregular import IRREGULAR
from benchmarks.timing import Case, Contender
from benchmarks.workloads import WORKLOADS, Function, Workload
from dlhub._compiler.compile import forget_builds


def cases() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    for name, workload in (WORKLOADS | IRREGULAR).items():
        yield name, *contenders(workload), 2


def first_calls() -> Iterator[Case]:
    """From the function to its first result, against XLA's compilation of the same."""
    for name in ("GELU", "softmax", "transpose", "a @ b", "3 x 3 convolution"):
        workload = WORKLOADS[name]
        arrays = workload.arrays()

        def ours(workload: Workload = workload, arrays: list[np.ndarray] = arrays) -> object:
            forget_builds()
            return dlhub.kernel(workload.function())(*arrays)

        def peer(workload: Workload = workload, arrays: list[np.ndarray] = arrays) -> object:
            jax.clear_caches()
            return jax.jit(workload.jax)(*arrays).block_until_ready()

        yield name, ours, peer, None


def contenders(workload: Workload) -> tuple[Contender, tuple[Contender, ...]]:
    """Each allocates its result. They are checked to agree first."""
    arrays = workload.arrays()
    tensors = dlhub.convert(arrays, "torch", copy=True)
    on_device, jitted = [jax.numpy.array(array) for array in arrays], jax.jit(workload.jax)
    ours = functools.partial(workload.kernel(), *tensors)
    peers = (
        functools.partial(workload.torch, *tensors),
        functools.partial(through_inductor(workload), *tensors),
        lambda: jitted(*on_device).block_until_ready(),
    )
    found, *others = (np.float64(dlhub.convert(each(), "numpy")) for each in (ours, *peers))
    tolerance = 1e-2 if workload.dtype == "bfloat16" else 1e-4
    for expected in others:
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
    return ours, peers


def through_inductor(workload: Workload) -> Function:
    """Its torch form, compiled for the sizes of its first call."""
    torch.compiler.reset()  # workloads share code, which Dynamo compiles only so many times
    return torch.compile(workload.torch, dynamic=False)
