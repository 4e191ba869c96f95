"""Capsules, and producers that have no adapter of their own."""

from typing import Any

from dlhub._arrays.adapter import Adapter, StreamSource
from dlhub._arrays.copy_only import CopyOnlyArray
from dlhub._arrays.protocols import Capsule, as_ndarray, has_device_protocol, has_host_protocol
from dlhub._arrays.registry import adapter_named
from dlhub._arrays.view import View
from dlhub._base.devices import DEVICE_TYPES
from dlhub._base.dtypes import DType


class DLPackAdapter(Adapter):
    name = "dlpack"
    devices = DEVICE_TYPES
    layout = "any"
    alignment = 1
    keeps_readonly = True
    _precedence = 0

    def owns(self, cls: type) -> bool:
        return False  # it is what remains when no other adapter does

    def wrap(self, view: View) -> Any:
        return view._capsule(True)

    def supports(self, dtype: DType) -> bool:
        return True

    def _read(self, array: Any, stream: StreamSource) -> View | CopyOnlyArray:
        if isinstance(array, Capsule) or has_device_protocol(array):
            try:
                return self.view(array, stream)
            except BufferError:
                if not has_host_protocol(array):
                    raise
        # NumPy parses these protocols, and its adapter knows the layouts that DLPack lacks.
        return adapter_named("numpy")._read(as_ndarray(array), stream)


ADAPTER = DLPackAdapter()
