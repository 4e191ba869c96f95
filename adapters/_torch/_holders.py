"""What else in torch has a claim on a tensor: autograd, FSDP, a collective, or a mesh."""

import sys

import torch
from torch import Tensor

from dlhub._base.aliases import Array


def may_be_saved(tensor: Array) -> bool:
    """Whether autograd may be keeping this tensor, or another over its storage.

    torch has no list of them, so any reference that can't be accounted for counts. route.cpp makes
    a quicker test first, which takes every view for saved.
    """
    if tensor.is_inference() or not torch._C._has_storage(tensor):
        return False
    base = tensor._base
    # The Python object of the storage is one of its users, and a view is one of its base's.
    users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1
    if base is None:
        return bool(users > 1 or tensor._use_count() > 1)
    return bool(users > 2 or tensor._use_count() > 1 or base._use_count() > 2)


def may_be_freed(tensor: Tensor) -> bool:
    """Whether it may be a parameter whose storage FSDP frees after each use. It marks none."""
    states = sys.modules.get("torch.distributed._composable_state")
    if states is None or not states._module_state_mapping:
        return False
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def awaited(tensor: Tensor) -> Tensor:
    """The plain tensor behind a functional collective's result. Any other tensor is its own."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        plain: Tensor = tensor.trigger_wait()
        return plain
    return tensor


def is_dtensor(value: object) -> bool:
    """torch's module for them is slow to import, and has been if there is one."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)
