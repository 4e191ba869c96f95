"""The trace that this thread is running, which every function of `xp` adds to."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from dlhub._base.errors import ArgumentError
from dlhub._compiler.tracing.context import KernelContext

_CURRENT: ContextVar[KernelContext] = ContextVar("trace")
_STEP: ContextVar[object] = ContextVar("step", default=None)


def context() -> KernelContext:
    if (found := _CURRENT.get(None)) is None:
        raise ArgumentError(
            "dlhub.xp and its arrays work only while dlhub.jit traces a function. "
            "Decorate the function with @dlhub.jit, and return the arrays that you want to keep"
        )
    return found


@contextlib.contextmanager
def tracing(ctx: KernelContext) -> Iterator[None]:
    token = _CURRENT.set(ctx)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current_step() -> object:
    """What stands for the step of a scan that is being traced, or None outside any."""
    return _STEP.get()


@contextlib.contextmanager
def in_a_step() -> Iterator[None]:
    token = _STEP.set(object())
    try:
        yield
    finally:
        _STEP.reset(token)
