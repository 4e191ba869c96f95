"""What tells one gradient rule from another, as plain data that is the same in every process."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType, MethodType, ModuleType

from dlhub._arrays.reading import is_traced
from dlhub._base.aliases import Argument, Array
from dlhub._base.errors import Error
from dlhub._exchange.containers import PLAIN_VALUES, attributes_of
from dlhub._exchange.convert import convert
from dlhub._exchange.trees import is_array
from dlhub._kernels.generic.kernel import GenericKernel
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._kernels.program import UNKNOWN_CODE
from dlhub._kernels.rules import contents


def fingerprint(rule: object) -> object:
    """A rule's code, and the numbers, arrays, functions and kernels that it holds or names."""
    return _Reader().read(rule)


class _Reader:
    """Reads each function, container and object once, since they may hold each other."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def read(self, value: Argument) -> object:
        if type(value) in PLAIN_VALUES:
            return value
        if isinstance(value, enum.Enum | int | float | str | range | slice):
            return repr(value)
        if isinstance(value, tuple):
            return [self.read(item) for item in value]
        if isinstance(value, type | ModuleType):
            return value.__name__
        if is_array(value):
            with ThreadPoolExecutor(1) as thread:  # where no tracer of the caller's is watching
                return thread.submit(_values, value).result()
        if isinstance(value, Kernel) and not isinstance(value, GenericKernel):
            found = core_of(value).program.fingerprint
            return value.__name__ if found.startswith(UNKNOWN_CODE) else found
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        return self._read_holder(value)

    def _read_holder(self, value: Argument) -> object:
        if isinstance(value, FunctionType):
            held = [self.read(each) for each in _held_by(value)]
            return value.__qualname__, held, *_parts(value.__code__)
        if isinstance(value, GenericKernel):
            return self.read(value._template.function)
        if isinstance(value, MethodType):
            return self.read((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self.read((value.func, value.args, value.keywords))
        if isinstance(value, list):
            return self.read(tuple(value))
        if isinstance(value, Mapping):
            return self.read(tuple(value.items()))
        if isinstance(value, set | frozenset):  # whose order changes from run to run
            return sorted(repr(_Reader().read(item)) for item in value if _is_setting(item))
        attributes = attributes_of(value)
        if "__wrapped__" in attributes:
            return self.read(attributes["__wrapped__"])
        call = inspect.getattr_static(type(value), "__call__", None)
        is_own = isinstance(call, FunctionType) and call.__module__ == type(value).__module__
        settings = [(name, each) for name, each in sorted(attributes.items()) if _is_setting(each)]
        name = value.__name__ if inspect.isbuiltin(value) else type(value).__qualname__
        return name, self.read((call if is_own else None, *settings))


def _is_setting(value: object) -> bool:
    """An object's lists, dicts and other objects are left out: they are its caches and its ties."""
    kinds = (enum.Enum, int, float, str, tuple, FunctionType, functools.partial, Kernel)
    return isinstance(value, kinds) or is_array(value) or "__wrapped__" in dir(value)


def _held_by(function: FunctionType) -> Iterator[object]:
    """Its closure, its defaults and its globals. What it imports is known by the name it reads."""
    held = [*map(contents, function.__closure__ or ()), *(function.__defaults__ or ())]
    held += (function.__kwdefaults__ or {}).values()
    for name in dict.fromkeys(_globals_read(function.__code__)):
        value = function.__globals__.get(name)
        if not isinstance(value, FunctionType) or value.__module__ == function.__module__:
            held.append(value)
    return (each for each in held if each is not None and not isinstance(each, ModuleType))


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _parts(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _values(array: Array) -> object:
    """One that is being trained or traced has no lasting values."""
    if not is_traced(array):
        with contextlib.suppress(Error):
            host = convert(array, "numpy", device="cpu", readonly=True)
            return str(host.dtype), host.shape, hashlib.sha256(host.tobytes()).hexdigest()
    return "array"
