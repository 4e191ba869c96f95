"""The streams of one operation: which it runs on, what it waits for, and what waits for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from dlhub._arrays.framework import Framework, mark_origin, origin_of, pool_array
from dlhub._arrays.view import View, mark_ready_on, owner_of, ready_stream, redescribe
from dlhub._base.devices import Device
from dlhub._base.errors import ArgumentError, ExchangeError
from dlhub._base.extension import _native
from dlhub._cuda import driver, releases
from dlhub._cuda.releases import Lease
from dlhub._cuda.streams import LEGACY, Stream, check_device, checked_handle


class StreamScope:
    """The stream that one operation runs on, for each GPU, and its order among the others.

    A context manager, which does nothing until it is given a CUDA array.
    It runs on `requested`, else on tvm_ffi's stream if it `launches` a kernel and one is set, else
    on the current stream of the first of `frameworks` that has one, else on the legacy stream. A
    framework's stream that is being captured goes before those that aren't.
    """

    def __init__(
        self,
        requested: object = None,
        frameworks: Iterable[Framework] = (),
        *,
        launches: bool = False,
    ) -> None:
        if requested is not None:
            checked_handle(requested)
        self._requested, self._frameworks, self._launches = requested, list(frameworks), launches
        self._involved: list[Framework] = []
        self._destination: Device | None = None
        self._streams: dict[Device, Stream] = {}
        self._capturing: set[Stream] = set()
        self._joins: set[tuple[Stream, Stream]] = set()  # (a framework's stream, ours)
        self._used: list[View] = []  # not freed before the joins
        self._held: dict[Stream, list[object]] = {}
        self._awaited: set[Stream] = set()  # by the host, at the end
        self._outer_context: int | None = None

    def __enter__(self) -> StreamScope:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outer_context is None:
            return
        with contextlib.ExitStack() as each:  # one that fails must not skip the rest
            each.callback(driver.return_to, self._outer_context)  # XLA leaves its own current
            for theirs, ours in self._joins:
                each.callback(theirs.wait_for, ours)
            for ours, kept in self._held.items():
                each.callback(ours.hold, kept)
            for ours in self._awaited:
                each.callback(ours.synchronize)
        self._held, self._used, self._awaited = {}, [], set()

    def involve(self, framework: Framework) -> None:
        """Note a framework whose stream is chosen only if it is being captured."""
        self._involved.append(framework)

    def aim_at(self, device_name: str | None) -> None:
        """Between two GPUs, the requested stream is the destination's."""
        if device_name and device_name.startswith("cuda:"):
            self._destination = Device(device_name)

    def stream(self, device: Device) -> Stream:
        if device not in self._streams:
            if self._outer_context is None:
                self._outer_context = driver.current_context()
            stream = self._streams[device] = self._choose(device)
            _native.raise_device_fault(device.index)
            if stream not in self._capturing:
                releases.collect()
        return self._streams[device]

    def _choose(self, device: Device) -> Stream:
        driver.primary_context(device.index)
        frameworks = dict.fromkeys(self._frameworks + self._involved)
        current = {
            framework: stream
            for framework in frameworks
            if (stream := framework.streams.current(device))
        }
        capturing = [stream for stream in current.values() if _is_captured(stream)]
        offered = [
            current[framework]
            for framework in self._frameworks
            if framework in current and (framework.streams.names_the_stream or not self._launches)
        ]
        chosen = self._named(device) or next(iter(capturing + offered), Stream(device, LEGACY))
        if _is_captured(chosen):
            self._capturing.add(chosen)
        elif capturing or chosen.is_capturing():
            raise _outside_the_capture()
        # A framework may vouch for the life of a stream that came as a bare handle.
        return next((s for s in current.values() if s == chosen and s.is_lasting), chosen)

    def _named(self, device: Device) -> Stream | None:
        if self._requested is not None and self._destination in (None, device):
            stream = Stream.of(self._requested, device)
            check_device(stream)
            return stream
        handle = _native.get_env_stream(device.index) if self._launches else 0
        return Stream(device, handle) if handle else None

    def synchronize(self, device: Device) -> None:
        """Wait on the host, and let go of what was held for the GPU, so that XLA may donate it."""
        stream = self.stream(device)
        stream.synchronize()
        _native.raise_device_fault(device.index)
        if not self._launches:  # a kernel has yet to use its arguments
            self._held.pop(stream, None)
        releases.collect()

    def scratch_pool(self, device: Device) -> Framework | None:
        """The first of the arguments' frameworks that can lend memory on the operation's stream."""
        ours = self.stream(device)
        for framework in self._frameworks:
            streams = framework.streams
            is_safe = streams.pools_per_graph or ours not in self._capturing
            if streams.lends_scratch and is_safe and streams.current(device) == ours:
                return framework
        return None

    def is_capturing(self, device: Device) -> bool:
        return self.stream(device) in self._capturing

    def refuse_capture(self, device: Device, problem: str) -> None:
        if self.is_capturing(device):
            raise ExchangeError(
                f"{problem}, which can't be captured in a CUDA graph. "
                "Make it a contiguous torch or CuPy array on the device before the capture"
            )

    def can_hand_to(self, framework: Framework, device: Device) -> bool:
        """Whether what the framework queues can be put in this operation's order."""
        theirs = framework.streams.current(device)
        return theirs is not None and _is_captured(theirs) == self.is_capturing(device)

    def producer_stream(self, device: Device) -> int:
        """The stream to give the `__dlpack__` of a producer whose own can't be reached."""
        self.refuse_capture(device, "comes from a framework whose stream can't be reached")
        return self.stream(device).handle or 1

    def read(self, view: View, device: Device | None = None) -> None:
        """Run after `view`'s values are ready."""
        ours = self.stream(device or view.device)
        for theirs in self._beside(ours, _streams_of(view)):
            if (theirs, ours) not in self._joins:
                ours.wait_for(theirs)

    def leave(self, view: View) -> None:
        """An array that stays in its framework must still be ready on a requested stream."""
        if self._requested is not None and view.device.type == "cuda":
            self.read(view)

    def use(self, view: View, device: Device | None = None) -> None:
        """Run after `view`'s values are ready, and before its memory is used again."""
        ours = self.stream(device or view.device)
        if view.device.type == "cuda":
            self.read(view, device)
            self._used.append(view)
            self._joins.update((theirs, ours) for theirs in self._beside(ours, _streams_of(view)))
            home = _home_stream(view)
            if home is None and ours not in self._capturing and _has_unreachable_user(view):
                self._awaited.add(ours)
            # A lease can't wait for a stream that may be gone when it ends.
            if home and (home.is_lasting or not isinstance(owner_of(view), Lease)):
                return
        if ours not in self._capturing:  # a graph's arguments are its owner's to keep
            self._held.setdefault(ours, []).append(view)

    def catch_up(self, framework: Framework, device: Device) -> None:
        """Run after what the framework has queued since `use`, such as reusing freed memory."""
        ours = self.stream(device)
        for theirs in self._beside(ours, [framework.streams.current(device)]):
            ours.wait_for(theirs)
            self._joins.add((theirs, ours))

    @contextlib.contextmanager
    def handed_to(self, framework: Framework, device: Device) -> Iterator[None]:
        """What the framework queues within runs in this operation's order."""
        ours = self.stream(device)
        for theirs in self._beside(ours, [framework.streams.current(device)]):
            theirs.wait_for(ours)
        try:
            yield
        finally:
            self.catch_up(framework, device)

    def lend(self, view: View, consumer: Framework | None) -> View:
        """`view`, ready on this operation's stream, for a consumer that keeps it past the call."""
        device = view.device
        self.read(view)
        ours = self.stream(device)
        owner = owner_of(view)
        lease = owner if isinstance(owner, Lease) else Lease(owner)
        lease.cover(ours)
        if consumer is not None and consumer.has_arrays:
            if (theirs := consumer.streams.current(device)) is None:
                self.refuse_capture(device, f"would go to {consumer.name}")
            elif theirs != ours and self._beside(ours, [theirs]):
                theirs.wait_for(ours)
            lease.cover_user(consumer.streams.last, device)
            if not consumer.streams.names_the_stream:
                lease.cover(Stream(device, LEGACY))
            # A third party's arrays may keep the view itself.
            if consumer.route is None or consumer.route.readers is not None:
                ours = ours.for_later()
        lent = redescribe(view, owner=lease)
        mark_origin(lent, None)
        mark_ready_on(lent, ours)
        return lent

    def _beside(self, ours: Stream, streams: Iterable[Stream | None]) -> list[Stream]:
        """Those to order against. A graph can't depend on work that isn't being captured."""
        others = [stream for stream in dict.fromkeys(streams) if stream and stream != ours]
        captured = list(filter(_is_captured, others))
        if ours in self._capturing:
            return captured
        if captured:
            raise _outside_the_capture()
        return others


def _is_captured(stream: Stream) -> bool:
    return stream.handle != LEGACY and stream.is_capturing()


def _outside_the_capture() -> ArgumentError:
    return ArgumentError(
        "stream must be part of the CUDA graph that is being captured, got one outside it. Pass "
        "the capturing stream as stream=, or do this before the capture"
    )


def _home_stream(view: View) -> Stream | None:
    origin = origin_of(view)
    return None if origin is None else origin.streams.current(view.device)


def _has_unreachable_user(view: View) -> bool:
    """Whether a producer with no current stream may go on to use `view` on one of its own.

    DLPack can't make that stream wait, so only the host can. A bare capsule's is the legacy stream,
    and a CUDA array interface names its own.
    """
    origin, ready = origin_of(view), ready_stream(view)
    if origin is None or origin.reader.immutable or pool_array(view, origin) is not None:
        return False
    return origin.has_arrays or (ready is not None and ready.keeper is None)


def _streams_of(view: View) -> list[Stream | None]:
    """Where `view`'s values may still be being computed."""
    streams = [ready_stream(view), _home_stream(view)]
    return streams if any(streams) else [Stream(view.device, LEGACY)]
