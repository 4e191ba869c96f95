"""A kernel inside jit and autograd, against the same function wrapped by hand."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax_tvm_ffi
import torch

import dlhub
from benchmarks.calls import add_function
from benchmarks.timing import Case
from dlhub._kernels.kernel import core_of

_SIZES = {"16 floats": 16, "1 MiB": 1 << 18}


def cases() -> Iterator[Case]:
    kernel = dlhub.kernel(add_function(1))
    kernel.defvjp(lambda inputs, outputs, grads: (grads[0], grads[0]))
    function = core_of(kernel).build_for(dlhub.Device("cpu")).function
    yield from _under_jit(kernel, function)
    yield from _under_autograd(kernel, function)


def _under_jit(kernel: dlhub.Kernel, function: Any) -> Iterator[Case]:
    jax_tvm_ffi.register_ffi_target("benchmark_add", function, ["args", "rets"], platform="cpu")

    def by_hand(x: Any, y: Any) -> Any:
        return jax.ffi.ffi_call("benchmark_add", jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)

    def caller(add: Any, size: int) -> Any:
        compiled, x, y = jax.jit(add), jnp.ones(size), jnp.ones(size)
        return lambda: compiled(x, y).block_until_ready()

    for label, size in _SIZES.items():
        yield f"jax.jit, {label} / jax-tvm-ffi", caller(kernel, size), caller(by_hand, size), 1.1


def _under_autograd(kernel: dlhub.Kernel, function: Any) -> Iterator[Case]:
    @torch.library.custom_op("benchmark::add", mutates_args=())
    def by_hand(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        z = torch.empty_like(x)
        function(x, y, z)
        return z

    by_hand.register_autograd(lambda ctx, grad: (grad, grad))

    def caller(add: Any, size: int) -> Any:
        inputs = [torch.ones(size, requires_grad=True) for _ in range(2)]
        grad = torch.ones(size)
        return lambda: torch.autograd.grad(add(*inputs), inputs, grad)

    for label, size in _SIZES.items():
        yield f"autograd, {label} / custom_op", caller(kernel, size), caller(by_hand, size), 1.0
