"""Nested containers, as a flat list of leaves and the way back."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from dlhub._arrays.registry import framework_of
from dlhub._base.aliases import Argument, Nested
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.limits import MAX_NESTING
from dlhub._exchange.containers import PLAIN_VALUES, Label, Opener, open_standard


def is_array(leaf: object) -> bool:
    """Bytes and ctypes scalars have buffers, but where no array is asked for they are values."""
    if type(leaf) in PLAIN_VALUES:
        return False
    return not isinstance(leaf, str | bytes | ctypes._SimpleCData) and bool(framework_of(leaf))


@dataclass(slots=True)
class _Node:
    """A container, which follows its children in a tree's list of nodes."""

    container: Nested
    cls: type
    keys: Sequence[object] = ()
    assemble: Callable[[list[Argument]], Nested] | None = None  # None if it is to be kept


Rebuilt = dict[int, tuple[Nested, Nested]]
"""By its id, each container that was made anew, and the one made in its place."""


class Tree:
    """A value's leaves, and the way back to its structure.

    `arrays` are the positions of the leaves that it `takes`. Only those may be replaced: a
    container that holds none of them is kept as it is.
    """

    def __init__(
        self,
        name: str,
        value: Nested,
        opener: Opener = open_standard,
        takes: Callable[[Argument], bool] = is_array,
    ) -> None:
        self._name = name
        self.leaves: list[Argument] = []
        self.arrays: list[int] = []
        self._nodes: list[_Node | None] = []  # None for a leaf
        self._walk(value, opener, takes)
        self.is_bare = self._nodes[-1] is None

    def _walk(self, root: Nested, opener: Opener, takes: Callable[[Argument], bool]) -> None:
        leaves, arrays, nodes = self.leaves, self.arrays, self._nodes
        above: list[tuple[_Node, Iterator[Argument], int]] = []
        skipped: set[int] = set()  # the containers on the path, and those found to hold no array
        met_again: set[int] = set()
        children = iter((root,))
        while True:
            for child in children:
                if id(child) in skipped:
                    met_again.add(id(child))
                    nodes.append(_Node(child, type(child)))
                elif parts := opener(child):
                    node = _Node(child, type(child), parts.keys, parts.assemble)
                    above.append((node, children, len(arrays)))
                    if len(above) > MAX_NESTING:
                        raise self._too_deep()
                    skipped.add(id(child))
                    children = iter(parts.children)
                    break
                else:
                    if takes(child):
                        arrays.append(len(leaves))
                    leaves.append(child)
                    nodes.append(None)
            else:
                if not above:
                    return
                node, children, arrays_before = above.pop()
                nodes.append(node)
                if len(arrays) == arrays_before:
                    node.assemble = None
                elif id(node.container) in met_again:
                    raise self._too_deep()
                else:
                    skipped.remove(id(node.container))

    def _too_deep(self) -> ArgumentError:
        return ArgumentError(
            f"{self._name or 'the arguments'} may nest {MAX_NESTING} containers deep, got one that "
            "is deeper or holds itself. Flatten it"
        )

    def paths(self) -> list[str]:
        """The way to each leaf, such as "['layers'][0].weight"."""
        found, due = [], [""]
        for node in reversed(self._nodes):
            path = due.pop()
            if node is None:
                found.append(path)
            else:
                due += [path + (k if isinstance(k, Label) else f"[{k!r}]") for k in node.keys]
        return found[::-1]

    def addresses(self) -> list[tuple[object, ...]]:
        """The keys that lead to each leaf. Unlike paths, they tell apart keys that print alike."""
        found: list[tuple[object, ...]] = []
        due: list[tuple[object, ...]] = [()]
        for node in reversed(self._nodes):
            address = due.pop()
            if node is None:
                found.append(address)
            else:
                due += [(*address, (isinstance(key, Label), key)) for key in node.keys]
        return found[::-1]

    def names(self) -> list[str]:
        return [self._name + path for path in self.paths()]

    @property
    def structure(self) -> list[object]:
        """Equal for trees whose containers have the same types and keys."""
        return [node and (node.cls, list(node.keys)) for node in self._nodes]

    def rebuild(self, leaves: Iterable[Argument], log: Rebuilt | None = None) -> Nested:
        """The value with these leaves. With a `log`, a container that comes twice is made once."""
        leaves = iter(leaves)
        done: list[Argument] = []
        for node in self._nodes:
            if node is None:
                done.append(next(leaves))
                continue
            first = len(done) - len(node.keys)
            try:
                made = node.assemble(done[first:]) if node.assemble else node.container
            except Exception as error:
                raise ArgumentError(
                    f"{self._name or 'the arguments'}: a {node.cls.__name__} can't be made again "
                    f"around converted arrays ({type_name(error)}: {error}). Pass a dict of them"
                ) from error
            if log is not None and node.assemble:
                key = id(node if node.container is None else node.container)  # once released
                _, made = log.setdefault(key, (node.container, made))
            done[first:] = [made]
        return done[0]

    def with_arrays(self, arrays: Iterable[Argument], log: Rebuilt | None = None) -> Nested:
        """`rebuild`, with only the arrays replaced."""
        leaves = list(self.leaves)
        for i, array in zip(self.arrays, arrays, strict=True):
            leaves[i] = array
        return self.rebuild(leaves, log)

    def release_arrays(self) -> list[Argument]:
        """Give up the arrays, so that it keeps none alive."""
        released = [self.leaves[i] for i in self.arrays]
        for i in self.arrays:
            self.leaves[i] = None
        for node in self._nodes:
            if node and node.assemble:
                node.container = None
        return released
