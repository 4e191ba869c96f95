"""Where each copy that is carried out is reported, for whichever profiles are open."""

from collections.abc import Callable
from typing import NamedTuple


class Copy(NamedTuple):
    """One array's copy, in the words of a plan."""

    name: str
    source: str
    target: str
    nbytes: int
    reason: str
    remedy: str


listeners: list[Callable[[Copy], None]] = []
"""Test it before wording a copy, so that nothing is spent while it is empty."""


def report(copy: Copy) -> None:
    for listener in tuple(listeners):
        listener(copy)
