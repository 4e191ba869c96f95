"""Containers of arrays."""

import collections
import contextlib
import ctypes
from collections.abc import Iterable

import optree

from dlhub._arrays.registry import framework_of
from dlhub._base.aliases import Argument, Nested
from dlhub._base.errors import ArgumentError

_NAMESPACE = "dlhub"
_CONTAINERS = (tuple, list, dict, collections.deque)
_LEAF = optree.treespec_leaf(none_is_leaf=True)
# By default optree sorts a dict's keys, but "the first array" means the first that was written.
_for_good = contextlib.ExitStack()
_for_good.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))


class Tree:
    """A value's leaves, and the way back to its structure."""

    def __init__(self, name: str, value: Nested) -> None:
        self._name, self.leaves, self.structure = name, [value], _LEAF
        self.is_bare = not isinstance(value, _CONTAINERS)
        if self.is_bare:
            return
        try:
            self.leaves, self.structure = optree.tree_flatten(
                value, none_is_leaf=True, namespace=_NAMESPACE
            )
        except RecursionError:
            raise ArgumentError(
                f"{name} may nest {optree.MAX_RECURSION_DEPTH} containers deep, got one that is "
                "deeper or holds itself. Flatten it"
            ) from None
        self.is_bare = self.structure.is_leaf()  # as a subclass of those may be

    def names(self) -> list[str]:
        paths = [()] if self.is_bare else self.structure.paths()
        return [self._name + "".join(f"[{key!r}]" for key in path) for path in paths]

    def rebuild(self, leaves: Iterable[Argument]) -> Nested:
        return next(iter(leaves)) if self.is_bare else self.structure.unflatten(leaves)


def is_array(leaf: object) -> bool:
    """Bytes and ctypes scalars have buffers, but where no array is asked for they are values."""
    if leaf is None or type(leaf) in (bool, int, float):
        return False
    return not isinstance(leaf, str | bytes | ctypes._SimpleCData) and bool(framework_of(leaf))
