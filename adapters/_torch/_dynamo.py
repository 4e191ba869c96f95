"""What Dynamo puts in its graph for a kernel call, and what it leaves out."""

from collections.abc import Callable

import numpy as np
import torch

from dlhub._base.aliases import Argument, Result
from dlhub._transforms.traced_call import is_recordable
from dlhub.adapters._private_apis import attempt
from dlhub.adapters._torch._operators import kernel_for
from dlhub.kernels._kernel import Kernel, core_of

# Between two graphs, Dynamo would go on to compile the Python that the native call hands over to.
_HANDOVERS = ("_call_planned", "_convert_result")


def _mark_handovers_as_skipped() -> bool:
    """Unlike `torch.compiler.disable`, this costs a call nothing."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    for name in _HANDOVERS:
        set_code_exec_strategy(getattr(Kernel, name).__code__, skip)
    return True


if not attempt(_mark_handovers_as_skipped)[0]:
    for _name in _HANDOVERS:
        setattr(Kernel, _name, torch.compiler.disable(getattr(Kernel, _name)))


def call_kernel(kernel: Kernel, args: tuple[Argument, ...], named: dict[str, Argument]) -> Result:
    """Dynamo traces this. A call that no graph can hold is made between two graphs."""
    values = [*args, *(value for name, value in named.items() if name != "out")]
    out = named.get("out")
    values += out if isinstance(out, tuple | list) else [out]
    to, core = named.get("to"), core_of(kernel)
    if (
        _is_recordable(core.key, core.name)
        and any(isinstance(value, torch.Tensor) for value in values)
        and all(_fits_a_graph(value) for value in values)
        and (to is None or (isinstance(to, str) and to == "torch"))
        and named.get("stream") is None
    ):
        return _call_by_key(core.key, core.name, *args, **named)
    return call_between_graphs(kernel, args, named)


def _fits_a_graph(value: Argument) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0  # Dynamo takes a NumPy scalar for an array
    return value is None or isinstance(value, (torch.Tensor, int, float, str))


@torch.compiler.assume_constant_result
def _is_recordable(key: str, name: str) -> bool:
    return is_recordable(kernel_for(key, name))


@torch.compiler.allow_in_graph
def _call_by_key(key: str, name: str, /, *args: Argument, **named: Argument) -> Result:
    return kernel_for(key, name)(*args, **named)


@torch.compiler.disable(
    reason="a graph can hold a dlhub kernel only if it has a signature with an output (add one) "
    "and takes tensors, numbers and text, with no to= or stream=; it can't hold dlhub's "
    "bridge, convert, view or explain"
)
def call_between_graphs(
    function: Callable[..., Result], args: tuple[Argument, ...], named: dict[str, Argument]
) -> Result:
    return function(*args, **named)
