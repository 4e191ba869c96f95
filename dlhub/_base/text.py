"""Plain-text forms."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlhub._exchange.report import Plan, Step

MAX_ROWS = 40


def array_text(dtype: object, shape: tuple[object, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def byte_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.4g} {' KMGTPE'[power]}iB" if power else f"{count} B"


def action(step: Step) -> str:
    return f"copy {byte_size(step.bytes_copied)}" if step.copies else "share"


def shown_steps(plan: Plan) -> tuple[list[Step], str]:
    """The steps that fit on a screen, copies before shares if not all do, and a closing line."""
    steps = list(plan.steps)
    copies = sum(step.copies for step in steps)
    summary = f"{copies} of {len(steps)} copied, {byte_size(plan.bytes_copied)} in all"
    if len(steps) > MAX_ROWS:
        summary += f" ({len(steps) - MAX_ROWS} more are in .steps)"
        steps = sorted(steps, key=lambda step: not step.copies)[:MAX_ROWS]
    return steps, summary


def plan(plan: Plan) -> str:
    steps, summary = shown_steps(plan)
    rows = [("array", "from", "to", "action", "reason")]
    for step in steps:
        rows.append((step.name, step.source, step.target, action(step), step.reason))
        if step.remedy:
            rows.append(("", "", "", "", f"to avoid it, {step.remedy}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, summary])
