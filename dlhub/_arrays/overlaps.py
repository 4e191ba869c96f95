"""Which of many arrays overlap, in time that grows with their number and not with its square."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from dlhub._arrays.layouts import overlap
from dlhub._arrays.view import View, byte_span, item_bits

_Interval = tuple[int, int]


def find_overlaps(
    views: Sequence[View | None], subjects: Collection[int], others: Collection[int]
) -> dict[int, int]:
    """For each position in `subjects`, one in `others` whose view overlaps its own, if any does."""
    if not subjects or not others:
        return {}
    subjects, others, found = set(subjects), set(others), {}
    present = {i: view for i in subjects | others if (view := views[i]) is not None and view.nbytes}
    for group in _suspects(present):
        candidates, passed = [i for i in group if i in others], 0
        for i in group:
            if i in subjects:
                for j in _nearest_first(candidates, passed):
                    if i != j and overlap(present[i], present[j]):
                        found[i] = j
                        break
            passed += i in others
    return dict(sorted(found.items()))


def _suspects(views: dict[int, View]) -> Iterator[list[int]]:
    """Groups of positions, such that no view overlaps one of another group."""
    for group in _chained(list(views), lambda i: byte_span(views[i])):
        # Columns of one matrix share a span, and are told apart by where they lie in a row.
        period = math.gcd(*(max(_byte_strides(views[i]), default=0) for i in group))
        within = {i: _within_period(views[i], period) for i in group} if period else {}
        if within and (whole := _without_wrapping(within, period)):
            yield from _chained(group, whole.__getitem__)
        else:
            yield group


def _chained(positions: list[int], interval: Callable[[int], _Interval]) -> Iterator[list[int]]:
    """The runs of two or more whose intervals are linked by overlaps."""
    run: list[int] = []
    end = 0
    for (low, high), i in sorted((interval(i), i) for i in positions):
        if low >= end:
            yield from [run] * (len(run) > 1)
            run = []
        run.append(i)
        end = max(end, high)
    yield from [run] * (len(run) > 1)


def _byte_strides(view: View) -> list[int]:
    item = item_bits(view) // 8
    return [
        abs(step) * item * (size > 1) for size, step in zip(view.shape, view.strides, strict=True)
    ]


def _within_period(view: View, period: int) -> _Interval:
    """Its lowest address, and how far past that plus a multiple of `period` its bytes may lie."""
    axes = zip(view.shape, _byte_strides(view), strict=True)
    reach = sum((size - 1) * step for size, step in axes if step % period)
    return byte_span(view)[0], period if item_bits(view) % 8 else reach + item_bits(view) // 8


def _without_wrapping(within: dict[int, _Interval], period: int) -> dict[int, _Interval] | None:
    origin = min(low for low, _ in within.values())
    intervals = {
        i: ((low - origin) % period, (low - origin) % period + length)
        for i, (low, length) in within.items()
    }
    return intervals if all(high <= period for _, high in intervals.values()) else None


def _nearest_first(candidates: list[int], middle: int) -> Iterator[int]:
    for distance in range(max(middle, len(candidates) - middle)):
        if middle - distance > 0:
            yield candidates[middle - distance - 1]
        if middle + distance < len(candidates):
            yield candidates[middle + distance]
