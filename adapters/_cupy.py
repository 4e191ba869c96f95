"""CuPy."""

from typing import Any

import cupy
import ml_dtypes
import numpy as np

from dlhub import _native
from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.protocols import describe_interface
from dlhub._arrays.view import View
from dlhub._base.devices import Device
from dlhub._base.dtypes import STANDARD_DTYPES, DType, parse_dtype
from dlhub._base.errors import ExchangeError
from dlhub._cuda.streams import Stream

_DTYPES = {dtype: np.dtype(str(dtype)) for dtype in STANDARD_DTYPES} | {
    DType("float16"): np.dtype(np.float16),
    DType("bfloat16"): np.dtype(ml_dtypes.bfloat16),
}


class CupyAdapter(Adapter):
    name = "cupy"
    devices = ("cuda",)
    layout = "any"
    _route = _native.protocol_route()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, cupy.ndarray)

    def view(self, array: Any, stream: StreamSource) -> View:
        if view := _native.read(array, self._route):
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

    def wrap(self, view: View) -> Any:
        return cupy.from_dlpack(view._capsule(False))  # a bare capsule: dlhub has done the ordering

    def supports(self, dtype: DType) -> bool:
        return dtype in _DTYPES

    def current_stream(self, device: Device) -> Any:
        return cupy.cuda.get_current_stream(device.index)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Any:
        with cupy.cuda.Device(device.index):
            return cupy.empty(shape, _DTYPES[dtype])

    def copy(self, destination: View, source: View) -> None:
        with cupy.cuda.Device(source.device.index):
            cupy.copyto(self.wrap(destination), self.wrap(source))

    def _report(self) -> str:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            return (
                f"{cupy.__version__}; no device ({error}). Install NVIDIA's driver, and the extra "
                "for its CUDA: dlhub[cupy] for 12, dlhub[cupy13] for 13"
            )
        return f"{cupy.__version__}; {', '.join(f'cuda:{index}' for index in range(count))}"

    def _stream(self, device: Device) -> Stream:
        stream = self.current_stream(device)
        is_foreign = isinstance(stream, cupy.cuda.ExternalStream)  # its owner may destroy it
        return Stream(device, stream.ptr, None if is_foreign else stream)

    def _stream_handle(self, index: int) -> int:
        handle = int(cupy.cuda.get_current_stream(index).ptr)
        return 0 if handle == 1 else handle

    def _locate(self, thing: Any) -> tuple[str, Any] | None:
        return (f"cuda:{thing.id}", None) if isinstance(thing, cupy.cuda.Device) else None


ADAPTER = CupyAdapter()
