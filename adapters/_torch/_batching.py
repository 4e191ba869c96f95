"""Batches that torch.func's own rules don't reach."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils import _pytree

from dlhub._base.aliases import Argument, Result
from dlhub._base.errors import ArgumentError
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
