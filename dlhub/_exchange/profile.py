"""`profile`: the copies that a stretch of a program makes, by source line and reason."""

import os
import re
import sys
import threading
from dataclasses import dataclass, replace
from types import FrameType
from typing import Self

from dlhub._arrays.registry import built_in_packages
from dlhub._base import copy_log, html, text
from dlhub._base.errors import ArgumentError
from dlhub._base.extension import _native
from dlhub._exchange.report import Step

# Strides, sizes and positions vary from call to call, and the reason stays the same.
_PARTICULARS = re.compile(r"\(.*?\)|\[.*?\]|\b\d+\b")
_PLUMBING = frozenset({"dlhub", "contextlib", "functools", "threading"})

_lock = threading.RLock()


@dataclass(frozen=True)
class RepeatedStep(Step):
    """All the copies that one line made for one reason. The first gives the names."""

    location: str
    count: int


class Profile:
    """The copies that were made, on any thread, while it was open."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], RepeatedStep] = {}

    def __enter__(self) -> Self:
        with _lock:
            if self._record in copy_log.listeners:
                raise ArgumentError("this profile is already open. Make another with profile()")
            copy_log.listeners.append(self._record)
            _tell_native_path()
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            copy_log.listeners.remove(self._record)
            _tell_native_path()

    def _record(self, copy: copy_log.Copy) -> None:
        location = _callers_line()
        key = location, _PARTICULARS.sub("", copy.reason)
        with _lock:
            if step := self._found.get(key):
                total = step.bytes_copied + copy.nbytes
                self._found[key] = replace(step, bytes_copied=total, count=step.count + 1)
            else:
                self._found[key] = RepeatedStep(*copy[:3], True, *copy[3:], location, 1)

    @property
    def steps(self) -> tuple[RepeatedStep, ...]:
        """A plan's steps, with `location` and `count` too, and the most bytes first."""
        with _lock:
            return tuple(sorted(self._found.values(), key=lambda step: -step.bytes_copied))

    @property
    def copies(self) -> bool:
        """Whether any array was copied."""
        return bool(self._found)

    @property
    def bytes_copied(self) -> int:
        """The bytes of all the copies, there and back."""
        return sum(step.bytes_copied for step in self.steps)

    def __repr__(self) -> str:
        return text.profile(*self._shown())

    def _repr_html_(self) -> str:
        return html.profile(*self._shown())

    def _shown(self) -> tuple[list[text.ProfileRow], str]:
        steps = self.steps
        count, total = sum(s.count for s in steps), sum(s.bytes_copied for s in steps)
        summary = f"{count:,} cop{'y' if count == 1 else 'ies'}, {text.byte_size(total)} in all"
        if len(steps) > text.MAX_ROWS:
            summary += f" ({len(steps) - text.MAX_ROWS} more lines are in .steps)"
        rows = [
            text.ProfileRow(
                step.location.removeprefix(os.getcwd() + os.sep),
                f"{step.name} ({step.source})",
                step.count,
                step.bytes_copied,
                step.reason,
                step.remedy,
            )
            for step in steps[: text.MAX_ROWS]
        ]
        return rows, summary if steps else "no copies"


def profile() -> Profile:
    """Find the copies that conversions, kernels and bridges make within a `with` block.

    The result has `copies`, `bytes_copied` and `steps`, as a `Plan` does. Copies are grouped by
    source line and reason, so a step also has `location` and `count`.

    >>> import numpy as np, dlhub
    >>> with profile() as found:
    ...     for _ in range(3):
    ...         reversed_ = dlhub.convert(np.ones(4)[::-1], "torch")
    >>> [(step.count, step.bytes_copied) for step in found.steps]
    [(3, 96)]
    """
    return Profile()


def _tell_native_path() -> None:
    """It has no words for a reason, so it leaves its copies to the plan while a profile is open."""
    _native.set_profiling(bool(copy_log.listeners))
    _native.forget_recipes()


def _callers_line() -> str:
    """The innermost line that is neither dlhub's nor a framework's."""
    skipped = _PLUMBING | built_in_packages()
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in skipped:
        frame = frame.f_back
    if frame is None:
        return "a framework's own thread"
    file = frame.f_code.co_filename
    ipython = sys.modules.get("IPython")
    if shell := ipython and ipython.get_ipython():  # a cell's file has a made-up name
        file = " ".join(shell.compile.format_code_name(file) or [file])
    return f"{file}:{frame.f_lineno}"
