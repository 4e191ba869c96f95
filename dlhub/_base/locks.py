"""Locks that a forked child can take, whatever its parent's other threads were doing."""

import os
import threading
import weakref
from contextlib import AbstractContextManager

_renewed: "weakref.WeakSet[RenewedLock]" = weakref.WeakSet()


class RenewedLock:
    """A lock that is free in a forked child. It guards work that the child can start again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _renewed.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def lock_that_delays_fork() -> AbstractContextManager[object]:
    """A reentrant lock for work that a child must not find half done. It lasts for good."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _renew_all() -> None:
    for lock in _renewed:
        lock._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_all)

compiler_lock = lock_that_delays_fork()
"""Held to trace and to compile. TVM's scopes, registries and caches have no lock of their own."""
