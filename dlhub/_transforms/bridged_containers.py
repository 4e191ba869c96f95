"""What a bridged function does to its containers, on its way back to the caller's."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, MutableMapping, MutableSequence
from typing import NamedTuple

from dlhub._base.aliases import Argument, Nested
from dlhub._exchange.containers import attributes_of

_Pair = tuple[Argument, Argument]


class _Contents(NamedTuple):
    """What a container holds at one moment, one level deep."""

    elements: list[Argument]
    items: dict[object, Argument]
    attributes: dict[str, Argument]

    @classmethod
    def of(cls, container: Nested) -> "_Contents":
        if type(container) is dict:
            return cls([], container.copy(), {})
        if isinstance(container, list | MutableSequence):
            return cls(list(container), {}, {})
        if isinstance(container, MutableMapping):
            return cls([], dict(container.items()), {})
        return cls([], {}, attributes_of(container))

    def describes(self, container: Nested) -> bool:
        """Whether it still holds these very objects."""
        if type(container) is list:
            return _is_same(self.elements, container)
        if type(container) is dict:
            items = self.items
            return _is_same(items, container) and _is_same(items.values(), container.values())
        now = self.of(container)
        keys = [*self.items, *self.attributes], [*now.items, *now.attributes]
        return keys[0] == keys[1] and _is_same(self.values(), now.values())

    def values(self) -> list[Argument]:
        return [*self.elements, *self.items.values(), *self.attributes.values()]


class BridgedContainers:
    """Those that were made anew for the function, since they hold arrays that crossed."""

    def __init__(self, containers: Collection[_Pair], arrays: Iterable[_Pair]) -> None:
        """Each pairs the caller's with the function's."""
        self._watched = [
            (original, made, _Contents.of(made))
            for original, made in containers
            if type(made) is not tuple
        ]
        self._pairs = containers, arrays

    def first_changed(self) -> Nested:
        """One of the function's containers to which it has added or done something, or None."""
        return next((made for _, made, before in self._watched if not before.describes(made)), None)

    def leave(self, convert: Callable[[Argument], Argument]) -> None:
        """Repeat the function's changes on the caller's. `convert` takes a new value there."""
        changed = [
            (original, before, _Contents.of(made))
            for original, made, before in self._watched
            if not before.describes(made)
        ]
        if not changed:
            return
        callers = {id(value): value for *_, before in self._watched for value in before.values()}
        callers |= {id(made): original for original, made in itertools.chain(*self._pairs)}

        def restore(value: Argument) -> Argument:
            return callers[id(value)] if id(value) in callers else convert(value)

        for original, before, after in changed:
            _repeat(original, before, after, restore)


def _repeat(
    container: Nested, before: _Contents, after: _Contents, restore: Callable[[Argument], Argument]
) -> None:
    elements = list(map(restore, after.elements))
    items = {key: restore(value) for key, value in _changes(before.items, after.items)}
    attributes = {k: restore(value) for k, value in _changes(before.attributes, after.attributes)}
    if isinstance(container, MutableSequence):
        container.clear()
        container.extend(elements)
    for key in before.items.keys() - after.items.keys():
        del container[key]
    for key, value in items.items():
        container[key] = value
    if after.items and list(after.items) != [key for key in container if key in after.items]:
        for key in after.items:  # into the function's order
            container[key] = container.pop(key)
    for name in before.attributes.keys() - after.attributes.keys():
        object.__delattr__(container, name)
    for name, value in attributes.items():
        object.__setattr__(container, name, value)


def _changes(before: dict[Argument, Argument], after: dict[Argument, Argument]) -> list[Argument]:
    return [(k, value) for k, value in after.items() if k not in before or before[k] is not value]


def _is_same(a: Collection[Argument], b: Collection[Argument]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
