"""TVM's containers and errors, as they cross into a callback and out of a packed function."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from typing import Any

import tvm_ffi

from dlhub._base.aliases import Argument, Array, Result

_ERROR_KIND = "PythonError"
# The last error that left a callback on this thread, and the message that TVM carries for it.
_raised = threading.local()


class TvmConvention:
    """The `CallingConvention` of packed functions."""

    def unpack_argument(self, value: Argument) -> Argument:
        if isinstance(value, tvm_ffi.Array | tvm_ffi.List):
            return [self.unpack_argument(item) for item in value]
        if isinstance(value, tvm_ffi.Map | tvm_ffi.Dict):
            return {key: self.unpack_argument(item) for key, item in value.items()}
        return value

    def unpack_result(self, value: Result, tensor: Callable[[Array], Array]) -> Result:
        """A container that holds no tensor stays opaque, as other objects do."""
        if isinstance(value, tvm_ffi.core.Tensor):
            return tensor(value)
        if isinstance(value, tvm_ffi.Array | tvm_ffi.List) and _holds_tensors(value):
            return tuple(self.unpack_result(item, tensor) for item in value)
        if isinstance(value, tvm_ffi.Map | tvm_ffi.Dict) and _holds_tensors(value):
            return {key: self.unpack_result(item, tensor) for key, item in value.items()}
        return value

    def send_error(self, error: BaseException) -> None:
        """TVM would raise a lookalike."""
        _clear_own_frames(error)
        tvm_ffi.register_error(_ERROR_KIND, _Recovered)
        _raised.error, _raised.message = error, f"{type(error).__name__}: {error}"
        vars(error)["__tvm_ffi_error__"] = tvm_ffi.core.Error(_ERROR_KIND, _raised.message, "")

    def forget_error(self) -> None:
        """It is kept until now, since on its way up it may cross TVM any number of times."""
        vars(_raised).clear()


def _holds_tensors(value: object) -> bool:
    if isinstance(value, tvm_ffi.Map | tvm_ffi.Dict):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, tvm_ffi.Array | tvm_ffi.List):
        return any(map(_holds_tensors, value))
    return isinstance(value, tvm_ffi.core.Tensor)


def _clear_own_frames(error: BaseException | None) -> None:
    """A debugger would print the borrowed tensors that they hold."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("dlhub."):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


class _Recovered(RuntimeError):
    """The error class that tvm_ffi calls to rebuild a callback's error. It gives the original."""

    def __new__(cls, message: str) -> Any:
        raised = vars(_raised)
        return raised["error"] if raised.get("message") == message else RuntimeError(message)
