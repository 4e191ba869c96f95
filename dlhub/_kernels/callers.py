"""A call of a kernel from the function of another, while that one is traced."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from dlhub._base.aliases import Argument, Result


class Caller(Protocol):
    """A trace, which takes a kernel that its function calls into its own program."""

    def is_traced(self, value: Argument) -> bool:
        """Whether it is one of the values that the function is traced on, or follows from them."""

    def call(self, kernel: Any, args: tuple[Argument, ...], named: dict[str, Argument]) -> Result:
        """The traced results of a `Kernel`."""


CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


def caller_of(args: tuple[Argument, ...], named: dict[str, Argument]) -> Caller | None:
    """The trace that a call's arguments come from, if any."""
    caller = CALLER.get()
    return caller if caller and any(map(caller.is_traced, (*args, *named.values()))) else None


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A caller's size or scalar, as a generic kernel sees it when it chooses a variant."""

    text: str
    needed: Callable[[], NoReturn]  # ends the caller's trace, since the variant needs the number
    key: Hashable | None = None  # equal for equal sizes. With none, it passes for any size
    is_float: bool = False

    def __eq__(self, other: object) -> bool:
        return self.key is None or (isinstance(other, Symbolic) and self.key == other.key)

    def __index__(self) -> NoReturn:
        self.needed()

    def __str__(self) -> str:
        return self.text
