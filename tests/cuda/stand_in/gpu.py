"""The stand-in driver from Python: streams, graphs, its log and its verdict."""

import contextlib
import ctypes as c
import mmap
import struct
from typing import NamedTuple

import numpy as np

DEVICE, PINNED, MANAGED = range(3)

library = c.CDLL("libcuda.so.1")
library.stand_in_take.restype = c.c_char_p


def call(name, *arguments):
    status = getattr(library, name)(
        *(c.c_void_p(a) if isinstance(a, int) else a for a in arguments)
    )
    assert status == 0, f"{name} gave {status}: {take_violations()}"


def create(name, *arguments):
    handle = c.c_void_p()
    call(name, c.byref(handle), *arguments)
    return handle.value


def redirect(address, target):
    """Make the start of a loaded function a jump to another, on x86-64."""
    page = c.c_void_p(address // mmap.PAGESIZE * mmap.PAGESIZE)
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    assert c.CDLL(None).mprotect(page, 2 * mmap.PAGESIZE, access) == 0
    c.memmove(address, b"\x48\xb8" + struct.pack("Q", target) + b"\xff\xe0", 12)


def current_device():
    """-1 with no context."""
    index = c.c_int()
    call("cuCtxGetDevice", c.byref(index))
    return index.value


@contextlib.contextmanager
def on_device(index):
    outer = create("cuCtxGetCurrent")
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", index))
    try:
        yield
    finally:
        call("cuCtxSetCurrent", outer)


class Stream:
    """A new one doesn't wait for the legacy stream unless it is `blocking`."""

    def __init__(self, device=0, *, handle=None, blocking=False):
        self.device = device
        with on_device(device):
            self.ptr = create("cuStreamCreate", int(not blocking)) if handle is None else handle

    def __cuda_stream__(self):
        return 0, self.ptr

    def queue(self, name, *arguments):
        with on_device(self.device):
            call(name, *arguments, self.ptr)

    def record(self):
        with on_device(self.device):
            event = create("cuEventCreate", 0)
        self.queue("cuEventRecord", event)
        return event

    def wait(self, event):
        with on_device(self.device):
            call("cuStreamWaitEvent", self.ptr, event, 0)

    def destroy(self):
        call("cuStreamDestroy_v2", self.ptr)

    def upload(self, address, values):
        self.queue("cuMemcpyAsync", address, values.ctypes.data, values.nbytes)

    def download(self, address, nbytes):
        data = np.empty(nbytes, np.uint8)
        self.queue("cuMemcpyAsync", data.ctypes.data, address, nbytes)
        self.queue("cuStreamSynchronize")
        return data

    @contextlib.contextmanager
    def capture(self):
        """Yields what replays the graph."""
        graph = c.c_void_p()
        with on_device(self.device):
            call("cuStreamBeginCapture_v2", self.ptr, 0)
        try:
            yield lambda: self.queue("cuGraphLaunch", graph)
        finally:
            with on_device(self.device):
                call("cuStreamEndCapture", self.ptr, c.byref(graph))


def legacy(device=0):
    return Stream(device, handle=0)


def finish():
    """Let the GPU catch up. Until then every event is pending."""
    call("stand_in_finish")


def synchronize():
    for index in range(2):
        with on_device(index):
            call("cuCtxSynchronize")


@contextlib.contextmanager
def reporting(**settings):
    """Be another driver or GPU, with a `version` such as 12080 or an `architecture` such as 80.

    With `pools=0` it has no stream-ordered allocator.
    """
    for name, value in settings.items():
        call("stand_in_set", name.encode(), value)
    try:
        yield
    finally:
        for name in settings:
            call("stand_in_set", name.encode(), -1)


def take_violations():
    return library.stand_in_take(1).decode().splitlines()


class Call(NamedTuple):
    name: str
    device: int
    stream: int


class Log(list):
    def of(self, *names):
        return [entry for entry in self if entry.name in names]

    @property
    def launches(self):
        return [(entry.device, entry.stream) for entry in self.of("cuLaunchKernelEx")]

    @property
    def events(self):
        return self.of("cuEventRecord", "cuStreamWaitEvent")

    @property
    def host_waits(self):
        return self.of("cuStreamSynchronize", "cuCtxSynchronize", "cuMemFree_v2")


@contextlib.contextmanager
def logged():
    library.stand_in_take(0)
    log = Log()
    try:
        yield log
    finally:
        for name, *numbers in map(str.split, library.stand_in_take(0).decode().splitlines()):
            log.append(Call(name, *map(int, numbers)))
