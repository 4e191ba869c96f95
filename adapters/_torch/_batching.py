"""Batches that torch.func's own rules don't reach."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from dlhub._base.aliases import Argument, Result
from dlhub._base.errors import ArgumentError
from dlhub.adapters._private_apis import attempt
from dlhub.adapters._torch._autograd import Operation
from dlhub.adapters._torch._modes import is_vectorized


def mapped(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.vmap`, or a loop for a function that it can't map, as one that reads a value."""

    def over_batch(*args: Argument) -> Result:
        try:
            return torch.vmap(function)(*args)
        except (RuntimeError, ArgumentError):
            size = len(_pytree.tree_leaves(args)[0])
            if size == 0:
                raise
        rows = [
            function(*_pytree.tree_map(functools.partial(torch.select, dim=0, index=i), args))
            for i in range(size)
        ]
        return _pytree.tree_map(lambda *each: torch.stack(each), *rows)

    return over_batch


def apply_transformed(operation: Operation, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`operation.apply`. Straight under `torch.vmap` it skips torch's costly dispatch."""
    if _functorch is None or (level := _vmap_level(_functorch)) is None:
        return operation.apply(tensors)
    pairs = [_functorch._unwrap_batched(tensor, level) for tensor in tensors]
    if not any(batched := [axis is not None for _, axis in pairs]):
        return operation.apply(tensors)
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        plain = [tensor.movedim(axis, 0) if axis else tensor for tensor, axis in pairs]
        outputs = operation.apply_to_batch(plain, batched)
    finally:
        _functorch.push_dynamic_layer_stack(layer)
    return [_functorch._add_batch_dim(output, 0, level) for output in outputs]


def _vmap_level(functorch: Any) -> int | None:
    top = functorch.peek_interpreter_stack()
    return top.level() if top and top.key() == functorch.TransformType.Vmap else None


def _find_functorch() -> Any:
    functorch = torch._C._functorch
    operator.attrgetter(*_NEEDED)(functorch)
    return functorch


_NEEDED = (
    *("peek_interpreter_stack", "pop_dynamic_layer_stack", "push_dynamic_layer_stack"),
    *("TransformType.Vmap", "_unwrap_batched", "_add_batch_dim"),
)
_functorch, _ = attempt(_find_functorch)


def apply_vectorized(operation: Operation, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Under the older vmap of `vectorize=True` and `is_grads_batched`, which has no hook."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    batched = list(map(is_vectorized, tensors))
    plain = [
        torch._remove_batch_dim(tensor, level, 1, 0) if is_batched else tensor
        for tensor, is_batched in zip(tensors, batched, strict=True)
    ]
    if level < 1 or any(map(is_vectorized, plain)):
        raise ArgumentError(
            f"{operation.name} takes one level of vectorize=True, got several. Use torch.func"
        )
    outputs = operation.apply_to_batch(plain, batched)
    return [torch._add_batch_dim(output, 0, level) for output in outputs]
