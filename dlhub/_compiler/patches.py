"""Notices a library that isn't what its version says: edited, built again, or patched in memory."""

import functools
import hashlib
import itertools
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

# TVM and torch hold functions of these as they come.
_EXPECTED = frozenset(
    {"dlhub", "numpy", "sympy", "torch", "tvm", "tvm_ffi", "typing_extensions"}
    | sys.stdlib_module_names
)


def installation(package: ModuleType) -> str:
    """A hash of the sizes and times of its code's files, which are too large to read each time."""
    found = []
    for folder, inner, names in os.walk(package.__path__[0]):
        inner[:] = sorted(set(inner) - {"__pycache__", "include"})
        paths = (os.path.join(folder, name) for name in names if name.endswith((".py", ".so")))
        found += sorted(map(file_version, filter(os.path.exists, paths)))
    return hashlib.sha256(repr(found).encode()).hexdigest()


def file_version(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class Namespaces:
    """A package, the loaded modules in some of its parts, and the classes that those hold."""

    def __init__(self, package: str, *parts: str) -> None:
        self._package, self._starts = package, tuple(f"{package}.{part}." for part in parts)
        # The last search: how many modules there were, where it looked, at what, and its answer.
        self._last: tuple[int, list[Any], list[object], bool] = (0, [], [], False)

    def have_patch(self) -> bool:
        """Each key asks, so they are searched again only if something in them has changed."""
        count, owners, seen, found = self._last
        values = _values(owners)
        is_same = len(values) == len(seen) and all(map(operator.is_, values, seen))
        if count != len(sys.modules) or not is_same:
            count, owners = len(sys.modules), self._owners()
            found = has_patch(values := _values(owners))
            self._last = count, owners, values, found
        return found

    def _owners(self) -> list[Any]:
        names = [name for name in sys.modules.copy() if f"{name}.".startswith(self._starts)]
        modules = list(filter(None, map(sys.modules.get, [self._package, *names])))
        classes = {each for each in _values(modules) if issubclass(type(each), type)}
        own = [each for each in classes if str(each.__module__).partition(".")[0] == self._package]
        return [*modules, *own]


def has_patch(values: Sequence[object]) -> bool:
    """Whether one is a function from elsewhere. That may read anything, so no key can cover it."""
    kinds = set(filter(_may_be_patch, set(map(type, values))))
    return any(_is_foreign(each) for each in values if type(each) in kinds)


def _may_be_patch(kind: type) -> bool:
    is_mock = kind.__module__ == "unittest.mock"
    return is_mock or kind in (FunctionType, MethodType, functools.partial, staticmethod)


def _is_foreign(value: object) -> bool:
    if isinstance(value, FunctionType):
        # `functools.wraps` changes `__module__`, but not this. Generated code has no module.
        module = value.__globals__.get("__name__", "namedtuple_")
        return module.partition(".")[0] not in _EXPECTED and not module.startswith("namedtuple_")
    if isinstance(value, MethodType | staticmethod | functools.partial):
        return has_patch([value.func if isinstance(value, functools.partial) else value.__func__])
    return True


def _values(owners: Iterable[Any]) -> list[Any]:
    """It runs no Python code, during which another thread could change them."""
    namespaces = map(operator.methodcaller("values"), map(vars, owners))
    return list(itertools.chain.from_iterable(namespaces))
