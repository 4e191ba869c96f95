"""Plain-text forms, from plain data."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_ROWS = 40


class PlanRow(NamedTuple):
    """One array's line in a plan, in words."""

    name: str
    source: str
    target: str
    action: str
    reason: str
    remedy: str
    copies: bool


def array_text(dtype: object, shape: tuple[object, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def byte_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.4g} {' KMGTPE'[power]}iB" if power else f"{count} B"


def plan(steps: Sequence[PlanRow], summary: str) -> str:
    rows = [("array", "from", "to", "action", "reason")]
    for step in steps:
        rows.append((step.name, step.source, step.target, step.action, step.reason))
        if step.remedy:
            rows.append(("", "", "", "", f"to avoid it, {step.remedy}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, summary])
