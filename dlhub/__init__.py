"""The DLPack hub between NumPy, PyTorch, CuPy, JAX and Apache TVM."""

import importlib as _importlib
import typing as _typing

try:
    _importlib.import_module("dlhub._native")
except ModuleNotFoundError as _error:
    raise ImportError(
        f"dlhub was imported from {__path__[0]}, which has no compiled extension. If that is a "
        "source checkout, start Python in another folder, or build it there with `pip install -e .`"
    ) from _error

import dlhub._arrays.exporting as _exporting  # noqa: F401 (View's exports come from here)
import dlhub._pickles as _pickles  # noqa: F401 (it tells pickle how)
import dlhub.adapters as _adapters  # noqa: F401 (it declares the built-in frameworks)
from dlhub._api import jit, kernel, model, save
from dlhub._arrays.adapter import Adapter
from dlhub._arrays.libraries import register_adapter
from dlhub._arrays.reading import view
from dlhub._arrays.view import View
from dlhub._base.devices import Device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError, CopyWarning, Error, ExchangeError
from dlhub._base.threads import get_num_threads, set_num_threads
from dlhub._exchange.convert import explain
from dlhub._exchange.profile import profile
from dlhub._exchange.report import Plan
from dlhub._kernels.kernel import Kernel
from dlhub._kernels.models.model import Model
from dlhub._libraries.library import Library, load
from dlhub._modules import jax_function, torch_module
from dlhub._transforms.bridge import bridge

if _typing.TYPE_CHECKING:
    from dlhub._typed import convert

    from . import xp as xp
else:
    from dlhub._exchange.convert import convert

    def __getattr__(name: str) -> object:
        """`xp` loads the compiler, so it is imported on first use."""
        if name != "xp":
            raise AttributeError(f"module 'dlhub' has no attribute {name!r}")
        return _importlib.import_module("dlhub.xp")


__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "ArgumentError",
    "CopyWarning",
    "DType",
    "Device",
    "Error",
    "ExchangeError",
    "Kernel",
    "Library",
    "Model",
    "Plan",
    "View",
    "bridge",
    "convert",
    "explain",
    "get_num_threads",
    "jax_function",
    "jit",
    "kernel",
    "load",
    "model",
    "profile",
    "register_adapter",
    "save",
    "set_num_threads",
    "torch_module",
    "view",
]
