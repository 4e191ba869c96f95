"""What differs when a bridged function's caller is TVM: containers, borrowed memory and errors."""

import contextlib
import os
import sys
import threading
import traceback
from ctypes import c_char
from typing import Any

from dlhub import _native
from dlhub._arrays.needs import Flag
from dlhub._arrays.view import View
from dlhub._base.ffi import ffi

_ERROR_KIND = "PythonError"
# The last error that left a callback on this thread, and the message that TVM carries for it.
_raised = threading.local()


def unpack(value: Any) -> Any:
    """TVM's containers as Python's."""
    if (tvm_ffi := sys.modules.get("tvm_ffi")) is None:
        return value
    if isinstance(value, tvm_ffi.Array | tvm_ffi.List):
        return [unpack(item) for item in value]
    if isinstance(value, tvm_ffi.Map | tvm_ffi.Dict):
        return {key: unpack(item) for key, item in value.items()}
    return value


def is_borrowed(array: Any) -> bool:
    """Whether its memory goes when the callback returns, as XLA's does behind an owned tensor."""
    if isinstance(array, View):
        return bool(array._flags & Flag.BORROWED)
    is_tvm = "tvm_ffi" in sys.modules and isinstance(array, ffi().core.Tensor)
    return is_tvm and (not array.__chandle__() or _native.is_in_xla_call())


def is_write_protected(view: View) -> bool:
    """A borrowed tensor has no read-only flag. The system can try a write without crashing."""
    first = (c_char * 1).from_address(view.data_ptr)
    reader, writer = os.pipe()
    try:
        os.write(writer, first)
        os.readv(reader, [first])
    except OSError:
        return True
    finally:
        os.close(reader)
        os.close(writer)
    return False


def send_through_tvm(error: BaseException) -> None:
    """Make TVM raise `error` itself in its own caller, where it would raise a lookalike."""
    _clear_own_frames(error)
    ffi().register_error(_ERROR_KIND, _Recovered)
    _raised.error, _raised.message = error, f"{type(error).__name__}: {error}"
    vars(error)["__tvm_ffi_error__"] = ffi().core.Error(_ERROR_KIND, _raised.message, "")


def _clear_own_frames(error: BaseException | None) -> None:
    """A debugger would print the borrowed tensors that they hold."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("dlhub."):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


def forget_last_error() -> None:
    """It is kept until now, since on its way up it may cross TVM any number of times."""
    vars(_raised).clear()


class _Recovered(RuntimeError):
    """tvm_ffi builds an error by calling the class of its kind. This one gives the original."""

    def __new__(cls, message: str) -> Any:
        raised = vars(_raised)
        return raised["error"] if raised.get("message") == message else RuntimeError(message)
