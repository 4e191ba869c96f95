"""Containers with their arrays taken out, since transforms deal in flat lists."""

from collections.abc import Iterable
from types import UnionType

from dlhub._base.aliases import Array, Nested, Result
from dlhub._base.errors import ArgumentError, type_name
from dlhub._exchange.containers import open_container
from dlhub._exchange.trees import Tree


class Template:
    """A nested value with its arrays taken out, to be filled again. It keeps none alive."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    @classmethod
    def split(cls, name: str, value: Nested) -> tuple["Template", list[Array]]:
        tree = Tree(name, value, open_container)
        return cls(tree), tree.release_arrays()

    def fill(self, arrays: Iterable[Array]) -> Result:
        return self._tree.with_arrays(arrays)

    @property
    def other_leaves(self) -> list[object]:
        """What it holds besides arrays, with None in their places."""
        return self._tree.leaves

    def matches(self, other: "Template") -> bool:
        mine, theirs = self._tree, other._tree
        return (mine.structure, mine.arrays, mine.leaves) == (
            theirs.structure,
            theirs.arrays,
            theirs.leaves,
        )


class ResultTemplate:
    """The structure of what a function returns, which a transform may run it often to get."""

    def __init__(self, function_name: str) -> None:
        self._subject = f"{function_name}: the result"
        self.template: Template | None = None

    def flatten(self, result: Result) -> list[Array]:
        template, arrays = Template.split(self._subject, result)
        self.template = self.template or template
        if not template.matches(self.template):
            raise ArgumentError(
                f"{self._subject} must differ only in its arrays from one run to the next, got "
                "other containers or plain values. Return a value that varies as an array"
            )
        return arrays

    def allow_only(self, types: type | UnionType, circumstance: str) -> None:
        """Refuse any other leaf beside the arrays."""
        assert self.template is not None
        for leaf in self.template.other_leaves:
            if leaf is not None and not isinstance(leaf, types):
                raise ArgumentError(
                    f"{self._subject} must be arrays in containers {circumstance}, got "
                    f"{type_name(leaf)}. Return its values as arrays"
                )

    def rebuild(self, arrays: Iterable[Array]) -> Result:
        assert self.template is not None
        return self.template.fill(arrays)
