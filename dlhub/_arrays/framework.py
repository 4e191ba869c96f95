"""A framework as the hub uses it, and which one a View came from."""

from collections.abc import Callable

from dlhub._arrays.adapter import Adapter
from dlhub._arrays.capabilities import (
    CallingConvention,
    Differentiation,
    NativeRoute,
    Reader,
    Receiver,
    Reruns,
    Sharding,
    Streams,
    Tracing,
)
from dlhub._arrays.view import View
from dlhub._base.aliases import Array


class Framework:
    """An `Adapter` with its capabilities. One from `register_adapter` has only the defaults."""

    def __init__(
        self,
        adapter: Adapter,
        *,
        reader: Reader | None = None,
        receiver: Receiver | None = None,
        streams: Streams | None = None,
        route: NativeRoute | None = None,
        tracing: Tracing | None = None,
        differentiation: Differentiation | None = None,
        sharding: Sharding | None = None,
        reruns: Callable[[str], Reruns] | None = None,
        are_equal: Callable[[Array, Array], bool] | None = None,
        advice: Callable[[BaseException], str] | None = None,
        convention: CallingConvention | None = None,
        precedence: int = 2,
        has_arrays: bool = True,
        report: Callable[[], str] | None = None,
    ) -> None:
        self.adapter, self.name = adapter, adapter.name
        self.reader = reader or Reader(adapter)
        self.receiver = receiver or Receiver(adapter)
        self.streams = streams or Streams(adapter)
        self.route, self.convention = route, convention
        self.tracing, self.differentiation, self.sharding = tracing, differentiation, sharding
        # Makes the `Reruns` of one call, given the function's name.
        self.reruns = reruns
        # Compares two of its vectors of integers on their GPU.
        self.are_equal = are_equal
        # What to add to an error from one of its functions that was bridged, or "".
        self.advice = advice
        # Outputs go to the framework of the first argument with the highest.
        self.precedence = precedence
        # False for bare DLPack, which stands for capsules and for producers with no adapter.
        self.has_arrays = has_arrays
        # Its line in `python -m dlhub`: the version, and the devices that it really has.
        self.report = report or (lambda: f"devices: {', '.join(adapter.devices)}")

    def is_traced(self, array: Array) -> bool:
        return self.tracing is not None and self.tracing.is_traced(array)


def origin_of(view: View) -> Framework | None:
    """The framework whose memory it describes. That one's stream may still be computing it."""
    return view._framework


def mark_origin(view: View, framework: Framework | None) -> None:
    view._framework = framework


def mark_pooled(view: View, framework: Framework, array: Array) -> None:
    """Note that `view` describes `array`, which dlhub has just taken from the framework's pool."""
    view._framework, view._pool_array = framework, array


def pool_array(view: View, framework: Framework) -> Array:
    """The array that dlhub took from this framework's pool for `view`, or None."""
    return view._pool_array if view._framework is framework else None
