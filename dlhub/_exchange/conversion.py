"""One array's conversion: planned when it is made, carried out by `run`."""

from dlhub._arrays.casts import CAST_FAILS, NARROWING_FAILS, cast_copy, check_cast, kind_of
from dlhub._arrays.copy_only import Reason
from dlhub._arrays.framework import Framework, pool_array
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import read
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, claim, has_flag, redescribe
from dlhub._base import copy_log
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType, scalar_of
from dlhub._base.options import Options
from dlhub._exchange.plan import ArrayPlan, record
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
        self.given = CallerArray(array, origin, source)

        is_own = origin is framework or not origin.has_arrays  # a library may be unregistered
        at_home = self._at_home = is_own and receiver.is_finished(array, target.place)
        cast = requested_cast(source.dtype, options)
        wide = cast or scalar_of(source.dtype)
        self._narrowed = receiver.narrowed(wide) if options.narrow else None
        cast = self._narrowed or cast
        if cast == scalar_of(source.dtype):  # widened, only to be narrowed again
            cast = self._narrowed = None
        dtype = source.dtype if at_home and not cast else target.held_dtype(cast or source.dtype)
        self.plan = ArrayPlan(
            source,
            framework.name,
            dtype,
            device,
            needs_of(framework, dtype, options, at_home=at_home),
            self._own_reasons(dtype, cast, options),
            cast,
            needs_a_view=not at_home or bool(options.contiguous or options.align),
        )
        if self.plan.copies and options.copy is False:
            raise self.plan.refusal()

    def _own_reasons(self, dtype: DType, cast: DType | None, options: Options) -> list[Reason]:
        reasons = []
        if cast:
            how = "narrowed" if self._narrowed else "cast"
            cause = f"{scalar_of(self.given.source.dtype)} is {how} to {cast}"
            reasons.append(Reason(cause, f"make it {cast} at its source"))
        if not self._at_home and (cost := self._target.framework.receiver.import_cost(dtype)):
            reasons.append(cost)
        if options.copy:
            reasons.append(Reason("copy=True", "leave copy out"))
        return reasons

    def run(self, name: str = "x") -> Array:
        """The target's array. A profile knows it by `name`."""
        given, plan, scope = self.given, self.plan, self._scope
        if copy_log.listeners:
            record(plan.step(name))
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
        framework = self._target.framework
        is_fresh |= framework.receiver.copies_on_import and plan.device == CPU
        if plan.cast:
            remedy = NARROWING_FAILS if self._narrowed else CAST_FAILS
            view = cast_copy(view, plan.cast, plan.device, plan.needs, scope, framework, remedy)
        elif plan.must_copy(view, is_fresh=is_fresh):
            view = duplicate(view, plan.device, plan.needs, scope, framework)
        elif not plan.copies and not isinstance(given.array, View):
            given.framework.reader.pin(given.array)
        return deliver(plan.as_wanted(view), self._target, scope, is_fresh=plan.copies)


def deliver(view: View, target: Target, scope: StreamScope, *, is_fresh: bool) -> Array:
    """The target's array over a view that fits it."""
    framework = target.framework
    if view.device.type == "cuda":
        its_own = pool_array(view, framework) if is_fresh else None
        if its_own is not None and framework.streams.current(view.device):
            return its_own
        view = scope.lend(view, framework)
        if not is_fresh:
            return framework.receiver.share(view, target.place)
    return framework.receiver.deliver(view, target.place)


def requested_cast(given: DType, options: Options) -> DType | None:
    """What `dtype=` makes of an array's numbers, or None if it leaves them alone."""
    given, wanted = scalar_of(given), options.dtype
    if wanted is None or wanted == given:
        return None
    if options.in_container and kind_of(wanted) != kind_of(given):
        return None
    check_cast(given, wanted)
    return wanted


def needs_of(framework: Framework, dtype: DType, options: Options, *, at_home: bool) -> Needs:
    """What a framework and the caller's options ask of an array's memory."""
    needs = framework.receiver.needs(options.contiguous, options.align)
    if options.readonly or at_home:
        needs = needs._replace(writable=False)
    if framework.adapter.alignment is None and options.align:
        # Asking for less than an element's alignment doesn't lower what the framework needs.
        needs = needs._replace(align=max(options.align, dtype.bits // 8))
    return needs
