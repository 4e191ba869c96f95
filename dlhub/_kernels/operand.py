"""One array argument of a call: whether it is staged, and staging it there and back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.memory import allocate, check_staging, copy_into
from dlhub._arrays.needs import Needs
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError
from dlhub._base.extension import _native
from dlhub._exchange.plan import ArrayPlan
from dlhub._exchange.report import Step
from dlhub._exchange.staging import CallerArray
from dlhub._kernels.contract import Use

_DECLARE = "say what the kernel writes, with a signature or outputs="


@dataclass
class Operand(CallerArray):
    """One array argument of a kernel call. Its refusals are worded to follow its name."""

    name: str
    position: int
    use: Use
    dtype: DType  # as the kernel sees it
    plan: ArrayPlan = field(init=False)
    # Its framework's arrays never change, so the kernel updates a copy, which is returned.
    is_replaced: bool = False
    is_filled: bool = False  # the kernel writes all of it, so its old values needn't be staged
    _is_guarded: bool = False  # it must not change, although the kernel might write it

    def widen_to(self, dtype: DType, scope: StreamScope) -> None:
        """Read an input as `dtype`, if its framework has only narrower integers to give."""
        if self.use is Use.READ:
            wider = self.framework.reader.widened(
                self.array, self.source, dtype, scope.producer_stream
            )
            self.source = wider or self.source

    def make_plan(self, needs: Needs) -> None:
        source, needs = self.source, needs._replace(writable=False)
        self.plan = ArrayPlan(
            source, "the kernel", self.dtype, source.device, needs, self._own_reasons()
        )

    def _own_reasons(self) -> Iterator[Reason]:
        """What the kernel's writes call for: a copy, or a refusal."""
        if self.is_replaced:
            cause = f"{self.framework.name} arrays can't be updated in place"
            yield Reason(cause, "call the kernel in a compiled function")
        elif self.use is not Use.READ and (problem := self.unwritable()):
            if self.use is not Use.UNKNOWN:
                raise ExchangeError(
                    f"must be writable, since the kernel writes it, got one that {problem} "
                    f"({self.source!r}). Pass a writable copy, or leave an output out to get a new "
                    "array"
                )
            if self.source.device != CPU:
                raise ExchangeError(
                    f"{problem}, and the kernel may write it. To pass it, {_DECLARE}"
                )
            self._is_guarded = True
            yield Reason(f"it {problem} and the kernel may write it", _DECLARE)

    @property
    def _is_written_back(self) -> bool:
        return self.use is not Use.READ and not self._is_guarded and not self.is_replaced

    def step(self) -> Step:
        copies_in = not self.is_filled or isinstance(self.source, CopyOnlyArray)
        return self.plan.step(self.name, copies_in + self._is_written_back)

    def stage(self, scope: StreamScope) -> View:
        """What the kernel is given."""
        plan, is_fetched = self.plan, isinstance(self.source, CopyOnlyArray)
        if is_fetched and plan.device != CPU:
            scope.refuse_capture(plan.device, "would be staged through a temporary copy")
        self._values = self.values(scope)
        view = self._staged = plan.elements(self._values)
        if plan.must_copy(view, is_fresh=is_fetched):
            if view.device != CPU:
                check_staging(view, scope, self.framework)
            self._staged = allocate(
                view.shape, view.dtype, view.device, plan.needs, scope, self.framework
            )
            if not self.is_filled:
                copy_into(self._staged, view, scope)
        if view.device != CPU:
            scope.use(self._staged)
        return plan.as_wanted(self._staged)

    def must_write_back(self, scope: StreamScope) -> bool:
        """Asked of every operand before any is written back, since they may overlap."""
        if not self.plan.copies or self.use is not Use.UNKNOWN or self.source.device != CPU:
            return self.plan.copies and self._is_written_back
        changed = not _native.same(self._staged, self.plan.elements(self.values(scope)))
        if changed and self._is_guarded:
            raise ExchangeError(
                f"{self.unwritable()}, and the kernel wrote to it. It is unchanged. "
                "Pass a writable array"
            )
        return changed

    def unstage(self, scope: StreamScope) -> None:
        self.write_back(self._staged, self._values, scope)
