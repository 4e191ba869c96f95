"""Calls on a GPU, against the same compiled function called through tvm_ffi."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import jax
import jax.numpy as jnp
import torch
import tvm_ffi

from benchmarks.timing import Case
from tests.support.gpu_kernels import TWO_LAYERS, bare_function, library

_CALLS_PER_WAIT = 8  # so that the device's time is measured, with the host's hidden behind it


def cases() -> Iterator[Case]:
    yield from _host_time()
    yield from _with_scratch_memory()
    yield from _staged_copies()


def _host_time() -> Iterator[Case]:
    add = library().add
    function = bare_function(add)
    in_torch = [torch.ones(16, device="cuda") for _ in range(3)]
    in_cupy = [cupy.ones(16, "float32") for _ in range(3)]
    x, y = jnp.ones(16), jnp.ones(16)
    for label, args, limit in [
        ("torch", in_torch, 2.0),
        ("CuPy", in_cupy, 1.0),
        ("JAX into a TVM tensor", (x, y, tvm_ffi.from_dlpack(in_cupy[2])), 1.0),
    ]:
        yield label, partial(add, *args), partial(function, *args), limit

    def by_hand() -> Any:
        z = tvm_ffi.from_dlpack(jnp.empty(16))
        function(x, y, z)
        return jax.dlpack.from_dlpack(z)

    yield "JAX, with a new JAX output", partial(add, x, y), by_hand, 1.0


def _with_scratch_memory() -> Iterator[Case]:
    """Through tvm_ffi it comes from the driver's allocator, and through dlhub from a pool."""
    kernel = library("derived").centred
    for label, ones in [("torch", partial(torch.ones, device="cuda")), ("CuPy", _cupy_ones)]:
        args = ones((4, 4)), ones((4, 4))
        ours, theirs = partial(kernel, *args), partial(bare_function(kernel), *args)
        yield f"{label}, with scratch memory", ours, theirs, 2.0 if label == "torch" else 1.0

    model, x = library("derived").two_layers, torch.ones(4, 16, device="cuda")
    first, second = torch.tensor(TWO_LAYERS, device="cuda")
    eager = lambda: ((x @ first).tanh() @ second).tanh()  # noqa: E731
    yield "A model of two small layers, against torch eager", partial(model, x), eager, 1.0


def _cupy_ones(shape: tuple[int, ...]) -> Any:
    return cupy.ones(shape, "float32")


def _staged_copies() -> Iterator[Case]:
    kernel, shape = library().copy_float32, (8192, 8192)
    function = bare_function(kernel)
    for label, x, z, pack in [
        ("torch", *(torch.ones(shape, device="cuda") for _ in "xz"), torch.Tensor.contiguous),
        ("CuPy", *(cupy.ones(shape, "float32") for _ in "xz"), cupy.ascontiguousarray),
    ]:
        ours = partial(_finished, partial(kernel, x.T, z, copy=True))
        theirs = partial(_finished, partial(_packed_first, function, pack, x.T, z))
        yield f"{label}, a staged transpose of 256 MiB", ours, theirs, 1.1


def _packed_first(function: Any, pack: Callable[[Any], Any], x: Any, z: Any) -> None:
    function(pack(x), z)


def _finished(call: Callable[[], object]) -> None:
    for _ in range(_CALLS_PER_WAIT):
        call()
    torch.cuda.synchronize()
