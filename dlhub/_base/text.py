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


class ProfileRow(NamedTuple):
    """The copies that one source line made for one reason, in words."""

    location: str
    array: str
    times: int
    nbytes: int
    reason: str
    remedy: str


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
    return _table(rows, summary)


def profile(found: Sequence[ProfileRow], summary: str) -> str:
    rows = [("line", "copies", "bytes", "reason")] * bool(found)
    for row in found:
        what = f"{row.array}: {row.reason}"
        rows.append((row.location, f"{row.times:,}", byte_size(row.nbytes), what))
        if row.remedy:
            rows.append(("", "", "", f"to avoid it, {row.remedy}"))
    return _table(rows, summary)


def _table(rows: Sequence[Sequence[str]], summary: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, summary])
