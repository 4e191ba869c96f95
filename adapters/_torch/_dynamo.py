"""What Dynamo puts in its graph for a kernel call, and what it leaves out."""

from collections.abc import Callable

import numpy as np
import torch

from dlhub._base.aliases import Argument, Result
from dlhub._base.errors import ArgumentError
from dlhub._kernels.generic.kernel import GenericKernel
from dlhub._kernels.kernel import KERNELS, Kernel, core_of
from dlhub._transforms.traced_call import is_recordable
from dlhub.adapters._private_apis import attempt
from dlhub.adapters._torch._holders import is_dtensor

# Between two graphs, Dynamo would go on to compile the Python that the native call hands over to.
_HANDOVERS = (
    (Kernel, "_call_planned"),
    (Kernel, "_call_watched"),
    (Kernel, "_convert_result"),
    (GenericKernel, "_call_planned"),
)


def _mark_handovers_as_skipped() -> bool:
    """Unlike `torch.compiler.disable`, this costs a call nothing."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    for owner, name in _HANDOVERS:
        set_code_exec_strategy(getattr(owner, name).__code__, skip)
    return True


if not attempt(_mark_handovers_as_skipped)[0]:
    for _owner, _name in _HANDOVERS:
        setattr(_owner, _name, torch.compiler.disable(getattr(_owner, _name)))


def call_kernel(kernel: Kernel, args: tuple[Argument, ...], named: dict[str, Argument]) -> Result:
    """Dynamo traces this. A call that no graph can hold is made between two graphs."""
    values = [*args, *(value for name, value in named.items() if name != "out")]
    out = named.get("out")
    values += out if isinstance(out, tuple | list) else [out]
    to, core = named.get("to"), core_of(kernel)
    is_generic = isinstance(kernel, GenericKernel)
    if (
        _is_recordable(core.key, core.name)
        and any(isinstance(value, torch.Tensor) for value in values)
        and all(_fits_a_graph(value) or (is_generic and _is_static(value)) for value in values)
        and (to is None or (isinstance(to, str) and to == "torch"))
        and named.get("stream") is None
    ):
        return _call_by_key(core.key, core.name, *args, **named)
    return call_between_graphs(kernel, args, named)


def _kernel_for(key: str, name: str) -> Kernel:
    if (kernel := KERNELS.get(key)) is None:
        raise ArgumentError(f"this graph calls the kernel {name}, which was deleted. Keep it")
    return kernel


def _fits_a_graph(value: Argument) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0  # Dynamo takes a NumPy scalar for an array
    if is_dtensor(value):
        return False
    return value is None or isinstance(value, (torch.Tensor, int, float, str))


def _is_static(value: Argument) -> bool:
    if isinstance(value, tuple):
        return all(_is_static(each) for each in value)
    return value is None or isinstance(value, (int, float, str))


@torch.compiler.assume_constant_result
def _is_recordable(key: str, name: str) -> bool:
    return is_recordable(_kernel_for(key, name))


@torch.compiler.allow_in_graph
def _call_by_key(key: str, name: str, /, *args: Argument, **named: Argument) -> Result:
    return _kernel_for(key, name)(*args, **named)


@torch.compiler.disable(
    reason="a graph can hold a dlhub kernel only if it has a signature with an output (add one) "
    "and takes tensors, numbers and text, with no to= or stream=; it can't hold dlhub's "
    "bridge, convert, view or explain"
)
def call_between_graphs(
    function: Callable[..., Result], args: tuple[Argument, ...], named: dict[str, Argument]
) -> Result:
    return function(*args, **named)
