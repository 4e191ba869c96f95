"""The arguments of a plain bridged call: there and, if the function wrote to a copy, back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dlhub import _native
from dlhub._arrays.adapter import Adapter
from dlhub._arrays.copy_only import CopyOnlyArray
from dlhub._arrays.layouts import overlap, overlaps_itself, redescribe
from dlhub._arrays.memory import copy_into, duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import read, reader_of
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View
from dlhub._base.devices import CPU
from dlhub._base.errors import ExchangeError, naming_errors
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.targets import Target
from dlhub._transforms.callbacks import is_borrowed, is_write_protected


class BridgedArgument:
    """One of the caller's arrays. Its refusals are worded to follow its name."""

    def __init__(
        self, name: str, array: Any, home: Adapter, options: Options, work: StreamScope
    ) -> None:
        self.name, self._array, self._home = name, array, home
        self._origin = reader_of(name, array)
        self.source = read(array, self._origin, work)
        self._is_borrowed = is_borrowed(array)
        if self._is_borrowed and options.copy is False:
            raise ExchangeError(
                "must be copied, but copy=False: TVM only lends it until the function returns. "
                "Allow the copy, or have the caller pass an owned tensor"
            )
        self._keeps_writes = not (options.copy or options.readonly or home._immutable)
        options = replace(options, copy=True) if self._is_borrowed else options
        self._conversion = Conversion(array, self._origin, Target(home), options, work)
        self.is_copied = self._conversion.step(name).copies
        self._copy: View | None = None
        self._before: View | None = None

    @property
    def footprint(self) -> View | None:
        return self.source.footprint if isinstance(self.source, CopyOnlyArray) else self.source

    def enter(self, work: StreamScope, shared: Sequence[View]) -> Any:
        array = self._conversion.run()
        # Comparing on CUDA goes through the host, which is too slow to spend on an error.
        is_checked = self.source.device == CPU or not self.source.readonly
        if self.is_copied and self._keeps_writes and is_checked:
            copy = read(array, self._home, work)
            assert isinstance(copy, View)
            if copy.dtype != self.source.dtype:  # the same bytes, in other lanes
                copy = redescribe(copy, shape=self.source.shape, dtype=self.source.dtype)
            self._copy = copy
            # A write through another argument must not look like one to this copy.
            if self.footprint is not None and any(overlap(self.footprint, v) for v in shared):
                self._before = duplicate(copy, CPU, Needs(), work)
        return array

    def has_changed(self, work: StreamScope) -> bool:
        if self._copy is None:
            return False
        before = self._before or self._fetch()
        if _native.same(_on_host(self._copy, work), _on_host(before, work)):
            return False
        if problem := self._unwritable():
            raise ExchangeError(
                f"{problem}, and the function wrote to its copy. It is unchanged. Pass a writable "
                "array, or give the function copies of its own with bridge(..., copy=True)"
            )
        return True

    def _unwritable(self) -> str | None:
        view = self.footprint
        if self.source.readonly or (
            self._is_borrowed and view and view.device == CPU and is_write_protected(view)
        ):
            return "is read-only"
        return "overlaps itself" if view is not None and overlaps_itself(view) else None

    def write_back(self, work: StreamScope) -> None:
        assert self._copy is not None
        destination, copy = self._fetch(), self._copy
        if copy.device != destination.device:
            padded = bool(destination._flags & Flag.PADDED)
            copy = duplicate(copy, destination.device, Needs(padded=padded), work)
        copy_into(destination, copy, work)
        if isinstance(self.source, CopyOnlyArray) and self.source.store:
            self.source.store(destination)
        array = self._array._source if isinstance(self._array, View) else self._array
        if array is not None:
            self._origin._mark_written(array)

    def _fetch(self) -> View:
        return self.source.fetch() if isinstance(self.source, CopyOnlyArray) else self.source


class BridgedArguments:
    def __init__(
        self, names: Sequence[str], arrays: Sequence[Any], home: Adapter, options: Options
    ) -> None:
        self._home, self._guests, self.arrays = home, [], []
        with StreamScope(None, [home]) as work:
            for name, array in zip(names, arrays, strict=True):
                with naming_errors(name):
                    self._guests.append(BridgedArgument(name, array, home, options, work))
            self._shared = [g.footprint for g in self._guests if not g.is_copied and g.footprint]
            for guest in self._guests:
                with naming_errors(guest.name):
                    self.arrays.append(guest.enter(work, self._shared))

    def leave(self) -> None:
        """All are compared before any is written back, since they may overlap."""
        with StreamScope(None, [self._home]) as work:
            for view in self._shared:
                if view.device.type == "cuda":
                    work.use(view)  # its own framework's stream waits for the function's writes
            changed = []
            for guest in self._guests:
                with naming_errors(guest.name):
                    changed += [guest] * guest.has_changed(work)
            for guest in changed:
                with naming_errors(guest.name):
                    guest.write_back(work)


def _on_host(view: View, work: StreamScope) -> View:
    return view if view.device == CPU else duplicate(view, CPU, Needs(), work)
