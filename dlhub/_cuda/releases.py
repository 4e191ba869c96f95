"""Keeping memory until the GPU has finished with it.

A deleter may run on any thread, or during a capture, so it only joins the backlog. The next CUDA
operation has each stream hold the memory, and a later one lets it go.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from dlhub._base.devices import Device
from dlhub._base.extension import _native
from dlhub._cuda import driver
from dlhub._cuda.streams import Stream

LastStream = Callable[[Device], Stream | None]

# Memory whose streams failed. With no way to tell when the GPU is done, only a leak is safe.
_stranded: list[object] = []


class _Release(Protocol):
    """What a deleter puts in the backlog."""

    def hand_over(self) -> bool:
        """Do what the deleter couldn't. False if it is too early, so that it is asked again."""


@dataclass
class _Terms:
    """What a `Lease` keeps alive, and the work that must end before it lets go."""

    owner: object
    streams: set[Stream] = field(default_factory=set)
    users: dict[LastStream, Device] = field(default_factory=dict)

    def hand_over(self) -> bool:
        """Have the streams hold the memory. False while one of them is capturing."""
        while self.users:
            last_stream, device = self.users.popitem()
            if stream := last_stream(device):
                self.streams.add(stream if stream.is_lasting else stream.for_later())
        for stream in [stream for stream in self.streams if not stream.is_capturing()]:
            stream.hold(self.owner)
            self.streams.remove(stream)
        return not self.streams


class Lease:
    """The owner of memory that other streams than its allocator's are using."""

    def __init__(self, owner: object) -> None:
        self._terms = _Terms(owner)
        self._backlog = _native.CUDA_BACKLOG  # globals may be gone at exit

    def cover(self, stream: Stream) -> None:
        """Outlast what `stream` has queued by the end. One that may be gone by then is left out."""
        if stream.is_lasting:
            self._terms.streams.add(stream.for_later())

    def cover_user(self, last_stream: LastStream, device: Device) -> None:
        """Outlast what a framework has queued when it lets go."""
        self._terms.users[last_stream] = device

    def __del__(self) -> None:
        self._backlog.append(self._terms)


def collect() -> None:
    """Let go of all that the GPU has finished with. It never waits."""
    _native.release_holds()
    waiting: list[_Release] = []
    try:
        while _native.CUDA_BACKLOG:  # letting one go may end another
            with driver.beside_captures():
                _hand_over_backlog(waiting)
            _native.release_holds()
    finally:
        _native.CUDA_BACKLOG.extend(waiting)


def _hand_over_backlog(waiting: list[_Release]) -> None:
    while terms := _take():
        try:
            if not terms.hand_over():
                waiting.append(terms)
        except BaseException:
            _stranded.append(terms)
            raise


def _take() -> _Release | None:
    """Taking them singly is safe beside other threads."""
    try:
        terms: _Release = _native.CUDA_BACKLOG.pop()
    except IndexError:
        return None
    return terms
