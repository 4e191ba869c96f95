"""What surrounds a kernel's launch. native/cuda.cpp does the same when nothing needs ordering."""

import contextlib
import threading
from collections.abc import Iterator

from dlhub._base.devices import Device
from dlhub._base.errors import ArgumentError
from dlhub._base.extension import _native
from dlhub._cuda import driver
from dlhub._cuda.streams import LEGACY, Event, Stream


class _PoolStreams(threading.local):
    """Keeps alive each stream on which this thread last used TVM's pools."""

    def __init__(self) -> None:
        self.last: dict[Device, Stream] = {}


_pool_streams = _PoolStreams()

# A VM reuses its memory from one call to the next, whatever the threads and streams.
_model_turn = threading.RLock()
_last_model_run: dict[Device, Event] = {}


@contextlib.contextmanager
def launching(stream: Stream, *, pooled: bool) -> Iterator[None]:
    """Make `stream` TVM's and its device current. TVM's pools ignore streams: order their uses."""
    device = stream.device
    if pooled:
        _native.wait_for_pool_use(device.index, stream.handle)
    outer = _native.set_env_stream(device.index, stream.handle)
    try:
        with driver.current(device):
            yield
    finally:
        _native.set_env_stream(device.index, outer)
        if pooled:
            _native.note_pool_use(device.index, stream.handle, stream.is_lasting)
            _pool_streams.last[device] = stream


@contextlib.contextmanager
def running_model(name: str, device: Device) -> Iterator[None]:
    """Within `launching`: follow the last model that any thread ran on `device`."""
    stream = Stream(device, _native.get_env_stream(device.index))
    if stream.is_capturing():
        raise uncapturable(name)
    with _model_turn:
        if event := _last_model_run.pop(device, None):
            stream.wait_for_event(event)
        try:
            yield
        finally:
            _last_model_run[device] = stream.record()


@contextlib.contextmanager
def starting_model(name: str, device: Device) -> Iterator[None]:
    """A new VM changes the current device, and uploads its weights on the legacy stream."""
    with launching(Stream(device, LEGACY), pooled=False), running_model(name, device):
        yield


def uncapturable(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} may take memory from TVM's pools, which would free or reuse it while a CUDA graph "
        "still did. Call it outside the capture, or have dlhub compile it from its source. A "
        "library that takes none can be captured through dlhub.load"
    )
