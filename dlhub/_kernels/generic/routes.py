"""How the arguments of one way of calling a generic kernel reach a variant.

native/generic.cpp reads a `Route` by position.
"""

from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from dlhub._base.aliases import Argument, Result
from dlhub._kernels.generic.forms import Form
from dlhub._kernels.kernel import Kernel, core_of
from dlhub._signatures.signature import Kind, outputs_of

OPTIONS = ("out", "to", "copy", "stream")
_PLAIN = frozenset({bool, int, str, type(None)})

Guard: TypeAlias = EllipsisType | type | tuple[Argument]
"""Anything that the variant takes, a value of just this type, or just this value."""
Binder: TypeAlias = Callable[[tuple[Argument, ...], dict[str, Argument]], list[Argument]]


class Route(NamedTuple):
    """A call's values are its positional arguments, and then those that have `keywords`."""

    variant: Kernel
    keywords: tuple[str, ...]
    guards: tuple[Guard, ...]  # one for each value
    picks: tuple[int | tuple[Argument], ...]  # the variant's arguments: an index, or a default
    options: tuple[str, ...]  # the names of the last of those
    is_inferred: bool  # then no size may be 1, or equal to one of another name
    nesting: Result = None  # the function's result, with each array's number; None if it is flat

    def call(self, method: Callable[..., Result], values: tuple[Argument, ...]) -> Result:
        """Call the variant, or a method of it."""
        picked = [values[pick] if isinstance(pick, int) else pick[0] for pick in self.picks]
        if not self.options:
            return method(*picked)
        count = len(picked) - len(self.options)
        return method(*picked[:count], **dict(zip(self.options, picked[count:], strict=True)))


class _Given(NamedTuple):
    """In place of one of a call's values, to see where binding takes it."""

    place: int


def route_to(
    variant: Kernel,
    form: Form,
    bind: Binder,
    values: tuple[Argument, ...],
    keywords: tuple[str, ...],
    *,
    is_inferred: bool,
) -> Route:
    count = len(values) - len(keywords)
    named = {name: _Given(place) for place, name in enumerate(keywords, count)}
    options = {name: named.pop(name).place for name in keywords if name in OPTIONS}
    guards: list[Guard] = [...] * len(values)
    picks: list[int | tuple[Argument]] = []
    for item, source in zip(form.items, bind(tuple(map(_Given, range(count))), named), strict=True):
        if not isinstance(source, _Given):
            picks += [] if isinstance(item, str) else [(source,)]
        elif isinstance(item, str):
            guards[source.place] = (values[source.place],)
        else:
            picks.append(source.place)
            if is_inferred and item.kind is Kind.SCALAR:  # an int would be static
                guards[source.place] = type(values[source.place])
    picks += options.values()
    route = Route(variant, keywords, tuple(guards), tuple(picks), tuple(options), is_inferred)
    if restructure := core_of(variant).restructure:
        assert variant.signature is not None
        return route._replace(nesting=restructure(tuple(range(len(outputs_of(variant.signature))))))
    return route


def is_native(route: Route) -> bool:
    """Whether it holds only Python's own values, which a native call can compare and keep."""

    def is_plain(guard: Guard | Argument) -> bool:
        if type(guard) is tuple:
            return all(map(is_plain, guard))
        return guard is ... or guard is float or type(guard) in {float, *_PLAIN}

    def can_be_built(part: Result) -> bool:
        if type(part) in (tuple, list, dict):
            return all(map(can_be_built, part.values() if type(part) is dict else part))
        return type(part) in _PLAIN

    return is_plain(route.guards) and can_be_built(route.nesting)


def has_static_float(route: Route) -> bool:
    return any(type(guard) is tuple and type(guard[0]) is float for guard in route.guards)


def is_same(first: Route, second: Route) -> bool:
    return first.variant is second.variant and repr(first[1:]) == repr(second[1:])


def call_key(values: tuple[Argument, ...], keywords: tuple[str, ...]) -> Hashable:
    """Calls with equal keys take the same route. For a value that is no array, it may raise."""
    key: list[object] = [keywords]
    for value in values:
        if (kind := type(value)) is float:
            key.append(kind)
        elif kind in _PLAIN or isinstance(value, np.generic):
            key.append((kind, value))
        elif kind is tuple and _PLAIN.issuperset(map(type, value)):
            key.append(repr(value))
        else:
            key.append((kind, value.dtype, value.shape))
    return tuple(key)
