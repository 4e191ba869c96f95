"""Loading and launching the small kernels that dlhub writes as PTX, which the driver assembles."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

from dlhub._base.devices import Device
from dlhub._cuda import driver
from dlhub._cuda.streams import Stream

THREADS = 256  # in each block


class PtxKernel:
    """One entry point on one device. It stays loaded, since a CUDA graph may hold it."""

    def __init__(self, text: str, name: str, device: Device) -> None:
        with driver.current(device), driver.beside_captures():
            self._function = driver.load_function(text, name)

    def launch(self, blocks: int, words: Sequence[int], stream: Stream) -> None:
        """Each of its parameters is one of the 64-bit `words`."""
        with driver.current(stream.device):
            driver.launch(self._function, blocks, THREADS, words, stream.handle)


_spare_flags: list[ctypes.c_uint32] = []


@contextlib.contextmanager
def host_flag(device: Device) -> Iterator[ctypes.c_uint32]:
    """A zero in pinned memory, which a kernel may set at its address. Wait for the kernel within.

    After an error the flag is never used again, since a kernel may still write it.
    """
    try:
        flag = _spare_flags.pop()
    except IndexError:
        with driver.current(device), driver.beside_captures():
            flag = ctypes.c_uint32.from_address(driver.allocate_mapped(4))
    flag.value = 0
    yield flag
    _spare_flags.append(flag)
