"""From any array to its description: the first step of every operation."""

from dlhub._arrays.copy_only import CopyOnlyArray
from dlhub._arrays.framework import Framework, mark_origin
from dlhub._arrays.protocols import is_array_like
from dlhub._arrays.registry import framework_named, framework_of, learn_type
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, claim, keep_write_alias, mark_ready_on, ready_stream
from dlhub._base import tracers
from dlhub._base.aliases import Array
from dlhub._base.errors import ArgumentError, Error, ExchangeError, naming_errors, type_name
from dlhub._cuda import driver

Source = View | CopyOnlyArray


def view(x: Array) -> View:
    """Describe an array of any framework, with no copy.

    >>> import numpy as np
    >>> view(np.ones((3, 4), np.float32).T)
    float32[4, 3] numpy cpu strided
    """
    return x if isinstance(x, View) else tracers.call_untraced(_view, x)


def _view(x: Array) -> View:
    framework = checked_framework("x", x)
    with naming_errors("x"), StreamScope() as scope:
        source = read(x, framework, scope)
        if isinstance(source, CopyOnlyArray):
            raise ExchangeError(
                f"has no view: {source.reason.cause}. dlhub.convert copies it; "
                f"to share it, {source.reason.remedy}"
            )
        claim(source)
        framework.reader.pin(x)
        keep_write_alias(source, framework.reader.write_alias(x))
        if source.device.type == "cuda":
            driver.primary_context(source.device.index)  # a missing driver is refused here
            stream = ready_stream(source) or framework.streams.current(source.device)
            mark_ready_on(source, stream and stream.for_later())
    return source


def is_traced(array: Array) -> bool:
    """Whether the array's framework is tracing or differentiating it."""
    framework = None if isinstance(array, View) else framework_of(array)
    return framework is not None and framework.is_traced(array)


def checked_framework(name: str, value: object, expected: str = "an array") -> Framework:
    """The framework of an argument that must be an array."""
    if (framework := framework_of(value)) is None:
        if is_array_like(value):
            return framework_named("dlpack")
        raise ArgumentError(
            f"{name} must be {expected}, got {type_name(value)}. Pass an array of NumPy, torch, "
            "JAX, CuPy or TVM, or another DLPack producer; np.asarray makes one from numbers"
        )
    return framework


def read(array: Array, framework: Framework, scope: StreamScope) -> Source:
    """The array's description. This copies nothing and consumes no capsule.

    Its refusals are worded to follow the array's name.
    """
    if isinstance(array, View):
        return array
    try:
        source = framework.reader.read(array, scope.producer_stream)
    except Error:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExchangeError(
            f"is a {type_name(array)} that can't be exported ({type_name(error)}: {reason}). "
            "Make a plain dense array of it first"
        ) from error
    if isinstance(source, View):
        mark_origin(source, framework)
        learn_type(type(array), framework, source.device)
    return source
