"""A caller's array that may be worked on through a copy: getting its values, and writing back."""

from dataclasses import dataclass

from dlhub._arrays.copy_only import CopyOnlyArray
from dlhub._arrays.framework import Framework
from dlhub._arrays.layouts import overlaps_itself, unfold_lanes
from dlhub._arrays.memory import copy_into, duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import Source
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag, write_alias
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU


@dataclass
class CallerArray:
    """An array as the caller gave it, with its framework and its description.

    Conversions, kernel calls and bridged calls all reach its memory through this.
    """

    array: Array
    framework: Framework
    source: Source

    @property
    def footprint(self) -> View | None:
        """The memory that a write to it changes."""
        return self.source.footprint if isinstance(self.source, CopyOnlyArray) else self.source

    def unwritable(self) -> str | None:
        """Why it can't be written, in words that follow its name; or None."""
        if self.source.readonly:
            return "is read-only"
        if self.footprint is not None and overlaps_itself(self.footprint):
            return "overlaps itself"
        return None

    def values(self, scope: StreamScope) -> View:
        """Its own memory, or a fresh copy if it has no view."""
        if isinstance(self.source, View):
            return self.source
        view = self.source.fetch()
        if view.device.type == "cuda":
            scope.catch_up(self.framework, view.device)
        return view

    def write_back(self, copy: View, values: View, scope: StreamScope) -> None:
        """Give it the elements of `copy`, by way of what `values` returned."""
        destination = values if values.dtype == copy.dtype else unfold_lanes(values)
        if copy.device != destination.device:
            packing = Needs(padded=has_flag(destination, Flag.PADDED))
            copy = duplicate(copy, destination.device, packing, scope)
        if copy.data_ptr != destination.data_ptr:
            copy_into(destination, copy, scope)
        if isinstance(self.source, CopyOnlyArray) and self.source.store:
            if values.device == CPU:
                self.source.store(values)
            else:
                with scope.handed_to(self.framework, values.device):
                    self.source.store(values)

    def mark_written(self) -> None:
        """Tell its framework, whose autograd may have saved the old values."""
        array = write_alias(self.array) if isinstance(self.array, View) else self.array
        if array is not None:
            self.framework.reader.mark_written(array)
