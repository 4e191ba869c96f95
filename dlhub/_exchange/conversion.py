"""One array's conversion: planned when it is made, carried out by `run`."""

from typing import Any

import numpy as np

from dlhub import _native
from dlhub._arrays.adapter import Adapter
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import redescribe, unfold_lanes
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import read
from dlhub._arrays.registry import adapter_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType, encode_dtype, scalar_of
from dlhub._base.errors import ExchangeError
from dlhub._base.options import Options
from dlhub._exchange.plan import ArrayPlan
from dlhub._exchange.report import Step
from dlhub._exchange.targets import Target


class Conversion:
    """Its refusals are worded to follow the array's name."""

    def __init__(
        self, array: Any, origin: Adapter, target: Target, options: Options, work: StreamScope
    ) -> None:
        self._array, self._origin, self._target, self._work = array, origin, target, work
        adapter = target.adapter
        work.involve(origin)
        work.aim_at(target.device_name)
        source = read(array, origin, work)
        device = target.device_for(source.device)
        self._managed = None
        if isinstance(source, View) and source._flags & Flag.MANAGED and device == CPU:
            self._managed, source = source, redescribe(source, device=CPU)

        at_home = origin is adapter and adapter._is_finished(array, target.place)
        needs = adapter._needs(options.contiguous, options.align)
        if options.readonly or at_home:
            needs = needs._replace(writable=False)
        self._narrowed = adapter._narrowed(scalar_of(source.dtype)) if options.narrow else None
        if self._narrowed:
            dtype = scalar_of(source.dtype)
        else:
            dtype = source.dtype if at_home else target.carrier(source.dtype)
        if adapter.alignment is None and options.align:
            # Asking for less than an element's alignment doesn't lower what the framework needs.
            needs = needs._replace(align=max(options.align, dtype.bits // 8))

        passage = self._passage = ArrayPlan(source, adapter.name, dtype, device, needs)
        if (
            at_home
            and isinstance(source, CopyOnlyArray)
            and not (options.contiguous or options.align)
        ):
            passage.reasons.remove(source.reason)
        if self._narrowed:
            cause = f"{dtype} is narrowed to {self._narrowed}"
            passage.reasons.append(Reason(cause, f"make it {self._narrowed} at its source"))
        if not at_home and (cost := adapter._import_cost(dtype)):
            passage.reasons.append(cost)
        if options.copy:
            passage.reasons.append(Reason("copy=True", "leave copy out"))
        if passage.reasons and options.copy is False:
            raise passage.refusal()
        self._stays = at_home and not passage.reasons

    def step(self, name: str) -> Step:
        return self._passage.step(name)

    def run(self) -> Any:
        if self._stays:
            if isinstance(self._passage.source, View):
                self._work.leave(self._passage.source)
            return self._array
        passage, work, adapter = self._passage, self._work, self._target.adapter
        source = passage.source
        if self._managed:
            self._managed._claim()
            work.read(self._managed)
            work.stream(self._managed.device).synchronize()
        if isinstance(source, CopyOnlyArray):
            view, must_copy = passage.elements(source.fetch()), False
            if view.device.type == "cuda":
                work.catch_up(self._origin, view.device)
        else:
            source._claim()
            view, must_copy = passage.elements(source), bool(passage.reasons)
        if self._narrowed:
            view, must_copy = narrowed_copy(view, self._narrowed, passage.needs, work), False
        if must_copy or view.device != passage.device or view._misfit(passage.needs):
            view = duplicate(view, passage.device, passage.needs, work, adapter)
        elif not passage.reasons and not isinstance(self._array, View):
            self._origin._pin(self._array)
        if not self._narrowed:
            view = passage.as_wanted(view)
        return deliver(view, self._target, work, is_fresh=bool(passage.reasons))


def deliver(view: View, target: Target, work: StreamScope, *, is_fresh: bool) -> Any:
    """The target's array over a view that fits it."""
    adapter = target.adapter
    if view.device.type == "cuda":
        is_its_own = is_fresh and view._adapter is adapter and view._source is not None
        if is_its_own and adapter._stream(view.device):
            return view._source
        view = work.lend(view, adapter)
    return adapter._deliver(view, target.place)


def narrowed_copy(view: View, dtype: DType, needs: Needs, work: StreamScope) -> View:
    numpy = adapter_named("numpy")
    if view.device != CPU:
        view = duplicate(view, CPU, Needs(), work)
    wide = numpy.wrap(unfold_lanes(view))
    if wide.dtype.kind in "iu" and wide.size:
        limits = np.iinfo(str(dtype))
        if wide.min() < limits.min or wide.max() > limits.max:
            raise ExchangeError(
                f"has {view.dtype} values that don't fit {dtype}, so narrow=True can't help. "
                "Enable the target's 64-bit types"
            )
    narrow = _native.allocate(wide.shape, encode_dtype(dtype), needs.align, False, False)
    np.copyto(numpy.wrap(narrow), wide, casting="unsafe")
    return narrow
