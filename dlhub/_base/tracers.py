"""The way past a tracer of Python bytecode, which can't follow a call into the native core.

The adapters know the tracers, so they `install` these when dlhub is imported. Callers look them up
on this module, since a wrapper would be one more frame for the tracer to compile.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from dlhub._base.aliases import Result

_Result = TypeVar("_Result")


class UntracedCall(Protocol):
    """Calls `function` where no tracer looks into it."""

    def __call__(self, function: Callable[..., _Result], /, *args: object) -> _Result: ...


call_untraced: UntracedCall
call_kernel: Callable[..., Result]
"""`(kernel, args, named)` puts the call in a tracer's graph, or else makes it."""


def install(untraced: UntracedCall, kernel: Callable[..., Result]) -> None:
    global call_untraced, call_kernel
    call_untraced, call_kernel = untraced, kernel
