"""How a call of one of NumPy's functions on a traced value finds its implementation."""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from dlhub._compiler.tracing.authors import Unsupported
from dlhub._kernels.generic.captures import LIBRARIES

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
"""By NumPy's function. The key `np.ufunc` serves every ufunc."""

_SHAPED_BY_VALUES = ("nonzero", "flatnonzero", "argwhere", "compress", "extract", "unique")
KEEP_THE_SHAPE = "Keep the shape with np.where(condition, x, 0), or a reduction's where="


def implements(*originals: object) -> Callable[[Function], Function]:
    """Register a function for NumPy's own. It has their parameters, or the first few of those."""

    def register(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def lacking(name: str) -> Unsupported:
    if name.rpartition(".")[2].startswith(_SHAPED_BY_VALUES):
        return Unsupported(f"the shape of {name} depends on an array's values", KEEP_THE_SHAPE)
    return Unsupported(
        f"dlhub.jit has no {name}", "Write it with other functions, or call it outside the kernel"
    )


def without_layout(named: Mapping[str, Any]) -> dict[str, Any]:
    """A call's keywords without `order="C"`, which is how any array is traced."""
    return {name: value for name, value in named.items() if name != "order" or value != "C"}


def is_authors(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


class Dispatching:
    """A value that takes over the NumPy functions which it is given to."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the function's own `isinstance` takes the branch that it would under NumPy."""
        frame = sys._getframe(1)
        while frame.f_code.co_name in ("__instancecheck__", "isscalar") and frame.f_back:
            frame = frame.f_back
        return self._stands_for() if is_authors(frame) else type(self)

    def _stands_for(self) -> type:
        return np.ndarray

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        return IMPLEMENTATIONS[np.ufunc](ufunc, method, *inputs, **named)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        if (found := IMPLEMENTATIONS.get(function)) is None:
            raise lacking(name)
        named = without_layout(kwargs)
        out, python = named.pop("out", None), inspect.signature(found)
        try:
            python.bind(*args, **named)
        except TypeError as error:
            raise Unsupported(
                f"dlhub.jit has no {name} with these arguments ({error})",
                f"It takes {', '.join(python.parameters)}",
            ) from None
        result = found(*args, **named)
        if out is None:
            return result
        if np.shape(out) != result.shape:
            raise ValueError(f"out must have the shape of the result of {name}")
        IMPLEMENTATIONS[np.copyto](out, result)
        return out
