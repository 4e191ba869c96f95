"""HTML forms. They need no script or style sheet, and all text goes through `escape`."""

from collections.abc import Iterable, Sequence
from html import escape

from dlhub._base import pictures
from dlhub._base.text import MAX_ROWS, PlanRow, ProfileRow, byte_size

_CELL_STYLE = "text-align:left;vertical-align:middle;padding:3px 14px 3px 0"


def view(title: str, facts: str, shape: Sequence[int], strides: Sequence[int]) -> str:
    return _card(_code(title), _note(facts), pictures.layout(shape, strides))


def plan(steps: Iterable[PlanRow], summary: str) -> str:
    rows = [
        (
            _code(step.name),
            _code(step.source),
            pictures.arrow(step.action, copies=step.copies),
            _code(step.target),
            _reason(step.reason, step.remedy),
        )
        for step in steps
    ]
    return _card(f"Plan: {escape(summary)}", _table(rows))


def profile(found: Sequence[ProfileRow], summary: str) -> str:
    most = max((row.nbytes for row in found), default=0)
    rows = [
        (
            _code(row.location) + _note(row.array),
            f"{row.times:,}&nbsp;&times;",
            _bar(byte_size(row.nbytes), row.nbytes / (most or 1)),
            _reason(row.reason, row.remedy),
        )
        for row in found
    ]
    return _card(f"Profile: {escape(summary)}", _table(rows))


def kernel(name: str, parameters: Iterable[tuple[str, str]] | None) -> str:
    """Each parameter comes with what the kernel does to it."""
    title = f"Kernel {_code(name)}"
    if parameters is None:
        return _card(title, _note("No signature: any array may be written."))
    rows = [(_code(parameter), _note(role)) for parameter, role in parameters]
    return _card(title, _table(rows))


def listing(kind: str, name: str, entries: Iterable[tuple[str, str]]) -> str:
    """A library's members, or a model's inputs and result."""
    rows = [(_code(entry), _code(description)) for entry, description in entries]
    return _card(f"{kind} {_code(name)}", _table(rows))


def _card(title: str, *parts: str) -> str:
    return (
        '<div style="display:inline-block;max-width:100%;overflow-x:auto;padding:8px 12px;'
        'font:13px/1.5 sans-serif;border:1px solid #8886;border-radius:6px">'
        f'<div style="font-weight:bold">{title}</div>{"".join(parts)}</div>'
    )


def _table(rows: Sequence[Sequence[str]]) -> str:
    body = "".join(
        '<tr style="background:none;border-top:1px solid #8884">'
        + "".join(f'<td style="{_CELL_STYLE}">{cell}</td>' for cell in row)
        + "</tr>"
        for row in rows[:MAX_ROWS]
    )
    more = _note(f"and {len(rows) - MAX_ROWS} more") if len(rows) > MAX_ROWS else ""
    return (
        f'<table style="border-collapse:collapse;color:inherit;font:inherit">{body}</table>{more}'
    )


def _reason(reason: str, remedy: str) -> str:
    return escape(reason) + (_note(f"To avoid it, {remedy}.") if remedy else "")


def _bar(label: str, share: float) -> str:
    width = max(round(90 * share), 1)
    return (
        f'<div style="white-space:nowrap">{escape(label)}</div>'
        f'<div style="width:{width}px;height:5px;background:{pictures.COPIED}"></div>'
    )


def _code(text: str) -> str:
    return f'<span style="font-family:monospace">{escape(text)}</span>'


def _note(text: str) -> str:
    return f'<div style="opacity:.7">{escape(text)}</div>'
