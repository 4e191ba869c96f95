"""Other ways to spell a conversion or a call, each against the unchecked way of doing the same."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import array_api_strict as xp
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import torch

import dlhub
from benchmarks.calls import add_function, aligned
from benchmarks.timing import Case
from dlhub import convert
from dlhub._kernels.kernel import core_of

_LIMIT = 2.0


@dataclasses.dataclass
class Batch:
    images: Any
    labels: Any


def cases() -> Iterator[Case]:
    for group in (_options, _containers, _libraries, _staging, _bridges):
        for label, ours, peer in group():
            yield label, ours, peer, _LIMIT


def _options() -> Iterator[tuple[str, Any, Any]]:
    x, wide, example = aligned(16), np.ones(16), torch.ones(16)
    transposed, in_jax = aligned(4, 4).T, jnp.ones(16)

    def share() -> object:
        return torch.from_dlpack(x)

    yield "convert(x, example)", lambda: convert(x, example), share
    yield 'device="cpu"', lambda: convert(x, "torch", device="cpu"), share
    yield "contiguous=True", lambda: convert(x, "torch", contiguous=True), share
    yield "convert(x, torch)", lambda: convert(x, torch), share
    yield (
        "to=torch, align=64, copy=False",
        lambda: convert(x, to=torch, align=64, copy=False),
        share,
    )
    yield "a JAX example", lambda: convert(x, in_jax), lambda: jnp.from_dlpack(x)
    yield (
        "contiguous=True, transposed",
        lambda: convert(transposed, "torch", contiguous=True),
        lambda: torch.from_dlpack(np.ascontiguousarray(transposed)),
    )
    yield (
        'dtype="float32"',
        lambda: convert(wide, "torch", dtype="float32"),
        lambda: torch.from_dlpack(wide.astype(np.float32)),
    )
    yield "out=", lambda: convert(x, "torch", out=example), lambda: example.copy_(share())


def _containers() -> Iterator[tuple[str, Any, Any]]:
    named, batch = {f"w{i}": aligned(16) for i in range(8)}, Batch(aligned(16), aligned(16))
    yield (
        "a dict of eight arrays",
        lambda: convert(named, "torch"),
        lambda: {name: torch.from_dlpack(x) for name, x in named.items()},
    )
    yield (
        "a dataclass of two",
        lambda: convert(batch, "torch"),
        lambda: Batch(torch.from_dlpack(batch.images), torch.from_dlpack(batch.labels)),
    )


def _libraries() -> Iterator[tuple[str, Any, Any]]:
    add = dlhub.kernel(add_function(1))
    function, z = core_of(add).build_for(dlhub.Device("cpu")).function, aligned(16)
    for name, module in [("array-api-strict", xp), ("MLX", mx)]:
        x = module.from_dlpack(aligned(16))
        yield f"from {name}", lambda x=x: convert(x, "torch"), lambda x=x: torch.from_dlpack(x)
        yield f"to {name}", lambda to=module: convert(z, to), lambda to=module: to.from_dlpack(z)
        yield f"{name} in a call", lambda x=x: add(x, x, z), lambda x=x: function(x, x, z)


def _staging() -> Iterator[tuple[str, Any, Any]]:
    add = dlhub.kernel(add_function(2))
    function = core_of(add).build_for(dlhub.Device("cpu")).function
    x, y, z = aligned(300, 300).T, aligned(300, 300), aligned(300, 300)
    yield (
        "a transposed 300x300 argument",
        lambda: add(x, y, z),
        lambda: function(np.ascontiguousarray(x), y, z),
    )


def _bridges() -> Iterator[tuple[str, Any, Any]]:
    x, tensor = aligned(16), torch.ones(16)
    in_torch, in_numpy = dlhub.bridge(torch.neg, "torch"), dlhub.bridge(np.negative, "numpy")
    joined, summed = dlhub.bridge(torch.cat, "torch"), dlhub.bridge(np.sum, "numpy")
    yield (
        "bridge to torch",
        lambda: in_torch(x),
        lambda: np.from_dlpack(torch.neg(torch.from_dlpack(x))),
    )
    yield (
        "bridge to NumPy",
        lambda: in_numpy(tensor),
        lambda: torch.from_dlpack(np.negative(np.from_dlpack(tensor))),
    )
    yield (
        "bridge, a list and a keyword",
        lambda: joined([x, x], dim=0),
        lambda: np.from_dlpack(torch.cat([torch.from_dlpack(each) for each in [x, x]], dim=0)),
    )
    yield (
        "bridge, a NumPy scalar back",
        lambda: summed(tensor),
        lambda: torch.from_dlpack(np.asarray(np.sum(np.from_dlpack(tensor)))),
    )
