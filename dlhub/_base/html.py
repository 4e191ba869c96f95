"""HTML forms. They need no script or style sheet, and all text goes through `escape`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from dlhub._base import pictures
from dlhub._base.text import MAX_ROWS, action, byte_size, shown_steps

if TYPE_CHECKING:
    from dlhub._arrays.view import View
    from dlhub._exchange.report import Plan
    from dlhub.kernels._signature import Parameter

_CELL_STYLE = "text-align:left;vertical-align:middle;padding:3px 14px 3px 0"
_ROLES = {"": "read", "out": "written", "inout": "updated in place"}


def view(view: View) -> str:
    facts = f"strides {view.strides} · {byte_size(view.nbytes)} · aligned to {view.alignment}"
    return _card(_code(repr(view)), _note(facts), pictures.layout(view))


def plan(plan: Plan) -> str:
    steps, summary = shown_steps(plan)
    rows = [
        (
            _code(step.name),
            _code(step.source),
            pictures.passage(action(step), copies=step.copies),
            _code(step.target),
            escape(step.reason) + (_note(f"To avoid it, {step.remedy}.") if step.remedy else ""),
        )
        for step in steps
    ]
    return _card(f"Plan: {escape(summary)}", _table(rows))


def kernel(name: str, parameters: Iterable[Parameter] | None) -> str:
    title = f"Kernel {_code(name)}"
    if parameters is None:
        return _card(title, _note("No signature: any array may be written."))
    rows = [(_code(str(parameter)), _note(_ROLES[parameter.access])) for parameter in parameters]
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


def _code(text: str) -> str:
    return f'<span style="font-family:monospace">{escape(text)}</span>'


def _note(text: str) -> str:
    return f'<div style="opacity:.7">{escape(text)}</div>'
