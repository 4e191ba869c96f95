"""Any library with a `from_dlpack` as a framework. What it can hold is found by trying samples."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from dlhub._arrays.adapter import Adapter
from dlhub._arrays.capabilities import NativeRoute, Receiver
from dlhub._arrays.copy_only import Reason
from dlhub._arrays.framework import Framework
from dlhub._arrays.needs import Flag
from dlhub._arrays.quirks import BY_PACKAGE, Quirks
from dlhub._arrays.reading import checked_framework, read
from dlhub._arrays.registry import (
    add_adapter,
    find_framework,
    framework_named,
    framework_of,
    install_unlisted,
    loaded_framework,
    register_framework,
)
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, redescribe, with_flag, without_flag
from dlhub._base.aliases import Array
from dlhub._base.dtypes import STANDARD_DTYPES, DType, encode_dtype
from dlhub._base.errors import ArgumentError, ExchangeError, type_name
from dlhub._base.extension import _native

_Importer = Callable[[View], Array]
_FLOAT32 = DType("float32")


def register_adapter(adapter: Adapter | type[Adapter] | ModuleType) -> None:
    """Make a framework known, from an adapter, its class, or a module with `from_dlpack`.

    A kernel's outputs and a bridge's results then follow its arrays. Registering a name again
    replaces the earlier adapter. The built-in names are taken.
    """
    if not isinstance(adapter, ModuleType):
        return add_adapter(adapter)
    framework = framework_for_module(adapter)
    if framework is None:
        raise ArgumentError(
            f"register_adapter takes a module that has from_dlpack, got {adapter.__name__}. "
            "Pass the submodule that has it, or subclass dlhub.Adapter"
        )
    if loaded_framework(framework.name) is not framework:
        register_framework(framework)
    return None


def framework_for_module(module: ModuleType) -> Framework | None:
    """The framework that is known by the module's name, else one over its `from_dlpack`."""
    package = module.__name__.partition(".")[0]
    return loaded_framework(package) or _library(module, package)


def framework_for_example(array: Array) -> Framework | None:
    """The one whose `from_dlpack` makes arrays like this one, which no adapter owns."""
    for module in _modules_near(array):
        framework = _library(module, str(type(array).__module__).partition(".")[0])
        if framework is not None and framework.adapter.owns(type(array)):
            return framework
    return None


def _modules_near(array: Array) -> Iterator[Any]:
    if hasattr(array, "__array_namespace__"):
        yield array.__array_namespace__()
    for cls in type(array).__mro__[:-1]:
        parts = str(cls.__module__).split(".")
        for length in range(1, len(parts) + 1):
            if module := sys.modules.get(".".join(parts[:length])):
                yield module
    yield type(array)


@functools.lru_cache(maxsize=64)
def _library(module: Any, package: str) -> Framework | None:
    if described := find_framework(package):  # asked once, since it reads the entry points
        return described
    quirks = BY_PACKAGE.get(package)
    importer = (
        quirks.importer(sys.modules[package]) if quirks else getattr(module, "from_dlpack", None)
    )
    if not callable(importer):
        return None
    try:
        example = importer(_sample(_FLOAT32))
    except Exception as error:
        raise ArgumentError(
            f"{module.__name__}.from_dlpack must take a float32 array on the host, and raised "
            f"{type_name(error)}. Describe the library with a dlhub.Adapter"
        ) from error
    if (known := framework_of(example)) and known.has_arrays:
        return known  # a namespace over a known framework's arrays
    adapter = LibraryAdapter(package, importer, type(example), quirks)
    route = NativeRoute.through_dlpack(adapter.supports, importer)
    framework = Framework(adapter, receiver=LibraryReceiver(adapter), route=route)
    install_unlisted(framework)
    return framework


class LibraryAdapter(Adapter):
    """A library of which only `from_dlpack` is known. Negative strides may crash it untried."""

    devices = ("cpu", "cuda")

    def __init__(self, name: str, importer: _Importer, cls: type, quirks: Quirks | None) -> None:
        self.name, self._importer, self._cls, self._quirks = name, importer, cls, quirks
        alignment = quirks.alignment if quirks else None
        self._supported: dict[DType, bool] = {}
        sample = _sample(_FLOAT32)
        found = self._round_trip(sample)
        self._is_readable = found is not None
        self.copies = found is not None and found.data_ptr != sample.data_ptr
        if self.copies:
            self.keeps_readonly, self.alignment = True, alignment
            return
        strided = [((3, 2), (1, 3)), ((2, 2), (3, 2)), ((2, 3), (0, 1))]
        if all(self._shared(redescribe(sample, shape=n, strides=s)) for n, s in strided):
            self.layout = "forward"
        shifted = _native.describe(
            sample.data_ptr + 4, (2,), None, encode_dtype(_FLOAT32), (1, 0), 0, sample
        )
        self.alignment = alignment or (None if self._shared(shifted) else 64)
        frozen = self._shared(with_flag(sample, Flag.READ_ONLY))
        self.keeps_readonly = frozen is not None and frozen.readonly

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self._cls) or bool(self._quirks and self._quirks.also_owns(cls))

    def wrap(self, view: View) -> Array:
        try:
            # A legacy capsule of read-only memory would be a copy before the library's own.
            unflagged = self.copies and view.readonly
            return self._importer(without_flag(view, Flag.READ_ONLY) if unflagged else view)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ExchangeError(
                f"({view!r}) was refused by {self.name} ({type_name(error)}: {reason}). Give it "
                "a shape and a device that the library has"
            ) from error

    def supports(self, dtype: DType) -> bool:
        """Some libraries would silently narrow a dtype that they lack."""
        if not self._is_readable or dtype.bits < 8 or dtype.lanes > 1:
            return dtype in STANDARD_DTYPES
        if dtype not in self._supported:
            is_known = framework_named("numpy").adapter.supports(dtype)
            self._supported[dtype] = is_known and bool(self._round_trip(_sample(dtype)))
        return self._supported[dtype]

    def _round_trip(self, sample: View) -> View | None:
        """What the library makes of `sample`, if that has the same dtype and values."""
        try:
            array = self._importer(sample)
            found = read(array, checked_framework("", array), StreamScope())
        except Exception:
            return None
        if not isinstance(found, View) or found.device != sample.device:
            return None
        is_alike = (found.dtype, found.shape) == (sample.dtype, sample.shape)
        return found if is_alike and _native.same(found, sample) else None

    def _shared(self, sample: View) -> View | None:
        found = self._round_trip(sample)
        return found if found and found.data_ptr == sample.data_ptr else None


class LibraryReceiver(Receiver):
    """The way into such a library, whose import may itself be a copy."""

    def __init__(self, adapter: LibraryAdapter) -> None:
        super().__init__(adapter)
        self.copies_on_import = adapter.copies

    def import_cost(self, dtype: DType) -> Reason | None:
        if self.copies_on_import:
            return Reason(f"{self.adapter.name} copies what it imports", "convert it only once")
        return None


def _sample(dtype: DType) -> View:
    view = _native.allocate((2, 3), encode_dtype(dtype), 0, False, False)
    framework_named("numpy").adapter.wrap(view)[...] = np.array([[1, 2, 4], [8, 16, 32]], "f")
    return view
