"""From any array to its description: the first step of every operation."""

from typing import Any

from dlhub._arrays.adapter import Adapter
from dlhub._arrays.copy_only import CopyOnlyArray
from dlhub._arrays.registry import adapter_named, adapter_of
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.errors import ArgumentError, Error, ExchangeError, naming_errors, type_name
from dlhub._cuda import driver
from dlhub.adapters._tracing import call_untraced

Source = View | CopyOnlyArray


def view(x: Any) -> View:
    """Describe an array of any framework, with no copy.

    >>> import numpy as np
    >>> view(np.ones((3, 4), np.float32).T)
    float32[4, 3] numpy cpu strided
    """
    return x if isinstance(x, View) else call_untraced(_view, x)


def _view(x: Any) -> View:
    adapter = reader_of("x", x)
    with naming_errors("x"), StreamScope() as work:
        source = read(x, adapter, work)
        if isinstance(source, CopyOnlyArray):
            raise ExchangeError(
                f"has no view: {source.reason.cause}. dlhub.convert copies it; "
                f"to share it, {source.reason.remedy}"
            )
        source._claim()
        adapter._pin(x)
        source._source = adapter._witness(x)
        if source.device.type == "cuda":
            driver.primary_context(source.device.index)  # a missing driver is refused here
            stream = source._stream or adapter._stream(source.device)
            source._stream = stream and stream.for_later()
    return source


def framework_of(value: object) -> Adapter | None:
    """The adapter behind an array or a View; None for anything else."""
    if isinstance(value, View):
        return value._adapter or adapter_named("dlpack")
    return adapter_of(value)


def is_traced(array: Any) -> bool:
    adapter = None if isinstance(array, View) else framework_of(array)
    return adapter is not None and adapter._is_traced(array)


def reader_of(name: str, value: object, expected: str = "an array") -> Adapter:
    if (adapter := framework_of(value)) is None:
        raise ArgumentError(
            f"{name} must be {expected}, got {type_name(value)}. Pass an array of NumPy, torch, "
            "JAX, CuPy or TVM, or another DLPack producer; np.asarray makes one from numbers"
        )
    return adapter


def read(array: Any, adapter: Adapter, work: StreamScope) -> Source:
    """It copies nothing and consumes no capsule. Its refusals are worded to follow a name."""
    if isinstance(array, View):
        return array
    try:
        source = adapter._read(array, work.producer_stream)
    except Error:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExchangeError(
            f"is a {type_name(array)} that can't be exported ({type_name(error)}: {reason}). "
            "Make a plain dense array of it first"
        ) from error
    if isinstance(source, View):
        source._adapter = adapter
    return source
