"""Capsules, and producers that have no adapter of their own."""

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.capabilities import NativeRoute, Reader
from dlhub._arrays.copy_only import CopyOnlyArray
from dlhub._arrays.framework import Framework
from dlhub._arrays.protocols import Capsule, as_ndarray, has_device_protocol, has_host_protocol
from dlhub._arrays.quirks import quirks_of
from dlhub._arrays.registry import framework_named
from dlhub._arrays.view import View, to_capsule
from dlhub._base.aliases import Array
from dlhub._base.devices import DEVICE_TYPES
from dlhub._base.dtypes import DType
from dlhub.adapters._tables import is_bit_packed, read_values


class DLPackAdapter(Adapter):
    """Bare DLPack, whose arrays are capsules."""

    name = "dlpack"
    devices = DEVICE_TYPES
    layout = "any"
    alignment = 1
    keeps_readonly = True

    def owns(self, cls: type) -> bool:
        return False  # it is what remains when no other adapter does

    def wrap(self, view: View) -> Array:
        return to_capsule(view, versioned=True)

    def supports(self, dtype: DType) -> bool:
        return True


class DLPackReader(Reader):
    """Reads a producer by the first of its protocols that works."""

    def read(self, array: Array, stream: StreamSource) -> View | CopyOnlyArray:
        if is_bit_packed(array):
            return read_values(array, stream)
        if quirks_of(type(array)):  # a buffer would get round their refusals
            return self.adapter.view(array, stream)
        if isinstance(array, Capsule) or has_device_protocol(array):
            try:
                return self.adapter.view(array, stream)
            except BufferError:
                if not has_host_protocol(array):
                    raise
        elif not has_host_protocol(array):
            return read_values(array, stream)
        # NumPy parses these protocols, and its adapter knows the layouts that DLPack lacks.
        return framework_named("numpy").reader.read(as_ndarray(array), stream)


_ADAPTER = DLPackAdapter()
FRAMEWORK = Framework(
    _ADAPTER,
    reader=DLPackReader(_ADAPTER),
    route=NativeRoute.through_dlpack(),
    precedence=0,
    has_arrays=False,
)
