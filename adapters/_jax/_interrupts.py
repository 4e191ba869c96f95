"""Keeps Ctrl-C what it is on its way out of a compiled function.

XLA turns whatever a callback raises into text, and JAX raises an ordinary error with that text. So
the interrupt is raised again in the Python frame that is waiting for XLA, as a debugger would: by a
trace function, whose exception takes the place of JAX's.
"""

import sys
from types import FrameType
from typing import NoReturn


def raise_in(frame: FrameType | None, interrupt: BaseException) -> None:
    """Have `frame` raise `interrupt` as soon as it goes on.

    XLA's own threads have no such frame, and no signal reaches them. A debugger's trace function
    is left in place.
    """
    if frame is None or sys.gettrace() is not None:
        return

    def trace(*event: object) -> NoReturn:
        raise interrupt  # upon which Python stops tracing

    frame.f_trace = trace
    sys.settrace(lambda *event: None)
