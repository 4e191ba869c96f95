"""Whether kernels must give the same bits on every run, which rules out atomic sums of floats.

Generated host code asks in each call, perhaps on a thread that mustn't wait for the GIL. So an
adapter hands over a C function that reads its framework's setting.
"""

import ctypes

SYMBOL = "__dlhub_determinism"


class _Setting(ctypes.Structure):
    """As _compiler/cuda/determinism.py reads it. Saved libraries do too, so it may only grow."""

    _fields_ = (("always", ctypes.c_bool), ("getter", ctypes.c_void_p), ("owner", ctypes.c_void_p))


_setting = _Setting()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_setting))  # a kernel may run while Python ends


def address() -> int:
    return ctypes.addressof(_setting)


def require() -> None:
    """Be deterministic from now on."""
    _setting.always = True


def follow(getter: int, owner: int) -> None:
    """Be deterministic while the C function `bool getter(void* owner)` says so."""
    _setting.owner = owner
    _setting.getter = getter
