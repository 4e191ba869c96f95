"""What `explain` gives: a record of what would be shared and copied, and why."""

from dataclasses import dataclass

from dlhub._base import html, text


@dataclass(frozen=True)
class Step:
    """What happens to one array."""

    __module__ = "dlhub._plan"  # the name that pickles know it by

    name: str
    source: str
    target: str
    copies: bool
    bytes_copied: int
    reason: str
    remedy: str


@dataclass(frozen=True, repr=False)
class Plan:
    """What a conversion or a call would do: one step for each array."""

    __module__ = "dlhub"

    steps: tuple[Step, ...]

    @property
    def copies(self) -> bool:
        return any(step.copies for step in self.steps)

    @property
    def bytes_copied(self) -> int:
        return sum(step.bytes_copied for step in self.steps)

    def __repr__(self) -> str:
        return text.plan(self)

    def _repr_html_(self) -> str:
        return html.plan(self)
