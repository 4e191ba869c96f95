"""`convert(..., out=)`: writing arrays' values into arrays that the caller already has."""

from collections.abc import Sequence

from dlhub._arrays.casts import cast_into, check_fit
from dlhub._arrays.copy_only import Reason
from dlhub._arrays.layouts import identity, regrouped, unfold_lanes, unfolded_shape
from dlhub._arrays.memory import check_staging, duplicate
from dlhub._arrays.needs import Flag, Layout, Needs
from dlhub._arrays.overlaps import find_overlaps
from dlhub._arrays.reading import checked_framework, read
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, claim, has_flag, misfit, redescribe
from dlhub._base import copy_log
from dlhub._base.aliases import Array
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._base.options import Options
from dlhub._base.text import array_text
from dlhub._exchange.conversion import requested_cast
from dlhub._exchange.plan import ArrayPlan, record
from dlhub._exchange.report import Step
from dlhub._exchange.staging import CallerArray
from dlhub._exchange.targets import Target


class Filling:
    """One array's way into its place in `out`. `path` leads to both in their containers."""

    def __init__(
        self,
        path: str,
        array: Array,
        out: Array,
        target: Target,
        options: Options,
        scope: StreamScope,
    ) -> None:
        self.name, self.out_name, self._scope = f"x{path}", f"out{path}", scope
        self.given = _caller_array(self.name, array, scope)
        self.out = _caller_array(self.out_name, out, scope)
        source, place = self.given.source, self.out.source
        with naming_errors(self.name):
            self._cast = requested_cast(source.dtype, options)
        self._check_out(target, options)
        reason = Reason("out= is filled", "leave out= out, so that it can be shared")
        self.plan = ArrayPlan(
            source, target.framework.name, place.dtype, place.device, Needs(), [reason], self._cast
        )
        self.is_staged = False
        if options.copy is False:
            with naming_errors(self.name):
                raise self.plan.refusal()

    def _check_out(self, target: Target, options: Options) -> None:
        out, framework, source = self.out, target.framework, self.given.source
        place = out.source
        if out.framework is not framework and not framework.adapter.owns(type(out.array)):
            raise ArgumentError(
                f"{self.out_name} must be an array of {framework.name}, which to= names, got a "
                f"{type_name(out.array)}. Pass one, or name its framework"
            )
        shape, dtype = source.shape, self._cast or source.dtype
        if self._cast:
            shape = unfolded_shape(shape, source.dtype)
        wanted = Needs(
            Layout.ROW_MAJOR if options.contiguous else Layout.ANY,
            options.align or 1,
            loose_bools=True,
        )
        with naming_errors(self.out_name):
            if regrouped(shape, dtype, place.dtype) != place.shape:
                remedy = f"pass dtype='{place.dtype}'" if place.shape == shape else "reshape one"
                raise ExchangeError(
                    f"must be {array_text(dtype, shape)} like {self.name}, got "
                    f"{array_text(place.dtype, place.shape)}. Pass such an array, or {remedy}"
                )
            if problem := out.unwritable():
                raise ExchangeError(
                    f"must be writable, got one that {problem} ({place!r}). Leave out= out to get "
                    "a new array"
                )
            if not isinstance(out.array, View) and out.framework.is_traced(out.array):
                raise ExchangeError(
                    f"is tracked by {out.framework.name}, whose gradient would miss the write. "
                    "Detach it, or turn gradients off around the call"
                )
            if target.device_name and target.device_for(place.device) != place.device:
                raise ExchangeError(
                    f"must be on {target.device_name}, got one on {place.device}. Move it, or "
                    "leave device= out"
                )
            if out.footprint is not None and misfit(
                out.footprint, wanted._replace(padded=has_flag(out.footprint, Flag.PADDED))
            ):
                raise ExchangeError(
                    f"doesn't lie as contiguous= and align= ask ({place!r}). Leave them out"
                )

    def step(self) -> Step:
        return self.plan.step(self.name, 1 + self.is_staged)

    def prepare(self) -> None:
        """Do all that may be refused, and get the values that another's write would spoil."""
        scope = self._scope
        for each in (self.given.source, self.out.source):
            if isinstance(each, View):
                claim(each)
        values = self.given.values(scope)
        if self.is_staged and values is self.given.source:
            if values.device.type == "cuda":
                check_staging(values, scope, self.given.framework)
            values = duplicate(values, values.device, Needs(), scope, self.given.framework)
        if self._cast:
            check_fit(values, self._cast, scope)
        self._values = values

    def write(self) -> None:
        if copy_log.listeners:
            record(self.step())
        values, scope = unfold_lanes(self._values), self._scope
        place = self.out.values(scope)
        elements = unfold_lanes(place)
        if values.shape != elements.shape:  # small types, packed in other lanes
            values = duplicate(values, values.device, Needs(), scope)
            values = redescribe(values, shape=elements.shape)
        if self._cast:
            cast_into(elements, values, scope, is_checked=True)
            values = elements
        self.out.write_back(values, place, scope)
        self.out.mark_written()


def separate(fillings: Sequence[Filling]) -> None:
    """Refuse places that overlap, and stage each source that a place overlaps."""
    count = len(fillings)
    views = [f.out.footprint for f in fillings] + [f.given.footprint for f in fillings]
    # Tied weights come twice, each time with the same source.
    distinct = {(identity(views[i]), identity(views[count + i]) or i): i for i in range(count)}
    places = distinct.values()
    for i, j in find_overlaps(views, places, places).items():
        raise ExchangeError(
            f"{fillings[i].out_name} and {fillings[j].out_name} are both written, and overlap in "
            "memory. Give each its own"
        )
    for i, j in find_overlaps(views, range(count, 2 * count), places).items():
        filling = fillings[i - count]
        filling.is_staged = True
        cause = f"it overlaps {fillings[j].out_name}, so it is staged"
        filling.plan.copy_because(Reason(cause, "give out= its own memory"))


def _caller_array(name: str, array: Array, scope: StreamScope) -> CallerArray:
    framework = checked_framework(name, array)
    scope.involve(framework)
    with naming_errors(name):
        return CallerArray(array, framework, read(array, framework, scope))
