"""torch's two parts in a bridge: calling another framework's function, and being that function."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch

from dlhub._base.errors import ArgumentError
from dlhub._exchange.targets import resolve_target
from dlhub._transforms.flat_function import Flat, FlatFunction, scatter
from dlhub.adapters._torch._adapter import is_recorded
from dlhub.adapters._torch._autograd import (
    Operation,
    are_transforms_active,
    refuse_jit_trace,
)

# torch's generators are global, and XLA calls back on several threads.
_generators = threading.RLock()


def call_foreign(foreign: FlatFunction, arrays: Sequence[Any]) -> list[Any]:
    refuse_jit_trace(foreign.name)
    if any(is_recorded(array) for array in arrays if isinstance(array, torch.Tensor)):
        raise ArgumentError(
            f"{foreign.name} is a {foreign.home.name} function, which a torch graph can't hold. "
            "Call it outside the exported or traced part, or make it a dlhub.kernel"
        )
    target = resolve_target("torch")
    tensors = [a if isinstance(a, torch.Tensor) else foreign.leave([a], target)[0] for a in arrays]
    return list(_ForeignOperation(foreign, tensors).apply(tensors))


class _ForeignOperation(Operation):
    def __init__(self, foreign: FlatFunction, tensors: Sequence[Any]) -> None:
        self.name, self._foreign = foreign.name, foreign
        self._target = resolve_target("torch", tensors[0].device)
        self._wanted = [tensor.requires_grad for tensor in tensors]
        self._keeps_pullback = (
            self.has_gradient and torch.is_grad_enabled() and not are_transforms_active()
        )
        self._pull: Flat | None = None

    @property
    def has_gradient(self) -> bool:
        return self._foreign.has_gradient

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        foreign, arrays = self._foreign, self._foreign.enter(tensors)
        if self._keeps_pullback and any(self._wanted):
            results, self._pull = foreign.home._differentiate(
                foreign.function, arrays, self._wanted
            )
        else:
            results = foreign.function(arrays)
        return foreign.leave(results, self._target)

    def pull_back(
        self, inputs: Sequence[Any], outputs: Sequence[Any], grads: list[Any], wanted: list[bool]
    ) -> list[Any]:
        foreign, given = self._foreign, [grad is not None for grad in grads]
        present = list(compress(grads, given))
        # The kept pullback serves once, so that its memory goes, and not for a higher derivative.
        pull, self._pull = self._pull, None
        if pull is not None and not torch.is_grad_enabled() and not are_transforms_active():
            gradients = foreign.leave(pull(scatter(foreign.enter(present), given)), self._target)
        else:
            gradients = call_foreign(foreign.pullback(wanted, given), [*inputs, *present])
        return scatter(gradients, wanted)


def differentiate(function: Flat, arrays: list[Any], wanted: list[bool]) -> tuple[list[Any], Flat]:
    is_nested = any(array.requires_grad for array in arrays)
    with torch.inference_mode(False), torch.enable_grad():
        arrays = [array.clone() if array.is_inference() else array for array in arrays]
        # Each gets a node of its own, so that a gradient that depends on it is not counted too.
        leaves = [
            (array.clone() if array.requires_grad else array.detach().requires_grad_())
            for array in compress(arrays, wanted)
        ]
        # Clones, which the function may write to, as it may not to a leaf.
        inputs = zip(arrays, scatter(leaves, wanted), strict=True)
        results = function([array if leaf is None else leaf.clone() for array, leaf in inputs])

    def pull(grads: list[Any]) -> list[Any]:
        pairs = [
            (result, grad.to(result))
            for result, grad in zip(results, grads, strict=True)
            if grad is not None and getattr(result, "requires_grad", False)
        ]
        if not pairs:
            return [torch.zeros_like(leaf) for leaf in leaves]
        outputs, given = zip(*pairs, strict=True)
        return list(
            torch.autograd.grad(
                outputs, leaves, given, create_graph=is_nested, materialize_grads=True
            )
        )

    return results, pull


@contextlib.contextmanager
def recording(arrays: list[Any]) -> Iterator[list[Any]]:
    with _generators:
        yield _random_state(arrays)


@contextlib.contextmanager
def replaying(function: Any, arrays: list[Any], state: list[Any]) -> Iterator[None]:
    """Dropout draws what it drew before, and batch norm's statistics count the batch only once."""
    is_training = isinstance(function, torch.nn.Module) and function.training
    with _generators:
        buffers = [(each, each.clone()) for each in function.buffers()] if is_training else []
        current = _random_state(arrays)
        _set_random_state(arrays, state or current)
        try:
            yield
        finally:
            _set_random_state(arrays, current)
            for buffer, values in buffers:
                buffer.data.copy_(values)


def _random_state(arrays: list[Any]) -> list[Any]:
    gpu = [torch.cuda.get_rng_state(arrays[0].device)] if arrays[0].is_cuda else []
    return [torch.get_rng_state(), *gpu]


def _set_random_state(arrays: list[Any], state: list[Any]) -> None:
    torch.set_rng_state(state[0].cpu())
    if arrays[0].is_cuda:
        torch.cuda.set_rng_state(state[1].cpu(), arrays[0].device)
