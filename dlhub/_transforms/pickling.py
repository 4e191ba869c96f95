"""Pickling the user's function, which pickle can do only if it can import it by name."""

import functools
import inspect
import sys
from types import FunctionType

from dlhub._kernels.rules import ByValue


def is_importable(thing: object) -> bool:
    """Whether its module and its name lead back to it in any process, as no script's do."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    at = sys.modules.get(str(module))
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), at)
    return found is thing and module != "__main__"


def pickled_function(function: object) -> object:
    """What to pickle for a callable. A lambda, or a function that is local, goes by value.

    Any other is left to the pickler, so that a module stays one with its other uses in the pickle.
    """
    inner = function.func if isinstance(function, functools.partial) else function
    if isinstance(inner, FunctionType):
        return function if is_importable(inner) else ByValue(function)
    # A wrapper, such as `jax.jit` makes, may have taken the name of the function that it pickles.
    is_wrapper = hasattr(inner, "__wrapped__") or inspect.ismethoddescriptor(inner)
    return ByValue(function) if is_wrapper else function
