"""Keeps an interrupt what it is on its way through TVM's C++.

An interrupt is any exception that is no `Exception`, such as `KeyboardInterrupt`. When one leaves a
Python callback, tvm-ffi carries only its kind and its text. A class with no kind comes back as a
`RuntimeError`, which would be taken for a failure of TVM's.
"""

import contextlib
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_EXIT_CODES = {"": None, "None": None, "False": False, "True": True}


def carry_interrupts(core: ModuleType) -> None:
    """Have `tvm_ffi.core` give each class of interrupt a kind, when one first crosses."""

    class Kinds(dict[type, str]):
        def get(self, cls: Any, default: Any = None) -> Any:
            if cls not in self and not issubclass(cls, Exception):
                kind = f"{cls.__name__}.{id(cls):x}"
                core.ERROR_NAME_TO_TYPE[kind] = _maker_of(cls)
                self[cls] = kind
            return super().get(cls, default)

    vars(core)["ERROR_TYPE_TO_NAME"] = Kinds(core.ERROR_TYPE_TO_NAME)


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Raise the interrupt itself, where a library wraps it or fails as it cleans up after it."""
    earlier = sys.exception()  # a program may save its kernels while it handles Ctrl-C
    try:
        yield
    except Exception as error:
        cause = error.__context__
        while isinstance(cause, Exception) and cause is not earlier:
            cause = cause.__context__
        if cause is None or cause is earlier or isinstance(cause, GeneratorExit):
            raise
        raise cause from None


def _maker_of(cls: type[BaseException]) -> type:
    """tvm-ffi makes an error by calling a class with its text."""
    return type(cls.__name__, (), {"__new__": lambda _, text: _made_again(cls, text)})


def _made_again(cls: type[BaseException], text: str) -> BaseException:
    if cls is SystemExit:
        return SystemExit(
            int(text) if re.fullmatch(r"-?\d+", text) else _EXIT_CODES.get(text, text)
        )
    arguments = (text,) if text else ()
    with contextlib.suppress(Exception):
        return cls(*arguments)
    # Its constructor takes something else, and a group can't be made without its members.
    return BaseException.__new__(BaseException if cls is BaseExceptionGroup else cls, *arguments)
