"""One array argument of a call: whether it is staged, and staging it there and back."""

from dataclasses import dataclass, field
from typing import Any

from dlhub import _native
from dlhub._arrays.adapter import Adapter
from dlhub._arrays.copy_only import CopyOnlyArray, Reason
from dlhub._arrays.layouts import overlap, overlaps_itself
from dlhub._arrays.memory import allocate, check_staging, copy_into
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import Source
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError
from dlhub._exchange.plan import ArrayPlan
from dlhub._exchange.report import Step
from dlhub.kernels._contract import Use

_DECLARE = "say what the kernel writes, with a signature or outputs="


@dataclass
class Operand:
    """Its refusals are worded to follow its name."""

    name: str
    position: int
    array: Any
    adapter: Adapter
    source: Source
    use: Use
    dtype: DType  # as the kernel sees it
    passage: ArrayPlan = field(init=False)
    # Its framework's arrays never change, so the kernel updates a copy, which is returned.
    is_replaced: bool = False
    is_filled: bool = False
    _is_guarded: bool = False  # it must not change, although the kernel might write it

    @property
    def footprint(self) -> View | None:
        return self.source.footprint if isinstance(self.source, CopyOnlyArray) else self.source

    def overlaps(self, other: "Operand") -> bool:
        mine, theirs = self.footprint, other.footprint
        return mine is not None and theirs is not None and overlap(mine, theirs)

    def plan(self, needs: Needs) -> None:
        source = self.source
        self.passage = ArrayPlan(
            source, "the kernel", self.dtype, source.device, needs._replace(writable=False)
        )
        if self.is_replaced:
            cause = f"{self.adapter.name} arrays can't be updated in place"
            self.passage.reasons.append(Reason(cause, "call the kernel in a compiled function"))
        elif self.use is not Use.READ and (problem := self._unwritable()):
            if self.use is not Use.UNKNOWN:
                raise ExchangeError(
                    f"must be writable, since the kernel writes it, got one that {problem} "
                    f"({source!r}). Pass a writable copy, or leave an output out to get a new array"
                )
            if source.device != CPU:
                raise ExchangeError(
                    f"{problem}, and the kernel may write it. To pass it, {_DECLARE}"
                )
            self._is_guarded = True
            self.passage.reasons.append(
                Reason(f"it {problem} and the kernel may write it", _DECLARE)
            )

    def _unwritable(self) -> str | None:
        if self.source.readonly:
            return "is read-only"
        if self.footprint is not None and overlaps_itself(self.footprint):
            return "overlaps itself"
        return None

    @property
    def is_staged(self) -> bool:
        return bool(self.passage.reasons)

    @property
    def _is_written_back(self) -> bool:
        return self.use is not Use.READ and not self._is_guarded and not self.is_replaced

    def step(self) -> Step:
        copies_in = not self.is_filled or isinstance(self.source, CopyOnlyArray)
        return self.passage.step(self.name, copies_in + self._is_written_back)

    def stage(self, work: StreamScope) -> View:
        """What the kernel is given."""
        source, passage = self.source, self.passage
        if isinstance(source, CopyOnlyArray):
            if source.device != CPU:
                work.refuse_capture(source.device, "would be staged through a temporary copy")
            self._near = source.fetch()
            if source.device != CPU:
                work.catch_up(self.adapter, source.device)
        else:
            self._near = source
        view = self._staged = passage.elements(self._near)
        if view._misfit(passage.needs) if isinstance(source, CopyOnlyArray) else self.is_staged:
            if view.device != CPU:
                check_staging(view, work, self.adapter)
            self._staged = allocate(
                view.shape, view.dtype, view.device, passage.needs, work, self.adapter
            )
            if not self.is_filled:
                copy_into(self._staged, view, work)
        if view.device != CPU:
            work.use(self._staged)
        return passage.as_wanted(self._staged)

    def must_write_back(self) -> bool:
        """Asked of every operand before any is written back, since they may overlap."""
        if not self.is_staged or self.use is not Use.UNKNOWN or self.source.device != CPU:
            return self.is_staged and self._is_written_back
        before = self.source.fetch() if isinstance(self.source, CopyOnlyArray) else self.source
        changed = not _native.same(self._staged, self.passage.elements(before))
        if changed and self._is_guarded:
            raise ExchangeError(
                f"{self._unwritable()}, and the kernel wrote to it. It is unchanged. "
                "Pass a writable array"
            )
        return changed

    def write_back(self, work: StreamScope) -> None:
        near = self.passage.elements(self._near)
        if near.data_ptr != self._staged.data_ptr:
            copy_into(near, self._staged, work)
        if isinstance(self.source, CopyOnlyArray) and self.source.store:
            if near.device == CPU:
                self.source.store(self._near)
            else:
                with work.handed_to(self.adapter, near.device):
                    self.source.store(self._near)

    def mark_written(self) -> None:
        array = self.array._source if isinstance(self.array, View) else self.array
        if self.use in (Use.WRITTEN, Use.UPDATED) and array is not None:
            self.adapter._mark_written(array)
