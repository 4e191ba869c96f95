"""Lets a CUDA build of torch compute on the stand-in.

Its kernels come as binaries alone, so its CPU kernels take their place, on its current stream. Its
allocator, streams, events, graphs, autograd and plain copies are its own. An operator that is not
listed here is a violation.
"""

import ctypes as c
import functools
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stand_in import gpu

OPERATORS = """
    _foreach_add_ abs add add_ all amax amin aminmax any arange bitwise_and bitwise_and_
    bitwise_not bitwise_or bitwise_or_ cat ceil clamp clamp_max cos div div_ eq fill_ flip ge gt
    isnan le lt max mean min mm mse_loss mse_loss_backward mul mul_ native_batch_norm
    native_batch_norm_backward native_dropout native_dropout_backward ne neg normal_ pow sin sub
    sub_ sum tanh tanh_backward where zero_
""".split()  # noqa: SIM905

library = torch.library.Library("aten", "IMPL")
queued = []  # a graph may replay them at any time


def on_device(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]


def span(tensor):
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.element_size() if tensor.numel() else 0


def contents(tensor):
    """A CPU tensor over the bytes that are behind a device's address. It keeps nothing alive."""
    if not tensor.is_cuda or not tensor.numel():
        return tensor.clone() if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype)
    data = (c.c_char * span(tensor)).from_address(
        gpu.create("stand_in_contents", tensor.data_ptr())
    )
    return torch.frombuffer(data, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def outline(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def compute(operator, *args, **named):
    inputs, schema = on_device((args, named)), operator._schema
    device = inputs[0].device
    host_args, host_named = tree_map_only(torch.Tensor, contents, (args, named))
    if schema.is_mutable:
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | named
        outputs = [given[each.name] for each in schema.arguments if each.is_write]
        result = outputs[0] if len(outputs) == 1 else tuple(outputs)
        result, outputs = result if schema.returns else None, on_device(outputs)
    else:
        meta_args, meta_named = tree_map_only(torch.Tensor, outline, (args, named))
        result = operator(*meta_args, **meta_named)
        result = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device=device), result)
        outputs = on_device(result)
    if "out" in named and not named["out"].numel():  # it resizes its output
        meta_args, meta_named = tree_map_only(torch.Tensor, outline, (args, named))
        named["out"].resize_(operator(*meta_args, **meta_named).shape)
        host_named["out"] = contents(named["out"])
    places = [] if schema.is_mutable else list(map(contents, outputs))

    def run():
        with torch.no_grad(), torch._C._DisableFuncTorch():
            values = tree_leaves(operator(*host_args, **host_named))
            for place, value in zip(places, values, strict=False):
                place.copy_(value)

    ranges = [
        (t.data_ptr(), span(t), writes) for writes, ts in enumerate([inputs, outputs]) for t in ts
    ]
    table = np.array(ranges, np.uint64)
    queued.append(c.CFUNCTYPE(None)(run))
    stream = gpu.Stream(device.index, handle=torch.cuda.current_stream(device).cuda_stream)
    stream.queue("stand_in_compute", queued[-1], table.ctypes.data, len(ranges))
    return result


def copy(keys, destination, source, non_blocking=False):
    is_plain = destination.dtype == source.dtype and destination.shape == source.shape
    is_plain &= destination.is_contiguous() and source.is_contiguous()
    if is_plain or destination.device != source.device:
        return own_copy.call_boxed(keys, destination, source, non_blocking)
    return compute(torch.ops.aten.copy_.default, destination, source)


own_copy = torch.library.get_kernel("aten::copy_", "CUDA")
with warnings.catch_warnings(action="ignore"):
    library.impl("copy_", copy, "CUDA", with_keyset=True)
    for name in OPERATORS:
        for operator in getattr(torch.ops.aten, name).op_overloads():
            has_kernel = torch._C._dispatch_has_kernel(operator.name())
            if has_kernel and torch._C._dispatch_has_kernel_for_dispatch_key(
                operator.name(), "CUDA"
            ):
                library.impl(operator, functools.partial(compute, operator), "CUDA")
