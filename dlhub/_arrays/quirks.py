"""Where a library that has no adapter departs from DLPack's protocol. The adapters fill it in."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from dlhub._arrays.view import View
from dlhub._base.aliases import Array


class Quirks(NamedTuple):
    """What one library needs that DLPack doesn't say."""

    read: Callable[[Array, Callable[[Array], View]], View]
    """Describes one of its arrays, given the ordinary way to."""
    importer: Callable[[ModuleType], Callable[[View], Array]]
    """Finds its `from_dlpack`, in its top-level module."""
    alignment: int | None = None
    also_owns: Callable[[type], bool] = lambda cls: False
    """Whether a class is one of its arrays, though its `from_dlpack` makes another."""


BY_PACKAGE: dict[str, Quirks] = {}


def packages_of(cls: type) -> list[str]:
    """The top-level packages that define `cls` and its bases."""
    names = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return [name for name in names if name != "builtins"]


def quirks_of(cls: type) -> Quirks | None:
    return next(filter(None, map(BY_PACKAGE.get, packages_of(cls))), None)
