"""Reading an array through DLPack, the buffer protocol or an array interface."""

import contextlib
import datetime
from collections.abc import Callable
from typing import Any

import numpy as np

from dlhub._arrays.needs import Flag
from dlhub._arrays.quirks import quirks_of
from dlhub._arrays.view import View, claim, mark_ready_on, with_flag
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU, Device, decode_device, encode_device
from dlhub._base.dtypes import DType, encode_dtype, parse_dtype
from dlhub._base.errors import ExchangeError, type_name
from dlhub._base.extension import _native
from dlhub._cuda import driver
from dlhub._cuda.streams import UNORDERED, Stream, checked_handle

Capsule = type(datetime.datetime_CAPI)  # types.CapsuleType needs Python 3.13
DLPACK_VERSION = (1, 4)


def read_protocols(array: Array, stream: Callable[[Device], int]) -> View:
    if quirks := quirks_of(type(array)):
        return quirks.read(array, lambda plain: read_dlpack(plain, stream))
    if isinstance(array, Capsule):
        return _native.from_capsule(array)
    if _native.has_table(type(array)):
        return _read_table(array, stream)
    if hasattr(array, "__dlpack__"):
        try:
            return read_dlpack(array, stream)
        except BufferError:  # a legacy capsule can't hold read-only memory, but an ndarray can
            if (array := _as_read_only_ndarray(array)) is None:
                raise
    if hasattr(array, "__cuda_array_interface__"):
        return read_cuda_interface(array)
    host_array = as_ndarray(array)
    interface = host_array.__array_interface__
    return describe_interface(interface, CPU, host_array, _plain_dtype(host_array.dtype))


def is_producer(value: object) -> bool:
    if isinstance(value, type):
        return False
    return isinstance(value, Capsule) or has_device_protocol(value) or has_host_protocol(value)


def is_producer_type(cls: type) -> bool:
    return _native.has_table(cls) or any(
        hasattr(cls, name)
        for name in ("__dlpack__", "__cuda_array_interface__", "__array_interface__")
    )


def has_device_protocol(value: object) -> bool:
    has_method = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return has_method or _native.has_table(type(value))


def is_plain_dlpack_type(cls: type) -> bool:
    """Whether `read_protocols` reads its host arrays just as the native path does."""
    return (_native.has_table(cls) or hasattr(cls, "__dlpack__")) and not quirks_of(cls)


def is_array_like(value: object) -> bool:
    """Whether NumPy can ask it for an array, as it can a table's column."""
    return hasattr(type(value), "__array__")


def has_host_protocol(value: object) -> bool:
    return _has_buffer(value) or hasattr(value, "__array_interface__")


def as_ndarray(array: Array) -> np.ndarray[Any, Any]:
    """A host producer's memory. `np.asarray` alone would make a string of `bytes`."""
    return np.asarray(memoryview(array) if _has_buffer(array) else array)


def _as_read_only_ndarray(array: Array) -> np.ndarray[Any, Any] | None:
    if _device_of(array) == CPU:
        with contextlib.suppress(TypeError, ValueError, BufferError):
            shared = np.asarray(array, copy=False)
            return None if shared.flags.writeable else shared
    return None


def _read_table(array: Array, stream: Callable[[Device], int]) -> View:
    """An exchange table orders no streams, so it serves only the host."""
    if _device_of(array) == CPU and (view := _native.from_table(array)).device == CPU:
        return view
    return read_dlpack(array, stream)


def _device_of(array: Array) -> Device:
    if not hasattr(array, "__dlpack_device__"):
        return CPU
    code, index = array.__dlpack_device__()
    return decode_device(int(code), max(int(index or 0), 0))  # Paddle's host has the index None


def read_dlpack(array: Array, stream: Callable[[Device], int]) -> View:
    device = _device_of(array)
    ordering = {"stream": stream(device)} if device.type == "cuda" else {}
    try:
        capsule = array.__dlpack__(**ordering, max_version=DLPACK_VERSION)
    except (TypeError, NotImplementedError):  # a producer from before DLPack 1.0
        try:
            capsule = array.__dlpack__(**ordering)
        except (TypeError, NotImplementedError):
            capsule, ordering = array.__dlpack__(), {}  # ready on the legacy stream
    view = _native.from_capsule(capsule)
    claim(view)
    if ordering.get("stream", UNORDERED) != UNORDERED:
        mark_ready_on(view, Stream(device, ordering["stream"]))
    return view


def read_cuda_interface(array: Array) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ExchangeError("has a mask, which DLPack can't carry. Fill the masked entries first")
    address = interface["data"][0]
    device, kind = driver.locate(address) if address else (Device("cuda"), "device")
    dtype = _plain_dtype(np.dtype(interface["typestr"]))
    view = describe_interface(interface, CPU if kind == "pinned" else device, array, dtype)
    if kind == "managed":
        view = with_flag(view, Flag.MANAGED)
    if interface.get("stream") is not None:
        stream = Stream(device, checked_handle(interface["stream"]), keeper=array)
        if kind == "pinned":
            stream.synchronize()  # it counts as the host's, whose arrays are always ready
        else:
            mark_ready_on(view, stream)
    return view


def _has_buffer(value: Array) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _plain_dtype(dtype: np.dtype[Any]) -> DType:
    found = parse_dtype(dtype.name) if dtype.isnative and dtype.char not in "gG" else None
    if found is None:
        raise ExchangeError(
            f"must hold numbers in this machine's byte order, got dtype {dtype}. Cast it first"
        )
    return found


def describe_interface(
    interface: dict[str, Any], device: Device, owner: object, dtype: DType
) -> View:
    (address, readonly), shape = interface["data"], interface["shape"]
    item, strides = max(dtype.bits // 8, 1), interface.get("strides")
    if strides is not None:
        if any(stride % item and size > 1 for size, stride in zip(shape, strides, strict=False)):
            raise ExchangeError(
                f"must have strides that are whole elements of {item} bytes, got {strides} from "
                f"{type_name(owner)}. Make it contiguous first"
            )
        strides = [stride // item for stride in strides]
    flags = Flag.PADDED | Flag.LOOSE_BOOLS | (Flag.READ_ONLY if readonly else 0)
    return _native.describe(
        address, shape, strides, encode_dtype(dtype), encode_device(device), flags, owner
    )
