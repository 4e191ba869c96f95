"""A training step through a bridge, in both directions, against the same wrapped by hand."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import dlhub
from benchmarks.timing import Case, Contender

# The batch and the width of a network of two layers.
_SIZES = {"small": (32, 64), "large": (512, 512)}


def cases() -> Iterator[Case]:
    for label, sizes in _SIZES.items():
        yield from _jax_in_torch(label, *sizes)
        yield from _torch_in_jax(label, *sizes)


def _network(xp: Any) -> Callable[..., Any]:
    return lambda first, second, x: xp.tanh(x @ first) @ second


def _values(batch: int, width: int) -> list[np.ndarray]:
    shapes, chance = [(width, width), (width, width), (batch, width)], np.random.default_rng(0)
    return [(chance.standard_normal(shape) / width**0.5).astype(np.float32) for shape in shapes]


def _jax_in_torch(label: str, batch: int, width: int) -> Iterator[Case]:
    *weights, x = map(torch.tensor, values := _values(batch, width))
    weights = [weight.requires_grad_() for weight in weights]

    def step(forward: Callable[[], torch.Tensor], trained: list[torch.Tensor]) -> Contender:
        return lambda: torch.autograd.grad(forward().square().mean(), trained)

    def through(wrapped: Callable[..., torch.Tensor]) -> Contender:
        return step(lambda: wrapped(*weights, x), weights)

    jitted = jax.jit(_network(jnp))
    for kind, function in {"jitted": jitted, "plain": _network(jnp)}.items():
        ours, by_hand = (
            through(dlhub.bridge(function, "jax")),
            through(_autograd_function(function)),
        )
        yield f"{kind} JAX in torch, {label} / autograd.Function", ours, by_hand, 1.2
    module = dlhub.torch_module(jax.jit(lambda params, x: jitted(*params, x)), values[:2])
    ours, by_hand = step(lambda: module(x), [*module.parameters()]), _autograd_function(jitted)
    yield f"torch_module, {label} / autograd.Function", ours, through(by_hand), 1.2


def _autograd_function(function: Callable[..., jax.Array]) -> Callable[..., torch.Tensor]:
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
            *weights, x = (jnp.from_dlpack(tensor.detach()) for tensor in tensors)
            result, ctx.pull = jax.vjp(lambda *weights: function(*weights, x), *weights)
            return torch.from_dlpack(result)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            return *map(torch.from_dlpack, ctx.pull(jnp.from_dlpack(grad.contiguous()))), None

    return ByHand.apply


class _Network(torch.nn.Module):
    def __init__(self, first: np.ndarray, second: np.ndarray) -> None:
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.tensor(w)) for w in (first, second))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _network(torch)(self.first, self.second, x)


def _torch_in_jax(label: str, batch: int, width: int) -> Iterator[Case]:
    *weights, x = map(jnp.asarray, values := _values(batch, width))

    def step(function: Callable[..., jax.Array]) -> Contender:
        gradient = jax.jit(jax.grad(lambda weights, x: (function(*weights, x) ** 2).mean()))
        return lambda: jax.block_until_ready(gradient(weights, x))

    bridged, by_hand = step(dlhub.bridge(_network(torch), "torch")), step(_custom_vjp())
    yield f"torch in jax.jit, {label} / pure_callback", bridged, by_hand, 1.2
    apply, _, state = dlhub.jax_function(_Network(*values[:2]))
    ours = step(lambda first, second, x: apply({"first": first, "second": second}, state, x)[0])
    yield f"jax_function, {label} / pure_callback", ours, by_hand, None
    # It translates torch's operators to JAX's, so its step runs no torch and no Python.
    if importlib.util.find_spec("torch2jax"):
        translated = importlib.import_module("torch2jax").t2j(_network(torch))
        yield f"torch in jax.jit, {label} / torch2jax", bridged, step(translated), None


def _custom_vjp() -> Callable[..., jax.Array]:
    def forward(*arrays: np.ndarray) -> np.ndarray:
        return _network(torch)(*(torch.tensor(np.asarray(each)) for each in arrays)).numpy()

    def backward(*arrays: np.ndarray) -> list[np.ndarray]:
        *weights, x, grad = (torch.tensor(np.asarray(each)) for each in arrays)
        result = _network(torch)(*(weight.requires_grad_() for weight in weights), x)
        return [each.numpy() for each in torch.autograd.grad(result, weights, grad)]

    @jax.custom_vjp
    def by_hand(first: jax.Array, second: jax.Array, x: jax.Array) -> jax.Array:
        return jax.pure_callback(forward, x, first, second, x)

    by_hand.defvjp(
        lambda *inputs: (by_hand(*inputs), inputs),
        lambda inputs, grad: (*jax.pure_callback(backward, [*inputs[:2]], *inputs, grad), None),
    )
    return by_hand
