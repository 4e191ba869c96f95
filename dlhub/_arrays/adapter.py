"""The one interface between the hub and a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import redescribe
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.protocols import read_protocols
from dlhub._base.devices import CUDA, Device, decode_device
from dlhub._base.dtypes import STANDARD_DTYPES, DType
from dlhub._base.errors import ExchangeError
from dlhub._cuda.streams import UNORDERED, Stream

if TYPE_CHECKING:
    from dlhub._arrays.view import View
    from dlhub.kernels._arguments import Invocation

StreamSource = Callable[[Device], int]

_LAYOUTS = {"any": Layout.ANY, "forward": Layout.FORWARD, "contiguous": Layout.ROW_MAJOR}


class Adapter(ABC):
    """A framework's spoke. Define `name`, `owns` and `wrap`; the other defaults are safe ones.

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
    def wrap(self, view: View) -> Any:
        """The framework's array over `view`'s memory."""

    def view(self, array: Any, stream: StreamSource) -> View:
        """Describe `array` without copying it, by default through the standard protocols.

        A framework with no `current_stream` makes CUDA values ready on `stream(device)`.
        """
        return read_protocols(array, lambda gpu: UNORDERED if self._stream(gpu) else stream(gpu))

    def supports(self, dtype: DType) -> bool:
        """Whether the framework has `dtype`. By default, those of the array API standard."""
        return dtype in STANDARD_DTYPES

    def current_stream(self, device: Device) -> Any:
        """The CUDA stream that the framework works on, or None if it can't be reached.

        It is a handle that stays valid for good, or an object with `__cuda_stream__`.
        """
        return None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Any:
        """A new row-major array on a CUDA device, or None to let dlhub allocate it."""
        return None

    def copy(self, destination: View, source: View) -> None:  # noqa: B027
        """Copy between views on one CUDA device, on the current stream, if the framework can.

        Both have the same shape and an integer dtype. Their strides may be negative or zero.
        """

    # What follows is private: the hub's side of the interface, and the built-in adapters' extras.

    _route: object = None  # the native way in and out, if there is one
    _precedence = 2  # outputs go to the first argument with the highest
    _padded = False  # whether types of under 8 bits take a byte each
    _immutable = False
    _names_the_stream = True  # whether its current stream may become a call's
    _pools_per_graph = False  # whether memory freed during a capture stays the graph's
    # For `_route`, if there is no stream to give: (array, index, stream) -> a capsule, or None.
    _export_on: Any = None

    def _report(self) -> str:
        """Its line in `python -m dlhub`: the version, and the devices that it really has."""
        return f"devices: {', '.join(self.devices)}"

    def _read(self, array: Any, stream: StreamSource) -> View | CopyOnlyArray:
        return self.view(array, stream)

    def _routes(self, cls: type) -> bool:
        """Whether `_route` may read arrays of this type."""
        return self._route is not None

    def _shares(self, dtype: DType) -> bool:
        """Whether `_route` may make arrays of this dtype."""
        return self.supports(dtype) and self._import_cost(dtype) is None

    def _stream_handle(self, index: int) -> int | None:
        """`current_stream` for `_route`."""
        stream = self._stream(decode_device(CUDA, index))
        return None if stream is None else stream.handle

    def _stream(self, device: Device) -> Stream | None:
        current = self.current_stream(device)
        return None if current is None else Stream.of(current, device, lasting=True)

    def _last_stream(self, device: Device) -> Stream | None:
        """A stream that follows what the framework has queued so far."""
        return self._stream(device)

    def _adopt(self, view: View, stream: int) -> Any:
        """With `_export_on`: an array from `empty` anew, so that it waits for `stream`."""
        raise NotImplementedError

    def _needs(self, contiguous: bool | None = None, align: int | None = None) -> Needs:
        return Needs(
            Layout.ROW_MAJOR if contiguous else _LAYOUTS[self.layout],
            max(align or 0, self.alignment or 0),
            writable=not self.keeps_readonly,
            padded=self._padded,
        )

    def _deliver(self, view: View, place: Any = None) -> Any:
        """`wrap`, on `place`, the framework's own device object, if there is one."""
        if not self.keeps_readonly:
            # Whoever asked has promised not to write; with the flag, a legacy export would copy.
            view = redescribe(view, flags=view._flags & ~Flag.READ_ONLY)
        return self.wrap(view)

    def _is_finished(self, array: Any, place: Any) -> bool:
        """Whether one of the framework's own arrays can be handed back as a conversion's result."""
        return self.owns(type(array))

    def _locate(self, thing: Any) -> tuple[str, Any] | None:
        """The device name and the place of one of the framework's arrays or device objects."""
        return None

    def _lacks(self, dtype: DType) -> ExchangeError:
        return ExchangeError(
            f"must have a dtype that {self.name} has, got {dtype}. "
            "Cast it, or view it as an integer type, in its own framework first"
        )

    def _narrowed(self, dtype: DType) -> DType | None:
        """What `narrow=True` may turn an unsupported dtype into."""
        return None

    def _import_cost(self, dtype: DType) -> Reason | None:
        """Why the framework can't share this dtype, although it has it."""
        return None

    def _pin(self, array: Any) -> None:  # noqa: B027
        """Forbid the framework to move memory that is being shared."""

    def _witness(self, array: Any) -> Any:
        """What a View keeps, to give `_mark_written` later."""
        return None

    def _mark_written(self, array: Any) -> None:  # noqa: B027
        """Tell the framework that a kernel wrote `array`."""

    def _is_traced(self, array: Any) -> bool:
        """Whether a call with this array is being differentiated or traced."""
        return False

    def _call_traced(self, kernel: Any, invocation: Invocation) -> Any:
        raise NotImplementedError

    def _bridge_traced(self, function: Any, arrays: list[Any]) -> list[Any]:
        """Call a `FlatFunction` function on arrays of which some are traced."""
        raise NotImplementedError

    def _differentiate(self, function: Any, arrays: list[Any], wanted: list[bool]) -> Any:
        """The results of a function from and to lists of arrays, and its pullback.

        That takes a gradient or None for each result, and gives those of the `wanted` arrays.
        """
        raise NotImplementedError

    def _recording(self, arrays: list[Any]) -> AbstractContextManager[list[Any]]:
        """Around a function of `arrays`: gives the hidden state that it starts from, as arrays."""
        return nullcontext([])

    def _replaying(
        self, function: Any, arrays: list[Any], state: list[Any]
    ) -> AbstractContextManager[None]:
        """Around an extra run of `function`, from a recorded state if any, that leaves no trace."""
        return nullcontext()
