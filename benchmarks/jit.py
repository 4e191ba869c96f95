"""`dlhub.jit` against NumPy, `jax.jit` and `torch.compile`, each on the same function."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import dlhub
from benchmarks.numpy_functions import SHAPES
from benchmarks.timing import Case, Contender

Peer = Callable[[Callable[..., Any], list[Any]], Contender]


def against_numpy() -> Iterator[Case]:
    return _cases(lambda function, arrays: functools.partial(function, np, *arrays))


def against_jax() -> Iterator[Case]:
    def peer(function: Callable[..., Any], arrays: list[Any]) -> Contender:
        compiled, own = jax.jit(functools.partial(function, jnp)), jax.device_put(arrays)
        return lambda: compiled(*own).block_until_ready()

    return _cases(peer)


def against_torch() -> Iterator[Case]:
    """`torch.compile` takes NumPy code as it is."""
    torch.set_num_threads(dlhub.get_num_threads())
    return _cases(lambda function, arrays: functools.partial(torch.compile(function), np, *arrays))


def _cases(peer: Peer) -> Iterator[Case]:
    random = np.random.default_rng(0)
    for function, shapes in SHAPES.items():
        arrays = [
            random.integers(1000, size=shape, dtype="int32")
            if isinstance(shape, int)
            else random.standard_normal(shape, "float32")
            for shape in shapes
        ]
        ours = functools.partial(dlhub.jit(functools.partial(function, np)), *arrays)
        wanted = function(np, *arrays)
        assert np.linalg.norm(ours() - wanted) <= 1e-4 * np.linalg.norm(wanted)
        yield function.__name__.replace("_", " "), ours, peer(function, arrays), None
