"""Asking torch what is watching a call: autograd, torch.func, or a tracer that records a graph."""

import functools

import torch
from torch import Tensor
from torch.autograd import forward_ad

are_transforms_active = torch._C._are_functorch_transforms_active
is_vectorized = torch._C._functorch.is_legacy_batchedtensor
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_Key = torch._C.DispatchKey


def is_traced(tensor: Tensor) -> bool:
    """Whether a call with this tensor is being differentiated or traced."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or is_vectorized(tensor)
        or is_recorded(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def is_recorded(tensor: Tensor) -> bool:
    """Whether a tracer such as torch.export must see the call as an operator."""
    keys = torch._C._dispatch_keys(tensor)
    return (
        bool(torch._C._len_torch_dispatch_stack())
        or torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
        or keys.has(_Key.Functionalize)
    )


def is_tracing() -> bool:
    """Whether anything but plain autograd is watching this thread's operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
        or torch._C._is_tracing()
        or are_transforms_active()
    )


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Under `torch.autocast`, floats in the widest of their dtypes, as torch promotes its own."""
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in tensors):
        return tensors
    device = tensors[0].device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return tensors
    widest = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    return [each if each.dtype == widest else each.to(widest) for each in tensors]
