"""Frameworks that keep to the real ones' rules for streams and memory, at their least forgiving."""

import contextlib
import contextvars
import ctypes
import functools
import weakref
from types import SimpleNamespace

import numpy as np

import dlhub
from dlhub import _native
from dlhub._arrays import framework as hub
from dlhub._arrays.capabilities import NativeRoute, Reader, Streams
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.registry import framework_named, register_framework
from dlhub._arrays.view import redescribe, to_capsule
from dlhub._base.dtypes import encode_dtype
from stand_in import gpu
from stand_in.real_cupy import cupy


class Block:
    """From a stream-ordered pool: another array has it just before, and again just after."""

    def __init__(self, nbytes, stream, kind=gpu.DEVICE):
        self.nbytes, self.stream = nbytes, stream
        self.address = gpu.create("stand_in_reserve", nbytes, stream.device, kind)
        reuse = ("cuMemsetD8Async", self.address, 0xEE, nbytes)
        stream.queue(*reuse)
        weakref.finalize(self, stream.queue, *reuse).atexit = False


def outline(address, shape, dtype, strides=None):
    """An array for its addresses only. Reading it would fault."""
    item = np.dtype(dtype).itemsize
    strides = strides and tuple(stride * item for stride in strides)
    interface = {
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": np.dtype(dtype).str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def byte_offsets(array):
    return np.tensordot(np.array(array.strides, np.int64), np.indices(array.shape), 1).ravel()


def download(stream, array):
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    low, high = np.lib.array_utils.byte_bounds(array)
    data = stream.download(low, high - low)
    return np.ndarray(array.shape, array.dtype, data, array.ctypes.data - low, array.strides)


def read(array, stream):
    """The values of anything that has a View, as `stream` finds them."""
    view = array if isinstance(array, dlhub.View) else _native.from_capsule(array.__dlpack__())
    return download(stream, outline(view.data_ptr, view.shape, str(view.dtype), view.strides))


class Array:
    code = 2  # DLPack's device type

    def __init__(self, framework, outline, device, owner):
        self.framework, self.outline, self.device, self.owner = framework, outline, device, owner
        self.address, self.shape = outline.ctypes.data, outline.shape

    def __repr__(self):
        return f"<{self.framework.name} array {self.shape}>"

    def __getitem__(self, index):
        return type(self)(self.framework, self.outline[index], self.device, self.owner)

    def __dlpack_device__(self):
        return self.code, self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream != -1:
            gpu.Stream(self.device, handle=stream or 1).wait(self.stream().record())
        return self.capsule(versioned=max_version is not None)

    def capsule(self, *, versioned=True):
        array = self.outline
        strides = [stride // array.itemsize for stride in array.strides]
        encodings = encode_dtype(dlhub.DType(array.dtype)), (self.code, self.device)
        view = _native.describe(self.address, array.shape, strides, *encodings, 0, self.owner)
        return to_capsule(view, versioned=versioned)

    def stream(self):
        return self.framework.stream(self.device)

    def get(self):
        return download(self.stream(), self.outline)

    def set(self, values):
        self.stream().upload(self.address, np.ascontiguousarray(values, self.outline.dtype))
        return self


class Framework(dlhub.Adapter):
    """It has a current stream, and uses the public interface alone."""

    devices, layout = ("cuda",), "any"

    def __init__(self, name, base=Array):
        self.name, self.array_type = name, type(name, (base,), {})
        self.streams = {}  # the default on each device
        self._current = contextvars.ContextVar(name)  # each thread has its own, as in torch

    def stream(self, index=0):
        return self._current.get({}).get(index) or self.streams.get(index) or gpu.legacy(index)

    @contextlib.contextmanager
    def on(self, stream):
        outer = self._current.set(self._current.get({}) | {stream.device: stream})
        try:
            yield stream
        finally:
            self._current.reset(outer)

    def array(self, values, device=0):
        values = np.asarray(values, getattr(values, "dtype", np.float32))
        return self.empty(values.shape, values.dtype, dlhub.Device("cuda", device)).set(values)

    def owns(self, cls):
        return cls is self.array_type

    def wrap(self, view):
        assert view.device.type == "cuda"
        array = outline(view.data_ptr, view.shape, str(view.dtype), view.strides)
        return self.array_type(self, array, view.device.index, view)

    def current_stream(self, device):
        return self.stream(device.index)

    def empty(self, shape, dtype, device):
        nbytes = int(np.prod(shape)) * np.dtype(str(dtype)).itemsize
        block = Block(nbytes, self.stream(device.index))
        return self.array_type(self, outline(block.address, shape, str(dtype)), device.index, block)

    def copy(self, destination, source):
        to, of = self.wrap(destination).outline, self.wrap(source).outline
        offsets = np.stack([byte_offsets(to), byte_offsets(of)], 1)
        pointers = destination.data_ptr, source.data_ptr, offsets.ctypes.data
        self.stream(source.device.index).queue("stand_in_scatter", *pointers, to.size, to.itemsize)


class RealCupy:
    """CuPy itself, behind the methods with which the scenarios drive the imitations."""

    name = "cupy"

    class Stream(cupy.cuda.stream._BaseStream):
        """Unlike an ExternalStream, it is one that dlhub may keep."""

    def stream(self, index=0):
        return gpu.Stream(index, handle=cupy.cuda.get_current_stream(index).ptr)

    @contextlib.contextmanager
    def on(self, stream):
        outer = cupy.cuda.get_current_stream(stream.device)
        with gpu.on_device(stream.device):
            self.Stream(stream.ptr, stream.device).use()
        try:
            yield stream
        finally:
            with gpu.on_device(stream.device):
                outer.use()

    def array(self, values, device=0):
        with gpu.on_device(device):
            return cupy.asarray(values)


def framework_of(array):
    return cupys if isinstance(array, cupy.ndarray) else array.framework


def address(array):
    return array.data.ptr if isinstance(array, cupy.ndarray) else array.address


class GraphPools(Streams):
    pools_per_graph = True


class EventfulArray(Array):
    """Its values are ready at an event, and it hands DLPack's consumers no more than that."""

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream not in (None, -1, 0), "JAX would block the host, or fail"
        gpu.Stream(self.device, handle=stream).wait(self.ready)
        return self.capsule()

    def get(self):
        self.stream().wait(self.ready)
        return super().get()

    def set(self, values):
        self.ready = super().set(values).stream().record()
        return self

    def start_reading(self):
        """As XLA does, it keeps nothing for a computation that has been queued."""
        self.stream().wait(self.ready)
        result = self.framework.empty(
            self.shape, self.outline.dtype, dlhub.Device("cuda", self.device)
        )
        self.stream().queue("cuMemcpyAsync", result.address, self.address, self.outline.nbytes)
        return result


class Hidden(Framework):
    """Like JAX: read-only arrays, and a stream that can't be reached."""

    layout, keeps_readonly = "contiguous", True
    copy = dlhub.Adapter.copy

    def __init__(self, name):
        super().__init__(name, EventfulArray)
        self.streams = {index: gpu.Stream(index) for index in range(2)}
        self.entries = {index: gpu.Stream(index) for index in range(2)}

    def current_stream(self, device):
        return None

    def view(self, array, stream):
        view = super().view(array, stream)
        return redescribe(view, flags=1)

    def empty(self, shape, dtype, device):
        array = super().empty(shape, dtype, device)
        array.ready = array.stream().record()
        return array

    def wrap(self, view):
        entry = self.entries[view.device.index]
        array = super().wrap(
            _native.from_capsule(view.__dlpack__(stream=entry.ptr, max_version=(1, 0)))
        )
        array.ready = entry.record()
        return array

    def export_on(self, array, index, stream):
        return array.__dlpack__(stream=stream) if array.device == index else None

    def adopt(self, view, stream):
        entry = self.entries[view.device.index]
        entry.wait(gpu.Stream(entry.device, handle=stream).record())
        array = super().wrap(view)
        array.ready = entry.record()
        return array


class Immutable(Reader):
    immutable = True


class Lazy(Reader):
    """Like torch with a conjugated tensor: its own stream copies the values out, and back."""

    def read(self, array, stream):
        view = super().read(array, stream)

        def fetch():
            copy = self.adapter.view(
                self.adapter.empty(view.shape, view.dtype, view.device), stream
            )
            hub.mark_origin(copy, framework_named(self.adapter.name))
            self.adapter.copy(copy, view)
            return copy

        store = functools.partial(self.adapter.copy, view)
        facts = view.shape, view.dtype, view.device, self.adapter.name
        return CopyOnlyArray(*facts, Reason("it is lazy", "resolve it"), fetch, store, view)


class HiddenStreams(Streams):
    def last(self, device):
        entry = self.adapter.entries[device.index]
        entry.wait(self.adapter.stream(device.index).record())
        return dlhub._cuda.streams.Stream.of(entry, device)


class Unknown:
    """A DLPack producer with no adapter."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Interface:
    """A producer with `__cuda_array_interface__` alone, whose values `stream` is still writing."""

    def __init__(self, values, stream, kind=gpu.DEVICE):
        self.block = Block(values.nbytes, stream, kind)
        stream.upload(self.block.address, values)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.block.address, False),
            "shape": values.shape,
            "typestr": values.dtype.str,
            "stream": stream.ptr or 1,
        }


class Pinned:
    """Page-locked host memory, which a copy reads later. Its pool hands it out again at once."""

    def __init__(self, values):
        self.address = gpu.create("stand_in_reserve", values.nbytes, 0, gpu.PINNED)
        ctypes.memmove(self.address, values.ctypes.data, values.nbytes)
        self.__array_interface__ = values.__array_interface__ | {"data": (self.address, False)}
        weakref.finalize(self, gpu.call, "stand_in_host_access", self.address, 1).atexit = False


def register_routed(adapter, *, export_on=None, adopt=None, **capabilities):
    """With the native route that CuPy has."""
    route = NativeRoute(_native.protocol_route(), export_on=export_on, adopt=adopt)
    register_framework(hub.Framework(adapter, route=route, **capabilities))


cupys = RealCupy()
torchlike, plain = map(Framework, ("torchlike", "plain"))
jaxlike = Hidden("jaxlike")
register_routed(torchlike, streams=GraphPools(torchlike))
dlhub.register_adapter(plain)
lazy = Framework("lazy")
register_framework(hub.Framework(lazy, reader=Lazy(lazy)))
register_routed(
    jaxlike,
    export_on=jaxlike.export_on,
    adopt=jaxlike.adopt,
    reader=Immutable(jaxlike),
    streams=HiddenStreams(jaxlike),
)
