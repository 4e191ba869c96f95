"""What surrounds a kernel's launch. native/cuda.cpp does the same when nothing needs ordering."""

import contextlib
import threading
from collections.abc import Iterator

from dlhub import _native
from dlhub._base.devices import Device
from dlhub._base.errors import ArgumentError
from dlhub._cuda import driver
from dlhub._cuda.streams import LEGACY, Event, Stream


class _PoolUses(threading.local):
    """This thread's last uses of TVM's memory pools, which ignore streams."""

    def __init__(self) -> None:
        # The last launch on each device that may have used TVM's pools: its stream, or an event
        # where the stream may not last.
        self.last: dict[Device, Stream | Event] = {}


_pool_uses = _PoolUses()

# The scratch pool is each thread's own. The Relax VMs' is the whole process's.
_model_turn = threading.RLock()
_last_model_run: dict[Device, Event] = {}


@contextlib.contextmanager
def launching(stream: Stream, *, pooled: bool) -> Iterator[None]:
    """Make `stream` TVM's and its device current. TVM's pools ignore streams: order their uses."""
    device = stream.device
    if pooled:
        _follow_last_pool_use(stream)
    outer = _native.set_env_stream(device.index, stream.handle)
    try:
        with driver.current(device):
            yield
    finally:
        _native.set_env_stream(device.index, outer)
        if pooled:
            _pool_uses.last[device] = stream if stream.is_lasting else stream.record()
            _native.set_pool_stream(device.index, stream.handle if stream.is_lasting else None)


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
        f"{name} takes memory from TVM's pools, which would free or reuse it while a CUDA graph "
        "still did. Call it outside the capture, or give a kernel its scratch memory as an output"
    )


def _follow_last_pool_use(stream: Stream) -> None:
    last = _pool_uses.last.pop(stream.device, None)
    _native.set_pool_stream(stream.device.index, None)
    if isinstance(last, tuple):
        stream.wait_for_event(last)
    elif last is not None and last != stream and not last.is_capturing():
        stream.wait_for(last)
