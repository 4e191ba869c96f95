"""`convert`, against each target's own from_dlpack, and against itself on more data."""

import itertools
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
import torch
import tvm
import tvm_ffi

import dlhub
from benchmarks.calls import aligned
from benchmarks.timing import Case

IMPORTERS = {
    "numpy": np.from_dlpack,
    "torch": torch.from_dlpack,
    "jax": jnp.from_dlpack,
    "tvm": tvm_ffi.from_dlpack,
}


def pairs() -> Iterator[Case]:
    x = aligned(16)
    sources = {
        "numpy": x,
        "torch": torch.ones(16),
        "jax": jnp.ones(16),
        "tvm": tvm.runtime.tensor(x),
    }
    convert = dlhub.convert
    for source, to in itertools.permutations(IMPORTERS, 2):
        yield (
            f"{source} to {to}",
            lambda array=sources[source], to=to: convert(array, to, readonly=True),
            lambda array=sources[source], importer=IMPORTERS[to]: importer(array),
            1.0,
        )


def scaling() -> Iterator[Case]:
    large, small = aligned(64 << 20), aligned(16)
    for to in ("torch", "jax", "tvm"):
        share = partial(dlhub.convert, to=to, copy=False)
        yield (
            f"sharing 256 MiB with {to}, against 64 B",
            partial(share, large),
            partial(share, small),
            1.2,
        )

    def convert_lists(count: int, length: int) -> None:
        for _ in range(count):
            dlhub.convert([small] * length, "tvm")

    yield (
        "20,000 leaves, against 100 lists of 200",
        partial(convert_lists, 1, 20_000),
        partial(convert_lists, 100, 200),
        None,
    )

    def fill(arrays: list[np.ndarray]) -> None:
        for array in arrays:
            array[0] = 2

    rows = [row[::-1] for row in aligned(8000, 16)]
    bridged = dlhub.bridge(fill, "torch")
    ignoring = dlhub.kernel(tvm_ffi.convert_func(lambda arrays: None), outputs=[0], copy=True)
    for label, function, count in [
        ("a bridge on", bridged, 8000),
        ("a kernel that writes", ignoring, 2000),
    ]:
        yield (
            f"{label} {count:,} arrays, against ten times a tenth",
            partial(function, rows[:count]),
            lambda f=function, tenth=rows[: count // 10]: [f(tenth) for _ in range(10)],
            None,
        )
