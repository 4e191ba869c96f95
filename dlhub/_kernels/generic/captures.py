"""What a generic kernel's function reads besides its arguments, so that a change is noticed.

native/generic.cpp reads a `Capture` by position.
"""

import argparse
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from dlhub._kernels.kernel import Kernel, core_of

LIBRARIES = sys.stdlib_module_names | {"dlhub", "jax", "numpy", "scipy", "torch", "tvm", "tvm_ffi"}
_NAMESPACES = (type, ModuleType, SimpleNamespace, argparse.Namespace)
_PLAIN = (bool, int, float, str)
_MAX_ITEMS = 16  # of a list or a dict; each costs every call a few nanoseconds
_ABSENT = object()


class Capture(NamedTuple):
    """An item or an attribute, with the object that it was when the function was traced."""

    holder: Any
    key: Any
    is_item: bool
    value: object

    def current(self) -> object:
        try:
            return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):  # the last is for an empty cell
            return _ABSENT

    def is_rebound(self) -> bool:
        return self.current() is not self.value

    def has_changed(self) -> bool:
        """Whether it is rebound to anything but an equal number, string or tuple of those."""
        now = self.current()
        is_equal = _is_plain(now) and _is_plain(self.value) and repr(now) == repr(self.value)
        return now is not self.value and not is_equal


def captures_of(function: Callable[..., object]) -> list[Capture]:
    """Its globals and its closure's variables, and those of the functions that they lead to.

    Of the objects on the way it takes the attributes that this code names, and the items of short
    lists and dicts. It stops at the standard library, and at TVM and the frameworks.
    """
    names: set[str] = set()
    while True:
        count, found = len(names), []
        seen, pending = {id(function)}, list[object]([function])
        for value in pending:
            own, leads = _inside(value, names)
            found += [capture for capture in own if not _is_fixed(capture.value)]
            for each in (*leads, *(capture.value for capture in own)):
                if id(each) not in seen and not is_library(each):
                    seen.add(id(each))
                    pending.append(each)
        if len(names) == count:  # else an object that was passed may have more to give
            return found


def _inside(value: Any, names: set[str]) -> tuple[list[Capture], list[Any]]:
    """What can be rebound in `value`, and what else it holds. A function adds to `names`."""
    if isinstance(value, FunctionType):
        names.update(name for code in _codes(value.__code__) for name in code.co_names)
        read = globals_read(value)
        places: list[tuple[Any, Any, bool]] = [(value.__globals__, name, True) for name in read]
        places += [(cell, "cell_contents", False) for cell in value.__closure__ or ()]
        return _captured(places), [value.__defaults__, value.__kwdefaults__]
    if isinstance(value, MethodType):
        return [], [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [], [value.func, value.args, value.keywords]
    if isinstance(value, Kernel):  # it is inlined, with the rule that its key stands for
        template = getattr(value, "_template", None)
        return _captured([(core_of(value), "key", False)]), [template.function] if template else []
    if type(value) in (list, dict):
        keys = [
            key for key in (value if type(value) is dict else range(len(value))) if _is_plain(key)
        ]
        return _captured([(value, key, True) for key in keys if len(keys) <= _MAX_ITEMS]), []
    if isinstance(value, tuple):
        return [], list(value[:_MAX_ITEMS])
    if is_library(type(value)) and not isinstance(value, _NAMESPACES):
        return [], []
    found = {name: inspect.getattr_static(value, name, _ABSENT) for name in (*names, "__call__")}
    data = [name for name, each in found.items() if _is_data(each)]
    is_module = isinstance(value, ModuleType)
    methods = {name: each for name, each in found.items() if isinstance(each, FunctionType)}
    places = [(value, name, False) for name in (*data, *(methods if is_module else ()))]
    return _captured(places), list(methods.values())


def _captured(places: list[tuple[Any, Any, bool]]) -> list[Capture]:
    found = (Capture(*place, None) for place in places)
    return [each._replace(value=now) for each in found if (now := each.current()) is not _ABSENT]


def globals_read(function: FunctionType) -> list[str]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    return list(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_data(attribute: object) -> bool:
    """Whether reading it runs no code."""
    is_slot = isinstance(attribute, MemberDescriptorType)
    return attribute is not _ABSENT and (is_slot or not hasattr(type(attribute), "__get__"))


def _is_fixed(value: object) -> bool:
    """Nobody rebinds the name `te`, and each call would pay to see that."""
    return isinstance(value, ModuleType) and is_library(value)


def is_library(value: object) -> bool:
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, FunctionType | type):
        name = str(value.__module__)
    else:
        return False
    return name.partition(".")[0] in LIBRARIES


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in _PLAIN
