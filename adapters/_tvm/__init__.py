"""TVM tensors: `tvm_ffi.Tensor` and its subclass `tvm.runtime.Tensor`."""

import tvm_ffi

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.capabilities import NativeRoute, Reader, Receiver, Streams
from dlhub._arrays.framework import Framework
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.view import View
from dlhub._base.aliases import Array, Place, StreamLike
from dlhub._base.devices import DEVICE_TYPES, Device, decode_device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native
from dlhub._base.ffi import ffi
from dlhub._cuda.streams import Stream
from dlhub._kernels.program import TVM_ALIGNMENT
from dlhub.adapters import _private_apis
from dlhub.adapters._tvm._convention import TvmConvention

ffi()  # connects tvm_ffi to the native core
_ROUTE = _native.tvm_route(tvm_ffi.core.Tensor, vars(tvm_ffi.core), _private_apis.are_allowed())


class TvmAdapter(Adapter):
    """TVM's tensors, which hold any dtype in any layout."""

    name = "tvm"
    devices = DEVICE_TYPES
    layout = "any"
    alignment = 1

    def owns(self, cls: type) -> bool:
        return issubclass(cls, tvm_ffi.core.Tensor)

    def view(self, array: Array, stream: StreamSource) -> View:
        if view := _native.read(array, _ROUTE):
            return view
        if not (address := _native.dltensor_address(array)):
            raise ExchangeError("is a TVM tensor that holds nothing. Allocate it first")
        return _native.from_address(address, 0 if array.__chandle__() else Flag.BORROWED, array)

    def wrap(self, view: View) -> Array:
        return _native.wrap(_ROUTE, view)

    def supports(self, dtype: DType) -> bool:
        return True

    def current_stream(self, device: Device) -> StreamLike:
        return _native.get_env_stream(device.index)


class TvmReader(Reader):
    """The way out of TVM, which may only lend a tensor to a callback."""

    def is_borrowed(self, array: Array) -> bool:
        # XLA's memory goes too, although the tensor that describes it is owned.
        return not array.__chandle__() or _native.is_in_xla_call()


class TvmReceiver(Receiver):
    """The way into TVM, whose tensors are mostly wanted for kernels."""

    takes_results_as_they_lie = True

    def needs(self, contiguous: bool | None = None, align: int | None = None) -> Needs:
        """A tensor holds any layout, but by default gets one that every kernel can take."""
        layout = Layout.ANY if contiguous is False else Layout.ROW_MAJOR
        return Needs(layout, align or TVM_ALIGNMENT, writable=True)

    def deliver(self, view: View, place: Place = None) -> Array:
        return self.adapter.wrap(view)

    def locate(self, thing: object) -> tuple[str, Place] | None:
        if isinstance(thing, tvm_ffi.core.Device):
            return str(decode_device(thing.dlpack_device_type(), thing.index)), None
        return None


class TvmStreams(Streams):
    """tvm_ffi's current stream, which is the legacy one until someone sets it."""

    names_the_stream = lends_scratch = False

    def current(self, device: Device) -> Stream:
        return Stream.of(self.adapter.current_stream(device), device)  # its owner may destroy it


_ADAPTER = TvmAdapter()
FRAMEWORK = Framework(
    _ADAPTER,
    reader=TvmReader(_ADAPTER),
    receiver=TvmReceiver(_ADAPTER),
    streams=TvmStreams(_ADAPTER),
    route=NativeRoute(_ROUTE),
    convention=TvmConvention(),
    precedence=1,
    report=lambda: f"tvm_ffi {tvm_ffi.__version__}",
)
