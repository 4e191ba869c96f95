"""Kernel calls, against the same compiled function called through tvm_ffi."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import tvm
from tvm import te

import dlhub
from benchmarks.timing import Case
from dlhub._kernels.kernel import core_of


def add_function(rank: int) -> Any:
    shape = [te.var(f"n{axis}", "int64") for axis in range(rank)]
    x, y = (te.placeholder(shape, name=name) for name in "xy")
    return te.create_prim_func([x, y, te.compute(shape, lambda *i: x[i] + y[i], "z")])


def aligned(*shape: int) -> np.ndarray:
    """The peer may crash on less than 64 bytes."""
    return dlhub.convert(np.ones(shape, np.float32), "numpy", align=64)


def cases() -> Iterator[Case]:
    yield from _small_calls()
    yield from _staged_calls()


def _small_calls() -> Iterator[Case]:
    ours = dlhub.kernel(add_function(1))
    function = core_of(ours).build_for(dlhub.Device("cpu")).function
    stranger = dlhub.kernel(function, ours.signature)
    x, y, z = (aligned(16) for _ in range(3))
    in_jax, in_torch = [jnp.ones(16), jnp.ones(16)], [torch.ones(16) for _ in range(3)]
    for label, args, limit in [
        ("NumPy", (x, y, z), 0.3),
        ("JAX inputs", (*in_jax, z), 0.3),
        ("torch", in_torch, 2.0),
    ]:
        peer = partial(function, *args)
        yield f"add(x, y, z), {label}", partial(ours, *args), peer, limit
        yield f"add(x, y, z), {label}, a compiled function", partial(stranger, *args), peer, limit

    def by_hand_in_numpy() -> object:
        z = np.empty(16, np.float32)
        function(x, y, z)
        return z

    def by_hand_in_jax() -> object:
        z = tvm.runtime.empty((16,))
        function(*in_jax, z)
        return jnp.from_dlpack(z)

    def by_hand_in_torch(x: Any = in_torch[0], y: Any = in_torch[1]) -> object:
        z = torch.empty(16)
        function(x, y, z)
        return z

    yield "add(x, y), NumPy", lambda: ours(x, y), by_hand_in_numpy, 0.4
    yield "add(x, y), JAX", lambda: ours(*in_jax), by_hand_in_jax, 0.3
    yield "add(x, y), torch", lambda: ours(in_torch[0], in_torch[1]), by_hand_in_torch, 1.0


def _staged_calls() -> Iterator[Case]:
    matrices = dlhub.kernel(add_function(2))
    function = core_of(matrices).build_for(dlhub.Device("cpu")).function
    x, y, z = aligned(16, 16).T, aligned(16, 16), aligned(16, 16)
    yield (
        "one transposed 16x16 input",
        lambda: matrices(x, y, z),
        lambda: function(np.ascontiguousarray(x), y, z),
        1.0,
    )

    vectors, stock = dlhub.kernel(add_function(1)), tvm.compile(add_function(1), "llvm")["main"]
    staging = dlhub.kernel(stock, vectors.signature, copy=True)
    large = aligned((16 << 20) + 1)[1:]

    def safe_route() -> object:
        source, result = tvm.runtime.tensor(large), tvm.runtime.empty(large.shape)
        stock(source, source, result)
        return result.numpy()

    yield "misaligned 64 MiB, a PrimFunc", partial(vectors, large, large), safe_route, None
    yield "misaligned 64 MiB, a compiled function", partial(staging, large, large), safe_route, None
