"""The numbers among a traced call's arguments that torch must see as tensors."""

from dataclasses import replace

import torch

from dlhub._base.aliases import Argument
from dlhub._kernels.arguments import Invocation
from dlhub._kernels.values import number_as_array, number_dtype, stands_for_array
from dlhub._signatures.signature import Kind
from dlhub.adapters._torch._dtypes import TO_TORCH

_SYMBOLIC = (torch.SymFloat, torch.SymInt)


def with_tensors_for_numbers(invocation: Invocation) -> Invocation:
    """An operator takes symbolic integers. A symbolic float stays so only inside a tensor."""
    core, values = invocation.core, list(invocation.values)
    for position, value in enumerate(values):
        parameter = core.contract.parameter(position)
        if stands_for_array(parameter, value, _SYMBOLIC):
            dtype = TO_TORCH[number_dtype(core, values, position)]
            device = "cpu" if parameter.on_host else _device(invocation)
            if isinstance(value, _SYMBOLIC):
                values[position] = _tensor_of(value).to(device, dtype)
            else:
                number = number_as_array(core, values, position).item()
                values[position] = torch.full((), number, dtype=dtype, device=device)
        elif parameter.is_float_scalar and isinstance(value, _SYMBOLIC):
            values[position] = _tensor_of(value)
        elif isinstance(value, torch.SymFloat | torch.SymBool):
            values[position] = float(value) if type(value) is torch.SymFloat else bool(value)
    return replace(invocation, values=tuple(values))


def _tensor_of(number: Argument) -> torch.Tensor:
    # torch compiles anew for each value that goes to a factory, but not for a factor.
    dtype = torch.float64 if isinstance(number, torch.SymFloat) else torch.int64
    tensor: torch.Tensor = torch.ones((), dtype=dtype, device="cpu") * number
    return tensor


def _device(invocation: Invocation) -> torch.device:
    devices = (
        value.device
        for position, value in enumerate(invocation.values)
        if isinstance(value, torch.Tensor)
        and invocation.core.contract.parameter(position).kind is Kind.ARRAY
        and value.device.type != "cpu"
    )
    return next(devices, torch.device("cpu"))
