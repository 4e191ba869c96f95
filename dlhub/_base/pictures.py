"""Small SVG pictures. They draw in the page's text colour, so they suit any theme."""

import itertools
import math
from collections.abc import Sequence
from html import escape

SHARED, COPIED = "#2a9d6f", "#d9822b"
_MAX_CELLS, _CELLS_PER_ROW, _CELL = 96, 24, 22
_SAMPLES = 4096


def layout(shape: Sequence[int], strides: Sequence[int]) -> str:
    """The memory from the lowest element to the highest, with those that the array covers filled.

    The colour runs from the first element to the last. A large array is drawn from samples.
    """
    count = math.prod(shape)
    if count == 0:
        return ""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    lowest, span = sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
    cells = min(span, _MAX_CELLS)
    firsts: dict[int, int] = {}
    for ordinal in _ordinals(count):
        firsts.setdefault((_offset(shape, strides, ordinal) - lowest) * cells // span, ordinal)

    is_exact = span == cells
    coverage = 1 if is_exact else max(min(count / span, 1), 0.25)
    shapes = []
    for cell in range(cells):
        row, column = divmod(cell, _CELLS_PER_ROW)
        x, y = column * _CELL + 1, row * _CELL + 1
        paint = 'fill="none" stroke="currentColor" stroke-opacity=".25"'
        if cell in firsts:
            hue = 215 + 115 * firsts[cell] // max(count - 1, 1)
            paint = f'fill="hsl({hue},65%,48%)" fill-opacity="{coverage:.2f}"'
        shapes.append(f'<rect x="{x}" y="{y}" width="20" height="20" rx="3" {paint}/>')
        if is_exact and firsts.get(cell, 1000) < 1000:
            shapes.append(f'<text x="{x + 10}" y="{y + 14}" fill="#fff">{firsts[cell]}</text>')
    height = math.ceil(cells / _CELLS_PER_ROW) * _CELL
    caption = (
        "memory, numbered in row-major index order"
        if is_exact
        else f"{span:,} elements of memory; index order runs from blue to pink"
    )
    shapes.append(
        f'<text x="1" y="{height + 13}" text-anchor="start" fill="currentColor" opacity=".7">'
        f"{caption}</text>"
    )
    return _svg(_CELLS_PER_ROW * _CELL, height + 18, caption, shapes)


def _ordinals(count: int) -> list[int]:
    if count <= _SAMPLES:
        return list(range(count))
    # Steps of the golden ratio fall in line with no axis.
    spread = (int(i * 0.6180339887498949 % 1 * (count - 1)) for i in range(_SAMPLES))
    return sorted(itertools.chain(spread, [count - 1]))


def _offset(shape: Sequence[int], strides: Sequence[int], ordinal: int) -> int:
    offset = 0
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        ordinal, index = divmod(ordinal, size)
        offset += index * stride
    return offset


def arrow(label: str, *, copies: bool) -> str:
    """An arrow from source to target: straight if shared, through a second buffer if copied."""
    colour = COPIED if copies else SHARED
    dashes = ' stroke-dasharray="4 3"' * copies
    line = "M2 22H54M78 22H124" if copies else "M2 22H124"
    shapes = [
        f'<path d="{line}" stroke="{colour}" stroke-width="2"{dashes}/>',
        f'<path d="M122 17l9 5-9 5z" fill="{colour}"/>',
        f'<rect x="57" y="17" width="18" height="10" rx="2" fill="{colour}"/>' * copies,
        f'<text x="66" y="11" fill="{colour}" font-weight="bold">{escape(label)}</text>',
    ]
    return _svg(132, 30, label, shapes)


def _svg(width: int, height: int, label: str, shapes: list[str]) -> str:
    return (
        f'<svg width="{width}" height="{height}" role="img" aria-label="{escape(label)}" '
        f'font-family="sans-serif" font-size="11" text-anchor="middle">{"".join(shapes)}</svg>'
    )
