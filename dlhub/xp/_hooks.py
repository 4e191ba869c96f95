"""What takes NumPy's place while a function is traced, where NumPy wouldn't hand a call over.

NumPy hands one over only to an array among certain of its arguments. `np.zeros(n)` has none,
`np.sum([x, y])` has them in a list, and `TABLE[ids]` is no function at all. The replacements act
only for the function's own calls, on its own thread.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from dlhub._compiler.arithmetic.building import Hook
from dlhub._kernels.generic.captures import globals_read, is_library
from dlhub._kernels.rules import contents
from dlhub.xp import _creation, _joins, _scipy, _shapes
from dlhub.xp._dispatch import Dispatching, is_authors, without_layout
from dlhub.xp._operands import as_array, is_traced

BUFFERS = {"empty": _creation.zeros} | {n: getattr(_creation, n) for n in ("zeros", "ones", "full")}
LITERALS = {"array": _creation.array}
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
    *((np, name) for name in ("max", "min", "amax", "amin", "argmax", "argmin", "dot")),
    (np.linalg, "norm"),
]


def hooks(creating: Mapping[str, Any], used: set[str], *, lookups: bool) -> list[Hook]:
    """`used` gets each of `creating` that runs. With `lookups`, `np.array` gives a `Table`."""
    special = sys.modules.get("scipy.special")
    conversions = _CONVERSIONS | {(special, n): f for n, f in _scipy.FUNCTIONS.items() if special}
    return [
        *(
            (owner, name, functools.partial(_converting, own, lookups))
            for (owner, name), own in conversions.items()
        ),
        *((np, name, functools.partial(_creating, used, own)) for name, own in creating.items()),
        *((*place, _of_a_list) for place in _OF_LISTS),
        (type(np.r_), "__getitem__", functools.partial(_joining, _joins.by_rows)),
        (type(np.c_), "__getitem__", functools.partial(_joining, _joins.by_columns)),
    ]


class Table(np.ndarray[Any, Any]):
    """A NumPy array that traced values can index."""

    def __getitem__(self, key: Any) -> Any:
        return as_array(self)[key] if is_traced(key) else super().__getitem__(key)


def rebound(function: object, originals: Mapping[tuple[object, str], object]) -> Any:
    """A copy of a function that reads a `Table` for each NumPy array, as do those that it calls.

    A name for one of the `originals` gets what is in that one's place now.
    """
    return _rebound(function, {id(old): getattr(*place) for place, old in originals.items()})


def _rebound(value: Any, seen: dict[int, Any]) -> Any:
    if id(value) in seen:
        return seen[id(value)]
    if type(value) is np.ndarray:
        return value.view(Table)
    seen[id(value)] = new = value  # until it is done, for what leads back to it
    if type(value) in (tuple, list):
        new = type(value)(_rebound(each, seen) for each in value)
    elif type(value) is dict:
        new = {key: _rebound(each, seen) for key, each in value.items()}
    elif type(value) is functools.partial:
        function, args, named = (
            _rebound(x, seen) for x in (value.func, value.args, value.keywords)
        )
        new = functools.partial(function, *args, **named)
    elif type(value) is MethodType:
        new = MethodType(_rebound(value.__func__, seen), _rebound(value.__self__, seen))
    elif type(value) is FunctionType and not is_library(value):
        new = _rebound_function(value, seen)
    elif arrays := _arrays_of(value):
        vars(new := copy.copy(value)).update(_rebound(arrays, {}))
    seen[id(value)] = new
    return new


def _arrays_of(value: object) -> dict[str, Any]:
    """The attributes of an object of the user's that are NumPy arrays."""
    attributes = {} if is_library(type(value)) else getattr(value, "__dict__", {})
    return {name: each for name, each in attributes.items() if type(each) is np.ndarray}


def _rebound_function(function: FunctionType, seen: dict[int, Any]) -> FunctionType:
    names = dict(function.__globals__)
    names |= {name: _rebound(names[name], seen) for name in globals_read(function) if name in names}
    cells = [(cell, _rebound(contents(cell), seen)) for cell in function.__closure__ or ()]
    closure = tuple(cell if x is contents(cell) else CellType(x) for cell, x in cells)
    defaults = _rebound(function.__defaults__, seen)
    new = FunctionType(function.__code__, names, None, defaults, closure)
    new.__kwdefaults__ = _rebound(function.__kwdefaults__, seen)
    return new


def _converting(
    own: Callable[..., Any], lookups: bool, original: Any, *args: Any, **named: Any
) -> Any:
    if not _is_authors_call(own, args, named):
        return original(*args, **named)
    if is_traced(args[:1]):
        return own(*args, **without_layout(named))
    found = original(*args, **named)
    return found.view(Table) if lookups and type(found) is np.ndarray else found


def _creating(
    used: set[str], own: Callable[..., Any], original: Any, *args: Any, **named: Any
) -> Any:
    if not _is_authors_call(own, args, named):
        return original(*args, **named)
    used.add(own.__name__)
    return own(*args, **without_layout(named))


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
        inspect.signature(own).bind(*args, **without_layout(named))
    except TypeError:
        return False
    return True
