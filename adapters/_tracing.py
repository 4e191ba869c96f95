"""The Python face of a call, for Dynamo: it can't trace the native core, and must not try."""

import sys
from collections.abc import Callable
from typing import TypeVar

from dlhub._base.aliases import Argument, Result
from dlhub._kernels.kernel import Kernel

_Result = TypeVar("_Result")


def call_in_python(
    kernel: Kernel, args: tuple[Argument, ...], named: dict[str, Argument]
) -> Result:
    if _is_dynamo_tracing():
        from dlhub.adapters._torch._dynamo import call_kernel

        return call_kernel(kernel, args, named)
    return kernel._call_natively(*args, **named)


def call_untraced(function: Callable[..., _Result], /, *args: object) -> _Result:
    if _is_dynamo_tracing():
        from dlhub.adapters._torch._dynamo import call_between_graphs

        result: _Result = call_between_graphs(function, args, {})
        return result
    return function(*args)


def _is_dynamo_tracing() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())
