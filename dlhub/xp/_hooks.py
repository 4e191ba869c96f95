"""What takes NumPy's place while a function is traced, where NumPy wouldn't hand a call over.

NumPy hands one over only to an array among certain of its arguments. `np.zeros(n)` has none,
`np.sum([x, y])` has them in a list, and `TABLE[ids]` is no function at all. The replacements act
only for the function's own calls, on its own thread.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

import numpy as np

from dlhub._compiler.arithmetic.building import Hook
from dlhub._kernels.generic.captures import globals_read, is_library
from dlhub._kernels.rules import contents
from dlhub.xp import _creation, _joins, _shapes
from dlhub.xp._dispatch import Dispatching, is_authors
from dlhub.xp._operands import as_array, is_traced

BUFFERS = {"empty": _creation.zeros} | {n: getattr(_creation, n) for n in ("zeros", "ones", "full")}
PATTERNS = {n: getattr(_creation, n) for n in ("arange", "linspace", "eye", "identity", "tri")}
_CONVERSIONS: dict[tuple[object, str], Callable[..., Any]] = {
    (np, "asarray"): _creation.asarray,
    (np, "asanyarray"): _creation.asarray,
    (np, "array"): _creation.array,
    (np, "ascontiguousarray"): _shapes.ascontiguousarray,
    (np.lib.stride_tricks, "as_strided"): _shapes.as_strided,
}
_OF_LISTS = [
    *((np, name) for name in ("sum", "prod", "mean", "std", "var", "median", "any", "all", "take")),
    *((np, name) for name in ("max", "min", "amax", "amin", "argmax", "argmin")),
    (np.linalg, "norm"),
]
_PLACES = [*_CONVERSIONS, *_OF_LISTS, *((np, name) for name in BUFFERS | PATTERNS)]
_REPLACED = {id(getattr(*place)): place for place in _PLACES}


def hooks(creating: Mapping[str, Any], used: set[str], *, lookups: bool) -> list[Hook]:
    """`used` gets each of `creating` that runs. With `lookups`, `np.array` gives a `Table`."""
    return [
        *((*at, functools.partial(_converting, own, lookups)) for at, own in _CONVERSIONS.items()),
        *((np, name, functools.partial(_creating, used, own)) for name, own in creating.items()),
        *((*place, _of_a_list) for place in _OF_LISTS),
        (type(np.r_), "__getitem__", functools.partial(_joining, _joins.by_rows)),
        (type(np.c_), "__getitem__", functools.partial(_joining, _joins.by_columns)),
    ]


class Table(np.ndarray[Any, Any]):
    """A NumPy array that traced values can index."""

    def __getitem__(self, key: Any) -> Any:
        return as_array(self)[key] if is_traced(key) else super().__getitem__(key)


def rebound(value: Any, seen: dict[int, Any] | None = None) -> Any:
    """A copy of a function that reads a `Table` for each NumPy array, as do those that it calls.

    A name that was imported from NumPy gets its replacement. Call this within the hooks.
    """
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)]
    if id(value) in _REPLACED:
        return getattr(*_REPLACED[id(value)])
    if type(value) is np.ndarray:
        return value.view(Table)
    seen[id(value)] = value  # until it is done, for what leads back to it
    if type(value) in (tuple, list):
        value = type(value)(rebound(each, seen) for each in value)
    elif type(value) is dict:
        value = {key: rebound(each, seen) for key, each in value.items()}
    elif type(value) is functools.partial:
        function, args, named = (rebound(x, seen) for x in (value.func, value.args, value.keywords))
        value = functools.partial(function, *args, **named)
    elif isinstance(value, FunctionType) and not is_library(value):
        value = _rebound_function(value, seen)
    return value


def _rebound_function(function: FunctionType, seen: dict[int, Any]) -> FunctionType:
    names = dict(function.__globals__)
    names |= {name: rebound(names[name], seen) for name in globals_read(function) if name in names}
    cells = [(cell, rebound(contents(cell), seen)) for cell in function.__closure__ or ()]
    closure = tuple(cell if new is contents(cell) else CellType(new) for cell, new in cells)
    defaults = rebound(function.__defaults__, seen)
    seen[id(function)] = copy = FunctionType(function.__code__, names, None, defaults, closure)
    copy.__kwdefaults__ = rebound(function.__kwdefaults__, seen)
    return copy


def _converting(
    own: Callable[..., Any], lookups: bool, original: Any, *args: Any, **named: Any
) -> Any:
    if not _is_authors_call(own, args, named):
        return original(*args, **named)
    if is_traced(args[:1]):
        return own(*args, **named)
    return original(*args, **named).view(Table) if lookups else original(*args, **named)


def _creating(
    used: set[str], own: Callable[..., Any], original: Any, *args: Any, **named: Any
) -> Any:
    if not _is_authors_call(own, args, named):
        return original(*args, **named)
    used.add(own.__name__)
    return own(*args, **named)


def _of_a_list(original: Any, *args: Any, **named: Any) -> Any:
    if is_traced(args[:2]) and not isinstance(args[0], Dispatching):
        args = as_array(args[0]), *args[1:]
    return original(*args, **named)


def _joining(own: Callable[..., Any], original: Any, joiner: object, key: Any) -> Any:
    return (
        own(key if isinstance(key, tuple) else (key,)) if is_traced(key) else original(joiner, key)
    )


def _is_authors_call(own: Callable[..., Any], args: Any, named: Any) -> bool:
    """Whether the caller of a replaced function is no library, and `own` takes its arguments."""
    if not is_authors(sys._getframe(3)):  # past this, the replacement and `hooked`'s dispatch
        return False
    try:
        inspect.signature(own).bind(*args, **named)
    except TypeError:
        return False
    return True
