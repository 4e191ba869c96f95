"""Making sense of `to=` and `device=`."""

from dataclasses import dataclass
from types import ModuleType

from dlhub._arrays.framework import Framework
from dlhub._arrays.libraries import framework_for_example, framework_for_module
from dlhub._arrays.protocols import Capsule, is_array_like
from dlhub._arrays.reading import read
from dlhub._arrays.registry import framework_named, framework_of, frameworks_near
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.aliases import Array, DeviceLike, FrameworkLike, Place
from dlhub._base.devices import Device
from dlhub._base.dtypes import DType, decode_dtype, scalar_of
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._cuda import driver


@dataclass(frozen=True)
class Target:
    """Where arrays are wanted: a framework, and perhaps one of its devices."""

    framework: Framework
    device_name: str | None = None  # "cuda" with no index is whichever GPU the array is on
    place: Place = None  # the framework's own device object, where that says more

    @classmethod
    def like(cls, framework: Framework, array: Array) -> "Target":
        """`framework`, on the same one of its host devices as `array`."""
        located = framework.receiver.locate(array)
        return cls(framework, place=located[1] if located else None)

    def device_for(self, current: Device) -> Device:
        """Where an array that is now on `current` will be."""
        devices = self.framework.adapter.devices
        device = Device(self.device_name or current)
        if self.device_name == current.type:
            device = current
        if device.type not in devices:
            if self.device_name:
                raise ExchangeError(
                    f"can't go to {device}: {self.framework.name} holds arrays on "
                    f"{' and '.join(devices)}. Choose another device or framework"
                )
            device = Device(next(iter(devices)))
        if device.type == "cuda" and device != current:
            driver.primary_context(device.index)
        return device

    def held_dtype(self, dtype: DType) -> DType:
        """The dtype in which the framework holds these elements, perhaps in other lanes."""
        byte_wide = decode_dtype(dtype.code, dtype.bits, max(8 // dtype.bits, 1))
        for candidate in (dtype, scalar_of(dtype), byte_wide):
            if self.framework.adapter.supports(candidate):
                return candidate
        raise self.framework.receiver.lacks(dtype)


def resolve_target(to: FrameworkLike, device: DeviceLike = None) -> Target:
    """The target that a caller's `to=` and `device=` name."""
    located = None
    if isinstance(to, str):
        framework = framework_named(to)
    elif isinstance(to, ModuleType):
        framework = framework_for_module(to) or framework_named(to.__name__.partition(".")[0])
    else:
        framework, located = _example(to)
    if device is not None:
        located = _locate(device)
    name, place = located or (None, None)
    return Target(framework, name, place)


def _example(array: Array) -> tuple[Framework, tuple[str, Place]]:
    framework = framework_of(array)
    origin = framework
    if not (isinstance(array, View | Capsule) or (framework and framework.has_arrays)):
        framework = framework_for_example(array) if framework or is_array_like(array) else None
    if framework is None:
        raise ArgumentError(
            f"to must be a framework's name, its module or one of its arrays, got "
            f"{type_name(array)}. Pass a name such as 'torch', or register an adapter for it"
        )
    with naming_errors("to"), StreamScope() as scope:
        return framework, framework.receiver.locate(array) or (
            str(read(array, origin or framework_named("dlpack"), scope).device),
            None,
        )


def _locate(device: DeviceLike) -> tuple[str, Place]:
    if not isinstance(device, str | Device):
        for framework in frameworks_near(type(device)):
            if located := framework.receiver.locate(device):
                return _locate(located[0])[0], located[1]
    parsed = Device(device)
    return str(parsed) if ":" in str(device) else parsed.type, None
