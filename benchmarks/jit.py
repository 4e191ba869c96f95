"""`dlhub.jit` against NumPy, `jax.jit` and `torch.compile` on the same function, and against te."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import dlhub
from benchmarks import te_twins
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


def against_te() -> Iterator[Case]:
    def peer(function: Callable[..., Any], arrays: list[Any]) -> Contender:
        twin = functools.partial(dlhub.kernel(getattr(te_twins, function.__name__)), *arrays)
        _check(twin(), function(np, *arrays))
        return twin

    return _cases(peer, limit=1.2)


def _check(found: Any, wanted: Any) -> None:
    assert np.linalg.norm(found - wanted) <= 1e-4 * np.linalg.norm(wanted)


def _cases(peer: Peer, limit: float | None = None) -> Iterator[Case]:
    random = np.random.default_rng(0)
    for function, shapes in SHAPES.items():
        arrays = [
            random.integers(1000, size=shape, dtype="int32")
            if isinstance(shape, int)
            else random.standard_normal(shape, "float32")
            for shape in shapes
        ]
        ours = functools.partial(dlhub.jit(functools.partial(function, np)), *arrays)
        _check(ours(), function(np, *arrays))
        yield function.__name__.replace("_", " "), ours, peer(function, arrays), limit
