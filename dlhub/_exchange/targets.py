"""Making sense of `to=` and `device=`."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from dlhub._arrays.adapter import Adapter
from dlhub._arrays.protocols import Capsule
from dlhub._arrays.reading import framework_of, read
from dlhub._arrays.registry import adapter_named, adapters_near
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.devices import Device
from dlhub._base.dtypes import DType, decode_dtype, scalar_of
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._cuda import driver


@dataclass(frozen=True)
class Target:
    adapter: Adapter
    device_name: str | None = None  # "cuda" with no index is whichever GPU the array is on
    place: Any = None  # the framework's own device object, where that says more

    @classmethod
    def like(cls, adapter: Adapter, array: Any) -> "Target":
        """`adapter`'s framework, on the same one of its host devices as `array`."""
        located = adapter._locate(array)
        return cls(adapter, place=located[1] if located else None)

    def device_for(self, current: Device) -> Device:
        devices = self.adapter.devices
        device = Device(self.device_name or current)
        if self.device_name == current.type:
            device = current
        if device.type not in devices:
            if self.device_name:
                raise ExchangeError(
                    f"can't go to {device}: {self.adapter.name} holds arrays on "
                    f"{' and '.join(devices)}. Choose another device or framework"
                )
            device = Device(next(iter(devices)))
        if device.type == "cuda" and device != current:
            driver.primary_context(device.index)
        return device

    def carrier(self, dtype: DType) -> DType:
        """The dtype in which the framework holds these elements, perhaps in other lanes."""
        byte_wide = decode_dtype(dtype.code, dtype.bits, max(8 // dtype.bits, 1))
        for candidate in (dtype, scalar_of(dtype), byte_wide):
            if self.adapter.supports(candidate):
                return candidate
        raise self.adapter._lacks(dtype)


def resolve_target(to: Any, device: Any = None) -> Target:
    located = None
    if isinstance(to, str):
        adapter = adapter_named(to)
    elif isinstance(to, ModuleType):
        adapter = adapter_named(to.__name__.partition(".")[0])
    else:
        adapter, located = _example(to)
    if device is not None:
        located = _locate(device)
    name, place = located or (None, None)
    return Target(adapter, name, place)


def _example(array: Any) -> tuple[Adapter, tuple[str, Any]]:
    adapter = framework_of(array)
    if adapter is None or (adapter.name == "dlpack" and not isinstance(array, View | Capsule)):
        raise ArgumentError(
            f"to must be a framework's name, its module or one of its arrays, got "
            f"{type_name(array)}. Pass a name such as 'torch', or register an adapter for it"
        )
    with naming_errors("to"):
        return adapter, adapter._locate(array) or (
            str(read(array, adapter, StreamScope()).device),
            None,
        )


def _locate(device: Any) -> tuple[str, Any]:
    if not isinstance(device, str | Device):
        for adapter in adapters_near(type(device)):
            if located := adapter._locate(device):
                return _locate(located[0])[0], located[1]
    parsed = Device(device)
    return str(parsed) if ":" in str(device) else parsed.type, None
