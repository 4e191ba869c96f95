"""Says on stderr what a long compilation is doing. A short one says nothing."""

import sys
import threading
import time

QUIET_SECONDS = 3.0
_REPEAT_SECONDS = 10.0


class Progress:
    """A context manager that reports its `stage` from a thread of its own."""

    def __init__(self, task: str) -> None:
        self.stage, self._task = "starting", task
        self._done = threading.Event()
        self._reporter = threading.Thread(target=self._repeat, daemon=True)

    def report(self, stage: str) -> None:
        self.stage = stage

    def __enter__(self) -> "Progress":
        self._start = time.monotonic()
        self._reporter.start()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.stage = "failed" if kind else "done"
        self._done.set()
        self._reporter.join()

    def _repeat(self) -> None:
        self._done.wait(QUIET_SECONDS)
        if time.monotonic() - self._start < QUIET_SECONDS:
            return
        while not self._done.is_set():
            self._say()
            self._done.wait(_REPEAT_SECONDS)
        self._say()

    def _say(self) -> None:
        seconds = time.monotonic() - self._start
        print(f"dlhub: {self._task}: {self.stage} ({seconds:.0f} s)", file=sys.stderr, flush=True)
