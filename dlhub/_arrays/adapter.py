"""The public interface between the hub and a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Literal, TypeVar

from dlhub._arrays.protocols import read_protocols
from dlhub._arrays.view import View
from dlhub._base.aliases import Array, StreamLike
from dlhub._base.devices import Device
from dlhub._base.dtypes import STANDARD_DTYPES, DType
from dlhub._cuda.streams import UNORDERED

StreamSource = Callable[[Device], int]

_Method = TypeVar("_Method", bound=Callable[..., object])


def _skippable(method: _Method) -> _Method:
    """Declares a default that need not be called: it does nothing, or what the native path does."""
    vars(method)["is_skippable"] = True
    return method


class Adapter(ABC):
    """What dlhub knows of a framework. Define `name`, `owns` and `wrap`; the rest have defaults.

    dlhub hands `wrap` only views that meet the attributes below, copying first where it must.
    """

    __module__ = "dlhub"

    name: str
    """What `to=` calls the framework."""
    devices: Collection[str] = ("cpu",)
    """The device types that it holds arrays on. An array on another moves to the first."""
    layout: Literal["any", "forward", "contiguous"] = "contiguous"
    """The strides that it takes: all, those that aren't negative, or row-major only."""
    alignment: int | None = None
    """The alignment that it needs, in bytes. None is the element's own."""
    keeps_readonly: bool = False
    """Whether read-only memory stays read-only in its arrays."""

    @abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether `cls` is one of the framework's array types."""

    @abstractmethod
    def wrap(self, view: View) -> Array:
        """The framework's array over `view`'s memory."""

    @_skippable
    def view(self, array: Array, stream: StreamSource) -> View:
        """Describe `array` without copying it, by default through the standard protocols.

        A framework with no `current_stream` makes CUDA values ready on `stream(device)`.
        """
        return read_protocols(
            array, lambda gpu: stream(gpu) if self.current_stream(gpu) is None else UNORDERED
        )

    def supports(self, dtype: DType) -> bool:
        """Whether the framework has `dtype`. By default, those of the array API standard."""
        return dtype in STANDARD_DTYPES

    @_skippable  # noqa: B027
    def mark_written(self, array: Array) -> None:
        """Learn that dlhub wrote `array`, to drop a cache or to count a version, say."""

    def current_stream(self, device: Device) -> StreamLike:
        """The CUDA stream that the framework works on, or None if it can't be reached.

        It is a handle that stays valid for good, or an object with `__cuda_stream__`.
        """
        return None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Array:
        """A new row-major array on a CUDA device, or None to let dlhub allocate it."""
        return None

    @_skippable  # noqa: B027
    def copy(self, destination: View, source: View) -> None:
        """Copy between views on one CUDA device, on the current stream, if the framework can.

        Both have the same shape and an integer dtype. Their strides may be negative or zero.
        """


def has_own_view(adapter: Adapter) -> bool:
    """Whether its `view` may do more than the standard protocols."""
    return not getattr(adapter.view, "is_skippable", False)


def minds_writes(adapter: Adapter) -> bool:
    """Whether its `mark_written` does anything."""
    return not getattr(adapter.mark_written, "is_skippable", False)


def can_copy(adapter: Adapter) -> bool:
    """Whether its `copy` does anything."""
    return not getattr(adapter.copy, "is_skippable", False)
