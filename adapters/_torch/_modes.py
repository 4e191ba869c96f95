"""Asking torch what is watching a call: autograd, torch.func, or a tracer that records a graph."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

are_transforms_active = torch._C._are_functorch_transforms_active
_Key = torch._C.DispatchKey


def is_traced(tensor: Tensor) -> bool:
    """Whether a call with this tensor is being differentiated or traced."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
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
