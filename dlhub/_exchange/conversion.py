"""One array's conversion: planned when it is made, carried out by `run`."""

import numpy as np

from dlhub import _native
from dlhub._arrays.copy_only import Reason
from dlhub._arrays.framework import Framework, pool_array
from dlhub._arrays.layouts import unfold_lanes
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import read
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, claim, has_flag, redescribe
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType, encode_dtype, scalar_of
from dlhub._base.errors import ExchangeError
from dlhub._base.options import Options
from dlhub._exchange.plan import ArrayPlan
from dlhub._exchange.staging import CallerArray
from dlhub._exchange.targets import Target


class Conversion:
    """One array's way to a target. Its refusals are worded to follow the array's name."""

    def __init__(
        self, array: Array, origin: Framework, target: Target, options: Options, scope: StreamScope
    ) -> None:
        self._target, self._scope = target, scope
        framework, receiver = target.framework, target.framework.receiver
        scope.involve(origin)
        scope.aim_at(target.device_name)
        source = read(array, origin, scope)
        device = target.device_for(source.device)
        self._managed = None
        if isinstance(source, View) and has_flag(source, Flag.MANAGED) and device == CPU:
            self._managed, source = source, redescribe(source, device=CPU)
        self._given = CallerArray(array, origin, source)

        at_home = self._at_home = origin is framework and receiver.is_finished(array, target.place)
        self._narrowed = receiver.narrowed(scalar_of(source.dtype)) if options.narrow else None
        if self._narrowed:
            dtype = scalar_of(source.dtype)
        else:
            dtype = source.dtype if at_home else target.held_dtype(source.dtype)
        self.plan = ArrayPlan(
            source,
            framework.name,
            dtype,
            device,
            self._needs(dtype, options),
            self._own_reasons(dtype, options),
            needs_a_view=not at_home or bool(options.contiguous or options.align),
        )
        if self.plan.copies and options.copy is False:
            raise self.plan.refusal()

    def _needs(self, dtype: DType, options: Options) -> Needs:
        framework = self._target.framework
        needs = framework.receiver.needs(options.contiguous, options.align)
        if options.readonly or self._at_home:
            needs = needs._replace(writable=False)
        if framework.adapter.alignment is None and options.align:
            # Asking for less than an element's alignment doesn't lower what the framework needs.
            needs = needs._replace(align=max(options.align, dtype.bits // 8))
        return needs

    def _own_reasons(self, dtype: DType, options: Options) -> list[Reason]:
        reasons = []
        if self._narrowed:
            cause = f"{dtype} is narrowed to {self._narrowed}"
            reasons.append(Reason(cause, f"make it {self._narrowed} at its source"))
        if not self._at_home and (cost := self._target.framework.receiver.import_cost(dtype)):
            reasons.append(cost)
        if options.copy:
            reasons.append(Reason("copy=True", "leave copy out"))
        return reasons

    def run(self) -> Array:
        """The target's array."""
        given, plan, scope = self._given, self.plan, self._scope
        if self._at_home and not plan.copies:
            if isinstance(given.source, View):
                scope.leave(given.source)
            return given.array
        if self._managed:
            claim(self._managed)
            scope.read(self._managed)
            scope.stream(self._managed.device).synchronize()
        if isinstance(given.source, View):
            claim(given.source)
        values = given.values(scope)
        view, is_fresh = plan.elements(values), values is not given.source
        if self._narrowed:
            view, is_fresh = narrowed_copy(view, self._narrowed, plan.needs, scope), True
        if plan.must_copy(view, is_fresh=is_fresh):
            view = duplicate(view, plan.device, plan.needs, scope, self._target.framework)
        elif not plan.copies and not isinstance(given.array, View):
            given.framework.reader.pin(given.array)
        if not self._narrowed:
            view = plan.as_wanted(view)
        return deliver(view, self._target, scope, is_fresh=plan.copies)


def deliver(view: View, target: Target, scope: StreamScope, *, is_fresh: bool) -> Array:
    """The target's array over a view that fits it."""
    framework = target.framework
    if view.device.type == "cuda":
        its_own = pool_array(view, framework) if is_fresh else None
        if its_own is not None and framework.streams.current(view.device):
            return its_own
        view = scope.lend(view, framework)
    return framework.receiver.deliver(view, target.place)


def narrowed_copy(view: View, dtype: DType, needs: Needs, scope: StreamScope) -> View:
    """A host copy of 64-bit values as `dtype`. An integer that doesn't fit is refused."""
    numpy = framework_named("numpy")
    if view.device != CPU:
        view = duplicate(view, CPU, Needs(), scope)
    wide = numpy.adapter.wrap(unfold_lanes(view))
    if wide.dtype.kind in "iu" and wide.size:
        limits = np.iinfo(str(dtype))
        if wide.min() < limits.min or wide.max() > limits.max:
            raise ExchangeError(
                f"has {view.dtype} values that don't fit {dtype}, so narrow=True can't help. "
                "Enable the target's 64-bit types"
            )
    narrow = _native.allocate(wide.shape, encode_dtype(dtype), needs.align, False, False)
    np.copyto(numpy.adapter.wrap(narrow), wide, casting="unsafe")
    return narrow
