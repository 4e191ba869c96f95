"""What a built-in adapter may add to the public `Adapter`, as one small object for each concern.

`Reader`, `Receiver` and `Streams` have defaults that need only the adapter. A framework that lacks
one of the others has None in its place.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from dlhub._arrays.adapter import Adapter, StreamSource, minds_writes
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.view import View, without_flag
from dlhub._base.aliases import Argument, Array, Nested, Place, Result
from dlhub._base.devices import CUDA, Device, decode_device
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native
from dlhub._cuda.streams import Stream

ArrayFunction: TypeAlias = Callable[[list[Array]], list[Array]]
Opaque: TypeAlias = Any
"""An object of a later layer that only passes through, such as a kernel."""

_LAYOUTS = {"any": Layout.ANY, "forward": Layout.FORWARD, "contiguous": Layout.ROW_MAJOR}


class Reader:
    """The way out of a framework: describing its arrays, and telling it what became of them."""

    immutable = False
    """Whether its arrays never change."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    def read(self, array: Array, stream: StreamSource) -> View | CopyOnlyArray:
        return self.adapter.view(array, stream)

    def widened(
        self, array: Array, source: View | CopyOnlyArray, dtype: DType, stream: StreamSource
    ) -> CopyOnlyArray | None:
        """`array` as `dtype`, if those are wider integers than the framework can hold."""
        return None

    def is_borrowed(self, array: Array) -> bool:
        """Whether the array's memory goes when the callback that received it returns."""
        return False

    def may_be_saved(self, array: Array) -> bool:
        """Whether the framework's autograd may be keeping the array's present values."""
        return False

    def may_be_freed(self, array: Array) -> bool:
        """Whether the framework is likely to free the array's memory and allocate it again."""
        return False

    def pin(self, array: Array) -> None:
        """Forbid the framework to move memory that is being shared."""

    def write_alias(self, array: Array) -> Array:
        """What a View keeps to give `mark_written` later, or None."""
        return array if minds_writes(self.adapter) else None

    def mark_written(self, array: Array) -> None:
        """Tell the framework that something else wrote `array`."""
        self.adapter.mark_written(array)


class Receiver:
    """The way into a framework: what it needs of an array, and making one of its own."""

    padded = False
    """Whether types of under 8 bits take a byte each."""
    takes_results_as_they_lie = False
    """Whether a function's own result is handed on in any layout, whatever `needs` prefers."""
    copies_on_import = False
    """Whether `deliver` itself copies host memory."""
    loose_bools = False
    """Whether it takes any byte but 0 for true."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    def needs(self, contiguous: bool | None = None, align: int | None = None) -> Needs:
        adapter = self.adapter
        return Needs(
            Layout.ROW_MAJOR if contiguous else _LAYOUTS[adapter.layout],
            max(align or 0, adapter.alignment or 0),
            writable=not adapter.keeps_readonly,
            padded=self.padded,
            loose_bools=self.loose_bools,
        )

    def deliver(self, view: View, place: Place = None) -> Array:
        """`Adapter.wrap`, on `place` if there is one."""
        if view.readonly and not self.adapter.keeps_readonly:
            # Whoever asked has promised not to write; with the flag, a legacy export would copy.
            view = without_flag(view, Flag.READ_ONLY)
        return self.adapter.wrap(view)

    def share(self, view: View, place: Place = None) -> Array:
        """`deliver`, for CUDA memory that another array still shows."""
        return self.deliver(view, place)

    def is_finished(self, array: Array, place: Place) -> bool:
        """Whether one of the framework's own arrays can be handed back as a conversion's result."""
        return self.adapter.owns(type(array))

    def locate(self, thing: object) -> tuple[str, Place] | None:
        """The device name and the place of one of the framework's arrays or device objects."""
        return None

    def lacks(self, dtype: DType) -> ExchangeError:
        """The refusal of a dtype that the framework doesn't support."""
        return ExchangeError(
            f"must have a dtype that {self.adapter.name} has, got {dtype}. "
            "Cast it, or view it as an integer type, in its own framework first"
        )

    def narrowed(self, dtype: DType) -> DType | None:
        """What `narrow=True` may turn an unsupported dtype into."""
        return None

    def import_cost(self, dtype: DType) -> Reason | None:
        """Why the framework can't share this dtype, although it has it."""
        return None


class Streams:
    """A framework's CUDA streams, and how its memory pool treats them."""

    names_the_stream = True
    """Whether its current stream may become a call's."""
    lends_scratch = True
    """Whether its pool orders the reuse of memory on its stream, so that a call may borrow some."""
    pools_per_graph = False
    """Whether memory that is freed during a capture stays the graph's."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    def current(self, device: Device) -> Stream | None:
        """The stream that it works on, or None if that can't be reached."""
        current = self.adapter.current_stream(device)
        return None if current is None else Stream.of(current, device, lasting=True)

    def current_handle(self, index: int) -> int | None:
        """`current`, for the native path."""
        stream = self.current(decode_device(CUDA, index))
        return None if stream is None else stream.handle

    def last(self, device: Device) -> Stream | None:
        """A stream that follows what the framework has queued so far."""
        return self.current(device)


@dataclass(frozen=True)
class NativeRoute:
    """A framework's way through the native path: a C++ `Route`, and where it applies."""

    handle: object
    reads: Callable[[type], bool] = lambda cls: True
    """Whether it may read one of the framework's array types."""
    makes: Callable[[DType], bool] | None = None
    """Whether it may make arrays of a dtype. By default, any that the framework shares."""
    export_on: Callable[[Array, int, int], object] | None = None
    """With no stream to give: `(array, index, stream)` gives a capsule that is ready, or None."""
    adopt: Callable[[View, int], Array] | None = None
    """With `export_on`: an array from `Adapter.empty` anew, so that it waits for a stream."""
    obstacle: str = ""
    """Why its arrays take the framework's slower, public interfaces, if they do."""
    readers: dict[type, Callable[[Array], object]] | None = None
    """Only of `through_dlpack`: what describes each type that DLPack alone doesn't."""

    @classmethod
    def through_dlpack(
        cls,
        makes: Callable[[DType], bool] | None = None,
        importer: Callable[[View], Array] | None = None,
    ) -> "NativeRoute":
        """The way of a library with no C++ of its own. It reads a type once the plan has."""
        readers: dict[type, Callable[[Array], object]] = {}
        return cls(
            _native.producer_route(readers, importer), lambda _: False, makes, readers=readers
        )


class Tracing(Protocol):
    """How a framework that traces or differentiates takes over a call with its arrays."""

    def is_traced(self, array: Array) -> bool:
        """Whether a call with this array is being differentiated or traced."""

    def is_staging(self) -> bool:
        """Whether it is recording a program in which even arrays that aren't traced take part."""

    def call_kernel(self, kernel: Opaque, invocation: Opaque) -> Result:
        """Make a `Kernel`'s `Invocation`, of which some arrays are traced."""

    def call_bridged(self, function: Opaque, arrays: list[Array]) -> list[Array]:
        """Call another framework's `FlatFunction` on arrays of which some are traced."""

    def vmap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function`, mapped over the first axis of every array in its arguments."""

    def zeros_like(self, array: Array) -> Array:
        """Zeros of the type of an array, which may be traced, and on its device."""

    def autocast(self, arrays: list[Array]) -> list[Array]:
        """Arrays that must share a dtype, cast to one if the framework's mixed precision is on."""


class Sharding(Protocol):
    """How a framework whose arrays may be spread over devices takes over a call with them."""

    def is_sharded(self, array: Array) -> bool:
        """Whether one of its arrays, which nothing traces, is on a mesh of devices."""

    def plan_call(self, kernel: Opaque, invocation: Opaque) -> Opaque:
        """A `Kernel`'s `Invocation`, ready to `run` or to `explain`."""

    def beside(self, results: Nested, array: Array) -> Nested:
        """Results that were computed in one place, put where they combine with `array`."""


class Precompiled(Protocol):
    """A quick way to differentiate one function, which keeps code from call to call."""

    def __call__(
        self, arguments: Nested, moving: list[Array]
    ) -> tuple[Opaque, list[Array], ArrayFunction] | None:
        """The `ResultTemplate`, the results, and the pullback to the `moving` arrays.

        `arguments` is `(args, kwargs)`, which hold those arrays. None declines the call.
        """


class Differentiation(Protocol):
    """How a framework differentiates one of its own functions for another."""

    def differentiate(
        self, function: ArrayFunction, arrays: list[Array], wanted: list[bool]
    ) -> tuple[list[Array], ArrayFunction]:
        """The function's results, and its pullback.

        That takes a gradient or None for each result, and gives those of the `wanted` arrays.
        """

    def precompiled(self, name: str, function: Callable[..., Result]) -> Precompiled | None:
        """A quicker way, if the user has had the framework compile `function`."""


class Reruns(Protocol):
    """The runs of one traced call of a function that has hidden state, such as a seed or a buffer.

    A state is a list of arrays, of which the first isn't all 0.
    """

    @property
    def has_effects(self) -> bool:
        """Whether it was seen to draw random numbers, or to write an array that it wasn't given."""

    def expect_replay(self) -> None:
        """Have the states that are recorded from now on say enough for `replaying`."""

    def try_out(
        self, function: ArrayFunction, arrays: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """`record`, for sample values. It leaves no trace."""

    def record(
        self, function: ArrayFunction, arrays: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The function's results, and the state that it started from."""

    def replaying(
        self, function: ArrayFunction, state: list[Array]
    ) -> AbstractContextManager[ArrayFunction]:
        """Gives a function that repeats a recorded run, and leaves no trace after the block.

        It raises if it knows that it can't.
        """


class CallingConvention(Protocol):
    """How values and errors cross between Python and a framework's compiled functions."""

    def unpack_argument(self, value: Argument) -> Argument:
        """A callback's argument, with the framework's containers as Python's."""

    def unpack_result(self, value: Result, tensor: Callable[[Array], Array]) -> Result:
        """A function's result, with `tensor` applied to its arrays in Python's containers."""

    def send_error(self, error: BaseException) -> None:
        """Have an error that leaves a callback raised, as itself, in the compiled code's caller."""

    def forget_error(self) -> None:
        """Let go of the last error that this thread sent."""
