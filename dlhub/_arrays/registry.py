"""Finding the adapter for a name, a module or an array. Each loads when it is first needed."""

import importlib
import threading
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import cast

from dlhub import _native
from dlhub._arrays.adapter import Adapter
from dlhub._arrays.protocols import is_producer
from dlhub._base.dtypes import SCALARS, DType, encode_dtype
from dlhub._base.errors import ArgumentError, Error, require, suggestion, type_name
from dlhub._base.options import check_alignment

_ENTRY_POINT_GROUP = "dlhub.adapters"
# Each built-in adapter's name, and the optional package that it needs.
_BUILT_IN = {
    "numpy": None,
    "torch": "torch",
    "jax": "jax",
    "cupy": "cupy",
    "tvm": None,
    "dlpack": None,
}
_SYNONYMS = {"jaxlib": "jax", "tvm_ffi": "tvm", "np": "numpy", "pytorch": "torch"}
_MAX_KNOWN_TYPES = 128

_lock = threading.RLock()
_by_name: dict[str, Adapter] = {}
_by_type: dict[type, Adapter | None] = {}
_registered: list[Adapter] = []


def register_adapter(adapter: Adapter | type[Adapter]) -> None:
    """Make a framework known, from its adapter or the adapter's class.

    Registering a name again replaces the earlier adapter. The built-in names are taken.
    """
    if isinstance(adapter, type) and issubclass(adapter, Adapter):
        adapter = adapter()
    if not isinstance(adapter, Adapter) or not isinstance(getattr(adapter, "name", None), str):
        raise ArgumentError(
            f"register_adapter takes a dlhub.Adapter that has a name, got {type_name(adapter)}. "
            "Subclass dlhub.Adapter and set `name`"
        )
    name = _canonical(adapter.name)
    if name in _BUILT_IN:
        raise ArgumentError(f"the adapter name {name!r} is built in. Choose another")
    if adapter.layout not in ("any", "forward", "contiguous"):
        raise ArgumentError(
            f"an adapter's layout must be 'any', 'forward' or 'contiguous', got {adapter.layout!r}"
        )
    check_alignment(adapter.alignment, "an adapter's alignment")
    if isinstance(adapter.devices, str) or not adapter.devices:
        raise ArgumentError(
            f"an adapter's devices must be a tuple such as ('cpu',), got {adapter.devices!r}"
        )
    with _lock:
        _registered[:] = [
            adapter,
            *(other for other in _registered if other is not _by_name.get(name)),
        ]
        _install(name, adapter)
        _forget_types()


def adapter_named(name: str) -> Adapter:
    if found := _by_name.get(name) or _load(_canonical(name)):
        return found
    names = [*_BUILT_IN, *_by_name, *entry_points(group=_ENTRY_POINT_GROUP).names]
    choices = ", ".join(map(repr, dict.fromkeys(names)))
    raise ArgumentError(
        f"to must be one of {choices}, got {name!r}.{suggestion(_canonical(name), names)} "
        "Another framework joins through dlhub.register_adapter"
    )


def adapter_of(value: object) -> Adapter | None:
    """The adapter that reads `value`, or None if it is no array."""
    cls = type(value)
    try:
        adapter = _by_type[cls]
    except KeyError:
        adapter = _classify(cls)
    if adapter is None and is_producer(value):
        return adapter_named("dlpack")
    return adapter


def adapters_near(cls: type) -> Iterator[Adapter]:
    """The adapters of the packages that define `cls` and its bases."""
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    for package in packages:
        if package != "builtins" and (adapter := _load(_canonical(package))):
            yield adapter


def loaded_adapters() -> list[Adapter]:
    return list(_by_name.values())


def _canonical(name: str) -> str:
    name = name.strip().lower()
    return _SYNONYMS.get(name, name)


def _classify(cls: type) -> Adapter | None:
    near = list(adapters_near(cls))
    adapter = next((each for each in (*_registered, *near) if each.owns(cls)), None)
    with _lock:
        if len(_by_type) >= _MAX_KNOWN_TYPES:
            _forget_types()
        if cls not in _by_type and adapter is not None and adapter._routes(cls):
            _native.bind_type(cls, adapter._route)
        _by_type[cls] = adapter
    return adapter


def _forget_types() -> None:
    _by_type.clear()
    _native.forget_types()


def _load(name: str) -> Adapter | None:
    if name in _by_name:
        return _by_name[name]
    if name in _BUILT_IN:
        if package := _BUILT_IN[name]:
            require(package, extra=package)
        # Imported outside the lock, which would otherwise nest with the import system's.
        adapter = cast(Adapter, importlib.import_module(f"dlhub.adapters._{name}").ADAPTER)
        with _lock:
            if name not in _by_name:
                _install(name, adapter)
        return adapter
    for entry_point in entry_points(group=_ENTRY_POINT_GROUP, name=name):
        try:
            register_adapter(entry_point.load())
        except ImportError as error:
            raise Error(
                f"the adapter {entry_point.value} can't be imported ({error}). "
                "Install what it needs, or remove its package"
            ) from error
    return _by_name.get(name)


def _install(name: str, adapter: Adapter) -> None:
    if adapter._route is not None:
        dtypes = [encode_dtype(dtype) for dtype in map(DType, SCALARS) if adapter._shares(dtype)]
        _native.install_route(
            adapter._route, adapter, name, adapter._needs(), adapter._precedence, dtypes
        )
    _by_name[name] = adapter
