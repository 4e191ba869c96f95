"""TVM tensors: `tvm_ffi.Tensor` and its subclass `tvm.runtime.Tensor`."""

from typing import Any

from dlhub import _native
from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.view import View
from dlhub._base.devices import DEVICE_TYPES, Device, decode_device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError
from dlhub._base.ffi import ffi
from dlhub._cuda.streams import Stream
from dlhub.kernels._program import TVM_ALIGNMENT

tvm_ffi = ffi()


class TvmAdapter(Adapter):
    name = "tvm"
    devices = DEVICE_TYPES
    layout = "any"
    alignment = 1
    _precedence = 1
    _names_the_stream = False
    _route = _native.tvm_route()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, tvm_ffi.core.Tensor)

    def view(self, array: Any, stream: StreamSource) -> View:
        if view := _native.read(array, self._route):
            return view
        if not (address := _native.dltensor_address(array)):
            raise ExchangeError("is a TVM tensor that holds nothing. Allocate it first")
        return _native.from_address(address, 0 if array.__chandle__() else Flag.BORROWED, array)

    def wrap(self, view: View) -> Any:
        return _native.wrap(self._route, view)

    def supports(self, dtype: DType) -> bool:
        return True

    def current_stream(self, device: Device) -> Any:
        return _native.get_env_stream(device.index)

    def _report(self) -> str:
        return f"tvm_ffi {tvm_ffi.__version__}"

    def _stream(self, device: Device) -> Stream:
        return Stream.of(self.current_stream(device), device)  # its owner may destroy it

    def _needs(self, contiguous: bool | None = None, align: int | None = None) -> Needs:
        """A tensor holds any layout, but by default gets one that every kernel can take."""
        layout = Layout.ANY if contiguous is False else Layout.ROW_MAJOR
        return Needs(layout, align or TVM_ALIGNMENT, writable=True)

    def _deliver(self, view: View, place: Any = None) -> Any:
        return self.wrap(view)

    def _locate(self, thing: Any) -> tuple[str, Any] | None:
        if isinstance(thing, tvm_ffi.core.Device):
            return str(decode_device(thing.dlpack_device_type(), thing.index)), None
        return None


ADAPTER = TvmAdapter()
