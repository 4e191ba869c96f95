"""Streams, and making one wait for another."""

import ctypes
import numbers
import os
from dataclasses import dataclass, field

from dlhub._base.aliases import StreamLike
from dlhub._base.devices import Device
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.extension import _native
from dlhub._cuda import driver

LEGACY, PER_THREAD = 0, 2
UNORDERED = -1  # what a DLPack consumer passes when it does the ordering itself
Event = tuple[int, int]  # its device's index, and its handle


@dataclass(unsafe_hash=True)
class Stream:
    """A CUDA stream of one device, whichever library made it."""

    device: Device
    handle: int
    # What keeps it from being destroyed. With none, it may be used only during the current call.
    keeper: object = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.handle == 1:  # DLPack's name for the legacy stream
            self.handle = LEGACY

    @classmethod
    def of(cls, stream: StreamLike, device: Device, *, lasting: bool = False) -> "Stream":
        is_bare = isinstance(stream, numbers.Integral) and not lasting
        return cls(device, stream_handle(stream), None if is_bare else stream)

    @property
    def is_lasting(self) -> bool:
        return self.keeper is not None or self.handle <= PER_THREAD

    def for_later(self) -> "Stream":
        """A stream that follows this one's work so far, and that any thread may use at any time."""
        if self.is_lasting and self.handle != PER_THREAD:
            return self
        legacy = Stream(self.device, LEGACY)  # it follows every per-thread stream by itself
        if not self.is_lasting and not self.is_capturing():
            legacy.wait_for(self)
        return legacy

    def is_capturing(self) -> bool:
        """The legacy stream counts as capturing while a stream that it waits for is."""
        return _native.is_capturing(*self._address)

    def record(self) -> Event:
        return _native.record_event(*self._address)

    def wait_for_event(self, event: Event) -> None:
        """It uses the event up."""
        _native.wait_for_event(*self._address, event)

    def wait_for(self, earlier: "Stream") -> None:
        """What is queued here from now on runs after all that `earlier` has queued so far."""
        if earlier != self:
            self.wait_for_event(earlier.record())

    def hold(self, kept: object) -> None:
        """Keep `kept` until what is queued here so far is done."""
        _native.hold_until_done(kept, *self._address)

    def synchronize(self) -> None:
        with driver.current(self.device):
            driver.synchronize(self.handle)

    @property
    def _address(self) -> tuple[int, int]:
        driver.primary_context(self.device.index)
        return self.device.index, self.handle


def stream_handle(stream: StreamLike) -> int:
    handle = stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        answer = protocol() if callable(protocol) else protocol
        handle = answer[1] if isinstance(answer, tuple) and len(answer) == 2 else None
    if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
        raise _not_a_stream(type_name(stream))
    return int(handle)


def checked_handle(stream: StreamLike) -> int:
    """The handle of a caller's stream. The driver reads through it, so a wild one would crash."""
    handle = stream_handle(stream)
    if not 0 <= handle < 2**63 or (handle > PER_THREAD and not _is_readable(handle)):
        raise _not_a_stream(f"{handle}, which no stream has")
    return handle


def check_device(stream: Stream) -> None:
    if stream.handle <= PER_THREAD:
        return
    with driver.current(stream.device):
        context = driver.context_of(stream.handle)
    if context is None:
        raise _not_a_stream(f"{stream.handle}, which the driver doesn't know")
    if context != driver.primary_context(stream.device.index):
        raise ArgumentError(
            f"stream must belong to {stream.device} like the arrays, got one of another device. "
            f"Pass a stream of {stream.device}"
        )


def _is_readable(address: int) -> bool:
    """A system call reports a bad address instead of faulting on it."""
    reader, writer = os.pipe()
    try:
        return bool(os.write(writer, (ctypes.c_char * 8).from_address(address)))
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def _not_a_stream(came: str) -> ArgumentError:
    return ArgumentError(
        f"stream must be a CUDA stream's handle or an object with __cuda_stream__, got {came}. "
        "Pass the framework's stream object, or 0 for the legacy stream"
    )
