"""The CUDA driver, loaded on first use. Its ABI is the same for CUDA 12 and 13."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import NamedTuple

from dlhub._base.devices import Device
from dlhub._base.errors import Error, ExchangeError
from dlhub._base.extension import _native

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_HANDLE = 1, 2, 400
_RELAXED_CAPTURE, _NON_BLOCKING = 2, 1
_PORTABLE, _DEVICE_MAPPED = 1, 2
_MEMORY_TYPE, _IS_MANAGED, _DEVICE_ORDINAL, _HOST_MEMORY = 2, 8, 9, 1
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@functools.cache
def library() -> ctypes.CDLL:
    """libcuda, initialised."""
    try:
        loaded = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ExchangeError(
            f"needs CUDA, but there is no driver ({error}). Install NVIDIA's driver, or stay on "
            "device='cpu'"
        ) from None
    if status := loaded.cuInit(0):
        raise ExchangeError(
            f"needs CUDA, but the driver won't start ({_error_name(loaded, status)}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return loaded


def _error_name(loaded: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    loaded.cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else f"error {status}"


def _failure(name: str, status: int) -> Error:
    return Error(
        f"CUDA's {name} failed with {_error_name(library(), status)}. Check that the stream "
        "and the arrays are alive and on one device, and that no earlier kernel failed"
    )


def _call(name: str, *args: object, expected: int = 0) -> int:
    status: int = getattr(library(), name)(*args)
    if status not in (0, expected):
        raise _failure(name, status)
    return status


def _integer(name: str, *args: object) -> int:
    value = c_int()
    _call(name, byref(value), *args)
    return value.value


def _handle(name: str, *args: object) -> int:
    value = c_void_p()
    _call(name, byref(value), *args)
    return value.value or 0


class Version(NamedTuple):
    """A release of CUDA."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def version() -> Version:
    number = _integer("cuDriverGetVersion")
    return Version(number // 1000, number % 1000 // 10)


def installed_version() -> Version | None:
    try:
        return version()
    except ExchangeError:
        return None


@functools.cache
def device_count() -> int:
    return _integer("cuDeviceGetCount")


def _ordinal(index: int) -> int:
    if index >= device_count():
        raise ExchangeError(
            f"needs cuda:{index}, but there are {device_count()} CUDA devices. Use a lower index"
        )
    return _integer("cuDeviceGet", index)


def device_name(index: int) -> str:
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), _ordinal(index))
    return name.value.decode()


def architecture(index: int) -> str:
    major, minor = (
        _integer("cuDeviceGetAttribute", attribute, _ordinal(index))
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    return f"sm_{major}{minor}"


@functools.cache
def primary_context(index: int) -> int:
    """The context that every framework uses on that device."""
    context = _handle("cuDevicePrimaryCtxRetain", _ordinal(index))
    _native.connect_cuda(library()._handle, _failure, index, context)
    return context


def current_context() -> int:
    """The thread's, or 0 if it has none."""
    return _handle("cuCtxGetCurrent")


def return_to(context: int) -> None:
    """Make an earlier `current_context` current again.

    With none the current device is 0, so that one's context may stay. CuPy counts on that.
    """
    now = current_context()
    if now != context and (context or _integer("cuCtxGetDevice") != _ordinal(0)):
        _call("cuCtxSetCurrent", c_void_p(context))


@contextlib.contextmanager
def current(device: Device) -> Iterator[None]:
    """Make `device` current, and restore the earlier one whatever happens within."""
    outer = current_context()
    _call("cuCtxSetCurrent", c_void_p(primary_context(device.index)))
    try:
        yield
    finally:
        _call("cuCtxSetCurrent", c_void_p(outer))


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread query events and free memory without ending another stream's capture."""
    mode = c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def locate(address: int) -> tuple[Device, str]:
    """The device behind an address, and whether the memory is "device", "managed" or "pinned"."""

    def attribute(number: int) -> int:
        value, pointer = c_int(), c_void_p(address)
        if _call("cuPointerGetAttribute", byref(value), number, pointer, expected=_INVALID_VALUE):
            raise ExchangeError(
                f"must point at memory that CUDA knows, got {address:#x}. Keep its owner alive"
            )
        return value.value

    device = Device("cuda", attribute(_DEVICE_ORDINAL))
    if attribute(_IS_MANAGED):
        return device, "managed"
    return device, "pinned" if attribute(_MEMORY_TYPE) == _HOST_MEMORY else "device"


# The rest act on the current device.


def is_pageable(address: int) -> bool:
    """Whether it is plain host memory, whose bytes a copy takes before it returns."""
    kind, pointer = c_int(), c_void_p(address)
    status = _call(
        "cuPointerGetAttribute", byref(kind), _MEMORY_TYPE, pointer, expected=_INVALID_VALUE
    )
    return status == _INVALID_VALUE


def context_of(stream: int) -> int | None:
    context = c_void_p()
    unknown = _call("cuStreamGetCtx", c_void_p(stream), byref(context), expected=_INVALID_HANDLE)
    return None if unknown else context.value


def create_stream() -> int:
    """One that doesn't wait for the legacy stream."""
    return _handle("cuStreamCreate", _NON_BLOCKING)


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def allocate(nbytes: int) -> int:
    address, size = c_void_p(), c_size_t(max(nbytes, 1))
    if _call("cuMemAlloc_v2", byref(address), size, expected=_OUT_OF_MEMORY):
        raise ExchangeError(
            f"needs {nbytes} bytes, which the GPU doesn't have free. Empty the frameworks' caches, "
            "or pass an array of the one that has taken the memory"
        )
    return address.value or 0


def allocate_mapped(nbytes: int) -> int:
    """Pinned host memory, which kernels on any device reach at the same address."""
    return _handle("cuMemHostAlloc", c_size_t(nbytes), _PORTABLE | _DEVICE_MAPPED)


def load_function(ptx: str, name: str) -> int:
    module = _handle("cuModuleLoadData", ptx.encode())
    return _handle("cuModuleGetFunction", c_void_p(module), name.encode())


def launch(function: int, blocks: int, threads: int, words: Sequence[int], stream: int) -> None:
    values = (ctypes.c_int64 * len(words))(*words)
    start = ctypes.addressof(values)
    parameters = (c_void_p * len(words))(*range(start, start + ctypes.sizeof(values), 8))
    sizes = blocks, 1, 1, threads, 1, 1
    _call("cuLaunchKernel", c_void_p(function), *sizes, 0, c_void_p(stream), parameters, None)


def free(address: int) -> None:
    _call("cuMemFree_v2", c_void_p(address))


def copy(destination: int, source: int, nbytes: int, stream: int) -> None:
    _call(
        "cuMemcpyAsync", c_void_p(destination), c_void_p(source), c_size_t(nbytes), c_void_p(stream)
    )


def copy_between(
    destination: int, there: Device, source: int, here: Device, nbytes: int, stream: int
) -> None:
    """From one GPU to another. `copy` can't reach a pool's memory that isn't mapped on both."""
    to = c_void_p(destination), c_void_p(primary_context(there.index))
    of = c_void_p(source), c_void_p(primary_context(here.index))
    _call("cuMemcpyPeerAsync", *to, *of, c_size_t(nbytes), c_void_p(stream))


def set_word(address: int, word: int, stream: int) -> None:
    """Write 32 bits. Unlike a copy from the host, this never makes the host wait."""
    _call("cuMemsetD32Async", c_void_p(address), ctypes.c_uint(word), c_size_t(1), c_void_p(stream))


def zero(address: int, nbytes: int, stream: int) -> None:
    _call(
        "cuMemsetD8Async", c_void_p(address), ctypes.c_ubyte(0), c_size_t(nbytes), c_void_p(stream)
    )
