"""Whole kernels, as dlhub schedules them, against the faster of torch eager and `jax.jit`."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch

import dlhub
from benchmarks.timing import Case
from benchmarks.workloads import WORKLOADS, Workload
from dlhub._compiler.compile import forget_builds


def cases() -> Iterator[Case]:
    torch.set_num_threads(dlhub.get_num_threads())
    for name, workload in WORKLOADS.items():
        yield name, *contenders(workload), 3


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


def contenders(workload: Workload) -> tuple[Callable[[], object], tuple[Callable[[], object], ...]]:
    """Each allocates its result. They are checked to agree first."""
    arrays = workload.arrays()
    tensors = [torch.from_numpy(array).clone() for array in arrays]
    on_device, jitted = [jax.numpy.array(array) for array in arrays], jax.jit(workload.jax)
    ours = functools.partial(dlhub.kernel(workload.function()), *tensors)
    peers = (
        functools.partial(workload.torch, *tensors),
        lambda: jitted(*on_device).block_until_ready(),
    )
    for peer in peers:
        expected = np.asarray(peer())
        np.testing.assert_allclose(ours(), expected, atol=1e-4 * np.abs(expected).max())
    return ours, peers
