"""CuPy."""

import cupy
import ml_dtypes
import numpy as np

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.capabilities import NativeRoute, Receiver, Streams
from dlhub._arrays.framework import Framework
from dlhub._arrays.protocols import describe_interface
from dlhub._arrays.view import View, to_capsule
from dlhub._base.aliases import Array, Place, StreamLike
from dlhub._base.devices import Device
from dlhub._base.dtypes import STANDARD_DTYPES, DType, parse_dtype
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native
from dlhub._cuda.streams import Stream

_DTYPES = {dtype: np.dtype(str(dtype)) for dtype in STANDARD_DTYPES} | {
    DType("float16"): np.dtype(np.float16),
    DType("bfloat16"): np.dtype(ml_dtypes.bfloat16),
}
_ROUTE = _native.protocol_route()


class CupyAdapter(Adapter):
    """CuPy's arrays, which are all on CUDA."""

    name = "cupy"
    devices = ("cuda",)
    layout = "any"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, cupy.ndarray)

    def view(self, array: Array, stream: StreamSource) -> View:
        if view := _native.read(array, _ROUTE):
            return view
        # CuPy refuses or mislabels float8 on export, so it is described from its attributes.
        if (dtype := parse_dtype(array.dtype.name)) is None:
            raise ExchangeError(f"must have a dtype that DLPack has, got {array.dtype}. Cast it")
        interface = {
            "data": (array.data.ptr, False),
            "shape": array.shape,
            "strides": array.strides,
        }
        return describe_interface(interface, Device("cuda", array.data.device_id), array, dtype)

    def wrap(self, view: View) -> Array:
        # A bare capsule, since dlhub has done the ordering.
        return cupy.from_dlpack(to_capsule(view, versioned=False))

    def supports(self, dtype: DType) -> bool:
        return dtype in _DTYPES

    def current_stream(self, device: Device) -> StreamLike:
        return cupy.cuda.get_current_stream(device.index)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Array:
        with cupy.cuda.Device(device.index):
            return cupy.empty(shape, _DTYPES[dtype])

    def copy(self, destination: View, source: View) -> None:
        with cupy.cuda.Device(source.device.index):
            cupy.copyto(self.wrap(destination), self.wrap(source))


class CupyReceiver(Receiver):
    """The way into CuPy, whose device objects may name a target."""

    def locate(self, thing: object) -> tuple[str, Place] | None:
        return (f"cuda:{thing.id}", None) if isinstance(thing, cupy.cuda.Device) else None


class CupyStreams(Streams):
    """CuPy's streams, some of which are another library's."""

    def current(self, device: Device) -> Stream:
        stream = self.adapter.current_stream(device)
        is_foreign = isinstance(stream, cupy.cuda.ExternalStream)  # its owner may destroy it
        return Stream(device, stream.ptr, None if is_foreign else stream)

    def current_handle(self, index: int) -> int:
        handle = int(cupy.cuda.get_current_stream(index).ptr)
        return 0 if handle == 1 else handle


_MARK_DIFFERENCE = cupy.ElementwiseKernel(
    "T a, T b", "raw int32 differs", "if (a != b) atomicOr(&differs[0], 1)", "dlhub_differs"
)


def _are_equal(first: Array, second: Array) -> bool:
    """Unlike `cupy.array_equal`, it makes no array of the answers."""
    with first.device:
        return not _MARK_DIFFERENCE(first, second, cupy.zeros(1, "int32")).get()[0]


def _report() -> str:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return (
            f"{cupy.__version__}; no device ({error}). Install NVIDIA's driver, and the extra "
            "for its CUDA: dlhub[cupy] for 12, dlhub[cupy13] for 13"
        )
    return f"{cupy.__version__}; {', '.join(f'cuda:{index}' for index in range(count))}"


_ADAPTER = CupyAdapter()
FRAMEWORK = Framework(
    _ADAPTER,
    receiver=CupyReceiver(_ADAPTER),
    streams=CupyStreams(_ADAPTER),
    route=NativeRoute(_ROUTE),
    are_equal=_are_equal,
    report=_report,
)
