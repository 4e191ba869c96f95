"""What `explain` gives: a record of what would be shared and copied, and why."""

from dataclasses import dataclass

from dlhub._base import html, text


@dataclass(frozen=True)
class Step:
    """What happens to one array."""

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
    """Each has `name`, `source`, `target`, `copies`, `bytes_copied`, `reason` and `remedy`."""

    @property
    def copies(self) -> bool:
        """Whether any array is copied."""
        return any(step.copies for step in self.steps)

    @property
    def bytes_copied(self) -> int:
        """The bytes of all the copies, there and back."""
        return sum(step.bytes_copied for step in self.steps)

    def __repr__(self) -> str:
        return text.plan(*self._shown())

    def _repr_html_(self) -> str:
        return html.plan(*self._shown())

    def _shown(self) -> tuple[list[text.PlanRow], str]:
        """The steps that fit on a screen, copies first if not all do, and a closing line."""
        steps = list(self.steps)
        copies = sum(step.copies for step in steps)
        summary = f"{copies} of {len(steps)} copied, {text.byte_size(self.bytes_copied)} in all"
        if len(steps) > text.MAX_ROWS:
            summary += f" ({len(steps) - text.MAX_ROWS} more are in .steps)"
            steps = sorted(steps, key=lambda step: not step.copies)[: text.MAX_ROWS]
        return list(map(_row, steps)), summary


def _row(step: Step) -> text.PlanRow:
    action = f"copy {text.byte_size(step.bytes_copied)}" if step.copies else "share"
    return text.PlanRow(
        step.name, step.source, step.target, action, step.reason, step.remedy, step.copies
    )
