"""What counts as a container, and how one is taken apart and made again with its own type."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dlhub._arrays.protocols import is_producer_type
from dlhub._arrays.registry import owner_of_type
from dlhub._base.aliases import Argument, Nested

PLAIN_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes})


class Label(str):
    """A key that is written as it stands, such as ".weight", and not in brackets."""


class Parts(NamedTuple):
    """One level of a container."""

    keys: Sequence[object]
    children: list[Argument]
    assemble: Callable[[list[Argument]], Nested]
    """Makes one like it around other children. It keeps none of the present ones alive."""


Opener = Callable[[Argument], Parts | None]

_registries: list[Opener] = []


def add_registry(opener: Opener) -> None:
    """Have the classes that a framework keeps a register of opened by that framework's rules."""
    _registries.append(opener)


def open_standard(value: Argument) -> Parts | None:
    """The parts of one of the standard library's containers, which are all that TVM takes."""
    opener = _standard_opener(type(value))
    return opener(value) if opener else None


def open_container(value: Argument) -> Parts | None:
    """The parts of any container; None for an array or another value."""
    cls: type = type(value)
    if cls in PLAIN_VALUES:
        return None
    is_final, own_opener = _classify(cls)
    if not is_final:
        # Adapters and pytrees may be registered at any time, so these answers aren't kept.
        if owner_of_type(cls):
            return None
        for opener in _registries:
            if parts := opener(value):
                return parts
    return own_opener(value) if own_opener else None


@functools.lru_cache(maxsize=128)
def _classify(cls: type) -> tuple[bool, Opener | None]:
    """Whether no registration can change how a type is opened, and how its own form says to."""
    if opener := _standard_opener(cls):
        return True, opener
    if is_producer_type(cls):
        return True, None
    for base, opener in _SUBCLASSED:
        if issubclass(cls, base):
            return False, opener
    if dataclasses.is_dataclass(cls):
        return False, _open_record
    is_mapping = issubclass(cls, Mapping) and not hasattr(cls, "__array__")
    return False, _open_mapping if is_mapping else None


def _standard_opener(cls: type) -> Opener | None:
    is_named = issubclass(cls, tuple) and (hasattr(cls, "_fields") or hasattr(cls, "n_fields"))
    return _open_tuple if is_named else _STANDARD.get(cls)


def attributes_of(value: object) -> dict[str, Argument]:
    """What an instance holds in its `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    if type(state) is dict:
        return state.copy()
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _with_attributes(instance: Nested, attributes: dict[str, Argument]) -> Nested:
    """As when unpickling, no `__init__` runs, and a frozen class doesn't object."""
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def _open_sequence(value: Sequence[Argument]) -> Parts:
    return Parts(range(len(value)), list(value), type(value))


def _open_plain_dict(value: dict[object, Argument]) -> Parts:
    keys = list(value)
    return Parts(keys, list(value.values()), lambda new: dict(zip(keys, new, strict=True)))


def _open_tuple(value: tuple[Argument, ...]) -> Parts:
    cls, attributes = type(value), attributes_of(value)
    make = cls if hasattr(cls, "n_fields") else functools.partial(tuple.__new__, cls)
    return Parts(
        range(len(value)), list(value), lambda new: _with_attributes(make(new), attributes)
    )


def _open_list(value: list[Argument] | collections.deque[Argument]) -> Parts:
    cls, attributes = type(value), attributes_of(value)
    base: Any = list if isinstance(value, list) else collections.deque
    bound = () if isinstance(value, list) else (value.maxlen,)

    def assemble(children: list[Argument]) -> Nested:
        new = base.__new__(cls)
        base.__init__(new, children, *bound)
        return _with_attributes(new, attributes)

    return Parts(range(len(value)), list(value), assemble)


def _open_user_list(value: collections.UserList[Argument]) -> Parts:
    cls, attributes = type(value), attributes_of(value) | {"data": None}
    return Parts(
        range(len(value)),
        list(value.data),
        lambda new: _with_attributes(cls.__new__(cls), attributes | {"data": list(new)}),
    )


def _open_dict(value: dict[Any, Argument]) -> Parts:
    cls = type(value)
    base: Any = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
    items = dict(base.items(value))
    is_own_dict = cls.__dictoffset__ != 0 and vars(value) is value
    attributes = {} if is_own_dict else attributes_of(value)
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    keys, mirrored = list(items), _take_mirrored(attributes, items)

    def assemble(children: list[Argument]) -> Nested:
        new, filled = base.__new__(cls), dict(zip(keys, children, strict=True))
        for key, child in filled.items():
            base.__setitem__(new, key, child)
        if is_own_dict:
            return _with_attributes(new, {"__dict__": new})
        return _with_attributes(new, attributes | {name: filled[name] for name in mirrored})

    return Parts(keys, list(items.values()), assemble)


def _take_mirrored(attributes: dict[str, Argument], items: dict[Any, Argument]) -> list[str]:
    """Take out the attributes that repeat an item, as an attribute dict's do."""
    names = [name for name, value in attributes.items() if name in items and items[name] is value]
    for name in names:
        del attributes[name]
    return names


def _open_record(value: object) -> Parts:
    cls: type = type(value)
    attributes = attributes_of(value)
    labels, assemble = _record_form(cls, *attributes)
    return Parts(labels, list(attributes.values()), assemble)


@functools.lru_cache(maxsize=128)
def _record_form(cls: Any, *names: str) -> tuple[list[Label], Callable[[list[Argument]], Nested]]:
    def assemble(children: list[Argument]) -> Nested:
        new = cls.__new__(cls)
        for name, child in zip(names, children):  # noqa: B905 (`strict` costs a tenth of the whole)
            object.__setattr__(new, name, child)
        return new

    return [Label(f".{name}") for name in names], assemble


def _open_mapping(value: Mapping[object, Argument]) -> Parts:
    """Most keep their items in a dict, which is replaced. Any other must be made from a dict."""
    cls: Any = type(value)
    items, attributes = dict(value.items()), attributes_of(value)
    stores = {
        name: _open_dict(store).assemble
        for name, store in attributes.items()
        if isinstance(store, dict) and _is_same(store, items)
    }
    keys, attributes = list(items), attributes | dict.fromkeys(stores) if stores else {}

    def assemble(children: list[Argument]) -> Nested:
        if stores:
            made = {name: make(children) for name, make in stores.items()}
            return _with_attributes(cls.__new__(cls), attributes | made)
        new = cls(filled := dict(zip(keys, children, strict=True)))
        if new.keys() != filled.keys() or any(new[key] is not filled[key] for key in keys):
            raise TypeError("its constructor doesn't keep a dict's items")
        return new

    return Parts(keys, list(items.values()), assemble)


def _is_same(a: dict[object, Argument], b: dict[object, Argument]) -> bool:
    return list(a) == list(b) and all(a[key] is b[key] for key in a)


_STANDARD: dict[type, Opener] = {
    list: _open_sequence,
    tuple: _open_sequence,
    dict: _open_plain_dict,
    collections.OrderedDict: _open_dict,
    collections.defaultdict: _open_dict,
    collections.deque: _open_list,
}
_SUBCLASSED: tuple[tuple[type, Opener], ...] = (
    (dict, _open_dict),
    (list, _open_list),
    (collections.deque, _open_list),
    (tuple, _open_tuple),
    (collections.UserList, _open_user_list),
)
