"""Has dlhub's CUDA kernels follow `torch.use_deterministic_algorithms`."""

import ctypes
from typing import Any

import torch

from dlhub._cuda import determinism
from dlhub.adapters._private_apis import attempt

# at::globalContext() and at::Context::deterministicAlgorithms(), which need no GIL.
_CONTEXT, _GETTER = "_ZN2at13globalContextEv", "_ZNK2at7Context23deterministicAlgorithmsEv"
_Getter = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
_in_python = _Getter(lambda _: torch.are_deterministic_algorithms_enabled())


def connect() -> None:
    getter, context = attempt(_in_aten)[0] or (_in_python, 0)
    determinism.follow(ctypes.cast(getter, ctypes.c_void_p).value or 0, context)


def _in_aten() -> tuple[Any, int]:
    library = ctypes.CDLL(torch._C.__file__)
    return _Getter((_GETTER, library)), ctypes.CFUNCTYPE(ctypes.c_void_p)((_CONTEXT, library))()
