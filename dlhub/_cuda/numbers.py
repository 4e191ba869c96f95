"""Device memory for the numbers that a call passes as 0-d arrays, with no allocation per call.

A number is written to a slot in the stream's order. The slot is free again once nothing holds it,
and a call holds it until its stream has finished. So there are only as many as are in flight.
"""

import collections
import functools
import threading

from dlhub._base.devices import Device
from dlhub._cuda import driver
from dlhub._cuda.streams import Stream

_SLOT_BYTES = 256  # the most alignment that a kernel may ask for
_SLOTS_PER_BLOCK = 256

_free_slots: dict[Device, list[int]] = collections.defaultdict(list)
_constants: dict[tuple[Device, bytes], "Slot"] = {}
_constants_lock = threading.Lock()


class Slot:
    """Room for one number, which its device's next number may take when this object goes."""

    def __init__(self, device: Device) -> None:
        self._free = _free_slots[device]
        try:
            self.address = self._free.pop()
        except IndexError:
            with driver.current(device), driver.beside_captures():
                self.address = driver.allocate(_SLOTS_PER_BLOCK * _SLOT_BYTES)
            self._free.extend(self.address + i * _SLOT_BYTES for i in range(1, _SLOTS_PER_BLOCK))

    def __del__(self) -> None:
        if hasattr(self, "address"):
            self._free.append(self.address)


def queue_number(data: bytes, stream: Stream) -> Slot:
    """A slot that has `data` for what `stream` runs from now on. Hold it until that has ended."""
    slot = Slot(stream.device)
    with driver.current(stream.device):
        for start in range(0, len(data), 4):
            word = int.from_bytes(data[start : start + 4], "little")
            driver.set_word(slot.address + start, word, stream.handle)
    return slot


def constant(data: bytes, device: Device) -> Slot:
    """A slot that has `data` now and for good, since a CUDA graph may be replayed at any time."""
    with _constants_lock:
        if (device, data) not in _constants:
            with driver.beside_captures():
                stream = _stream_outside_captures(device)
                slot = queue_number(data, stream)
                stream.synchronize()
            _constants[device, data] = slot
        return _constants[device, data]


@functools.cache
def _stream_outside_captures(device: Device) -> Stream:
    with driver.current(device):
        return Stream(device, driver.create_stream())
