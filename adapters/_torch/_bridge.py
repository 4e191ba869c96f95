"""torch's two parts in a bridge: calling another framework's function, and being that function."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._base.aliases import Gradient, Result
from dlhub._base.errors import ArgumentError
from dlhub._exchange.targets import resolve_target
from dlhub._transforms.flat_function import FlatFunction, scatter
from dlhub.adapters._torch._autograd import (
    Operation,
    refuse_jit_trace,
)
from dlhub.adapters._torch._modes import are_transforms_active, is_recorded

# torch's generators are global, and XLA calls back on several threads.
_generators = threading.RLock()


def call_bridged(flat: FlatFunction, arrays: Sequence[Tensor]) -> list[Tensor]:
    refuse_jit_trace(flat.name)
    if any(is_recorded(array) for array in arrays if isinstance(array, Tensor)):
        raise ArgumentError(
            f"{flat.name} is a {flat.home.name} function, which a torch graph can't hold. "
            "Call it outside the exported or traced part, or make it a dlhub.kernel"
        )
    target = resolve_target("torch")
    tensors = [a if isinstance(a, Tensor) else flat.leave([a], target)[0] for a in arrays]
    return list(_BridgedOperation(flat, tensors).apply(tensors))


class _BridgedOperation(Operation):
    """A bridged call under torch's transforms."""

    def __init__(self, flat: FlatFunction, tensors: Sequence[Tensor]) -> None:
        self.name, self._flat = flat.name, flat
        self._target = resolve_target("torch", tensors[0].device)
        self._wanted = [tensor.requires_grad for tensor in tensors]
        self._keeps_pullback = (
            self.has_gradient and torch.is_grad_enabled() and not are_transforms_active()
        )
        self._pull: ArrayFunction | None = None

    @property
    def has_gradient(self) -> bool:
        return self._flat.has_gradient

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        flat, arrays = self._flat, self._flat.enter(tensors)
        if self._keeps_pullback and any(self._wanted):
            results, self._pull = flat.differentiate(arrays, self._wanted)
        else:
            results = flat.function(arrays)
        return flat.leave(results, self._target)

    def pull_back(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: list[Gradient],
        wanted: list[bool],
    ) -> list[Gradient]:
        flat, given = self._flat, [grad is not None for grad in grads]
        present = list(compress(grads, given))
        # The kept pullback serves once, so that its memory goes, and not for a higher derivative.
        pull, self._pull = self._pull, None
        if pull is not None and not torch.is_grad_enabled() and not are_transforms_active():
            gradients = flat.leave(pull(scatter(flat.enter(present), given)), self._target)
        else:
            gradients = call_bridged(flat.pullback(wanted, given), [*inputs, *present])
        return scatter(gradients, wanted)


def differentiate(
    function: ArrayFunction, arrays: list[Tensor], wanted: list[bool]
) -> tuple[list[Tensor], ArrayFunction]:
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

    def pull(grads: list[Gradient]) -> list[Gradient]:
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
def recording(arrays: list[Tensor]) -> Iterator[list[Tensor]]:
    with _generators:
        yield _random_state(arrays)


@contextlib.contextmanager
def replaying(function: Result, arrays: list[Tensor], state: list[Tensor]) -> Iterator[None]:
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


def _random_state(arrays: list[Tensor]) -> list[Tensor]:
    gpu = [torch.cuda.get_rng_state(arrays[0].device)] if arrays[0].is_cuda else []
    return [torch.get_rng_state(), *gpu]


def _set_random_state(arrays: list[Tensor], state: list[Tensor]) -> None:
    torch.set_rng_state(state[0].cpu())
    if arrays[0].is_cuda:
        torch.cuda.set_rng_state(state[1].cpu(), arrays[0].device)
