"""Finding the framework for a name, a module or an array. Each loads when it is first needed."""

import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Literal, NamedTuple

from dlhub._arrays.adapter import Adapter, has_own_view, minds_writes
from dlhub._arrays.capabilities import NativeRoute
from dlhub._arrays.framework import Framework, origin_of
from dlhub._arrays.protocols import is_plain_dlpack_type, is_producer, is_producer_type
from dlhub._arrays.quirks import packages_of
from dlhub._arrays.view import View
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU, Device
from dlhub._base.dtypes import decode_dtype
from dlhub._base.environment import release_of
from dlhub._base.errors import ArgumentError, Error, ExchangeError, require, suggestion, type_name
from dlhub._base.extension import _native
from dlhub._base.options import check_alignment

ENTRY_POINT_GROUP = "dlhub.adapters"
_MAX_KNOWN_TYPES = 128

Service = Literal["copies", "callbacks"]


class BuiltIn(NamedTuple):
    """What is known of a built-in adapter before it is loaded."""

    name: str
    module: str  # it defines FRAMEWORK
    package: str | None = None  # the framework's own
    is_optional: bool = False  # the package comes with the extra of the same name
    oldest: tuple[int, ...] = ()  # an earlier release of the package is refused
    synonyms: tuple[str, ...] = ()
    offers: Service | None = None  # what it is loaded for, even if none of its arrays has come

    def refusal(self) -> Error | None:
        """What to raise if the package, which is imported, is too old."""
        if not self.oldest or release_of(package := sys.modules[self.name]) >= self.oldest:
            return None
        return Error(
            f"dlhub needs {self.name} {'.'.join(map(str, self.oldest))} or newer, got "
            f"{package.__version__}. Upgrade it, as installing dlhub[{self.name}] does"
        )


_lock = threading.RLock()
_built_in: dict[str, BuiltIn] = {}
_synonyms: dict[str, str] = {}
_by_name: dict[str, Framework] = {}
_by_type: dict[type, Framework | None] = {}
_registered: list[Framework] = []
_learned: dict[type, dict[type, Callable[[Array], object]]] = {}  # each with its route's readers
_off_host: weakref.WeakSet[type] = weakref.WeakSet()


def declare(*adapters: BuiltIn) -> None:
    for adapter in adapters:
        _built_in[adapter.name] = adapter
        _synonyms.update(dict.fromkeys(adapter.synonyms, adapter.name))


def built_in_packages() -> set[str]:
    return {adapter.package or name for name, adapter in _built_in.items()} | {
        *_built_in,
        *_synonyms,
    }


def add_adapter(adapter: Adapter | type[Adapter]) -> None:
    """Check a third party's adapter, and register it."""
    if isinstance(adapter, type) and issubclass(adapter, Adapter):
        adapter = adapter()
    if not isinstance(adapter, Adapter) or not isinstance(getattr(adapter, "name", None), str):
        raise ArgumentError(
            f"register_adapter takes a dlhub.Adapter that has a name, got {type_name(adapter)}. "
            "Subclass dlhub.Adapter and set `name`, or pass a module that has from_dlpack"
        )
    if (name := _canonical(adapter.name)) in _built_in:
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
    register_framework(Framework(adapter, route=NativeRoute.through_dlpack()))


def register_framework(framework: Framework) -> None:
    name = _canonical(framework.name)
    with _lock:
        _registered[:] = [
            framework,
            *(other for other in _registered if other is not _by_name.get(name)),
        ]
        _install(name, framework)
        _forget_types()


def install_unlisted(framework: Framework) -> None:
    """Give the native path a framework that is a target, but that no name or array leads to."""
    with _lock:
        _install_route(None, framework)


def loaded_framework(name: str) -> Framework | None:
    return _by_name.get(_canonical(name))


def find_framework(name: str) -> Framework | None:
    return _by_name.get(name) or _load(_canonical(name))


def framework_named(name: str) -> Framework:
    if found := _by_name.get(name) or _load(_canonical(name)):
        return found
    names = [*_built_in, *_by_name, *entry_points(group=ENTRY_POINT_GROUP).names]
    choices = ", ".join(map(repr, dict.fromkeys(names)))
    raise ArgumentError(
        f"to must be one of {choices}, got {name!r}.{suggestion(_canonical(name), names)} "
        "Another framework joins through dlhub.register_adapter"
    )


def framework_of(value: object) -> Framework | None:
    """The framework behind an array or a View; None for anything else."""
    if isinstance(value, View):
        return origin_of(value) or framework_named("dlpack")
    framework = owner_of_type(type(value))
    if framework is None and is_producer(value):
        return framework_named("dlpack")
    return framework


def is_array_type(cls: type) -> bool:
    """Whether an adapter owns it, or it offers a protocol for all of its instances."""
    return owner_of_type(cls) is not None or is_producer_type(cls)


def owner_of_type(cls: type) -> Framework | None:
    try:
        return _by_type[cls]
    except KeyError:
        return _classify(cls)


def frameworks_near(cls: type) -> Iterator[Framework]:
    """Those of the packages that define `cls` and its bases."""
    return filter(None, map(find_framework, packages_of(cls)))


def learn_type(cls: type, framework: Framework, device: Device) -> None:
    """Let the native path read a third party's type, for as long as its arrays are on the host.

    Exporting a device's array takes a stream, which only the plan can choose.
    """
    route = framework.route
    if route is None or route.readers is None or cls in (_learned if device == CPU else _off_host):
        return
    is_learnable = cls not in _off_host and is_array_type(cls)
    with _lock:
        if device != CPU:
            _off_host.add(cls)
            _forget_types()
        elif is_learnable and cls not in _learned and cls in _by_type:
            if has_own_view(framework.adapter) or not is_plain_dlpack_type(cls):
                route.readers[cls] = lambda array: framework.reader.read(array, _no_stream)
            _learned[cls] = route.readers
            _native.bind_type(cls, route.handle)


def _no_stream(device: Device) -> int:
    raise ExchangeError(f"is on {device}, which is for the plan")


def loaded_frameworks() -> list[Framework]:
    return list(_by_name.values())


def frameworks_offering(service: Service) -> Iterator[Framework]:
    """The built-in ones that offer it, among those that the program has imported itself.

    The one declared last comes first.
    """
    for adapter in reversed(_built_in.values()):
        if (
            adapter.offers == service
            and sys.modules.get(adapter.package or "")
            and not adapter.refusal()
        ):
            yield framework_named(adapter.name)


def _canonical(name: str) -> str:
    name = name.strip().lower()
    return _synonyms.get(name, name)


def _classify(cls: type) -> Framework | None:
    near = list(frameworks_near(cls))
    framework = next((each for each in (*_registered, *near) if each.adapter.owns(cls)), None)
    route = None if framework is None else framework.route
    with _lock:
        if len(_by_type) >= _MAX_KNOWN_TYPES:
            _forget_types()
        if cls not in _by_type and route is not None and route.reads(cls):
            _native.bind_type(cls, route.handle)
        _by_type[cls] = framework
    return framework


def _forget_types() -> None:
    _by_type.clear()
    _native.forget_types()
    _native.forget_recipes()
    while _learned:
        cls, readers = _learned.popitem()
        readers.pop(cls, None)


def _load(name: str) -> Framework | None:
    if name in _by_name:
        return _by_name[name]
    if built_in := _built_in.get(name):
        if built_in.package and built_in.is_optional:
            require(built_in.package, extra=built_in.package)
        if refusal := built_in.refusal():
            raise refusal
        # Imported outside the lock, which would otherwise nest with the import system's.
        framework: Framework = importlib.import_module(built_in.module).FRAMEWORK
        with _lock:
            if name not in _by_name:
                _install(name, framework)
        return framework
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            add_adapter(entry_point.load())
        except ImportError as error:
            raise Error(
                f"the adapter {entry_point.value} can't be imported ({error}). "
                "Install what it needs, or remove its package"
            ) from error
    return _by_name.get(name)


def _install(name: str, framework: Framework) -> None:
    _install_route(name, framework)
    _by_name[name] = framework


def _install_route(name: str | None, framework: Framework) -> None:
    if (route := framework.route) is not None:
        adapter, receiver = framework.adapter, framework.receiver
        makes = route.makes or (
            lambda dtype: adapter.supports(dtype) and not receiver.import_cost(dtype)
        )
        _native.install_route(
            route=route.handle,
            framework=framework,
            name=name,
            needs=receiver.needs(),
            precedence=framework.precedence,
            holds_host="cpu" in adapter.devices,
            has_arrays=framework.has_arrays,
            makes=lambda *encoding: bool(makes(decode_dtype(*encoding))),
            empty=adapter.empty,
            deliver=receiver.deliver,
            stream_handle=framework.streams.current_handle,
            mark_written=framework.reader.mark_written
            if route.readers is None or minds_writes(adapter)
            else None,
            export_on=route.export_on,
            adopt=route.adopt,
            lends_scratch=framework.streams.lends_scratch,
            pools_per_graph=framework.streams.pools_per_graph,
        )
