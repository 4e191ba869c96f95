"""What a bridged function wrote to the copies of its arguments, on its way back to the caller."""

import os
from collections.abc import Iterable, Sequence
from ctypes import c_char
from dataclasses import dataclass

import numpy as np

from dlhub._arrays.comparing import are_same
from dlhub._arrays.framework import Framework
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import Source
from dlhub._arrays.registry import framework_named
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, item_bits, redescribe
from dlhub._base import copy_log
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType
from dlhub._base.errors import ExchangeError, naming_errors
from dlhub._exchange.staging import CallerArray


@dataclass
class CopiedArgument(CallerArray):
    """One of the caller's arrays, and the function's copy. Its refusals follow its name."""

    name: str
    copy: View
    is_borrowed: bool = False
    before: View | None = None  # its first values, if another argument overlaps it

    @classmethod
    def of(
        cls, name: str, given: CallerArray, copy: Source, is_borrowed: bool = False
    ) -> "CopiedArgument":
        assert isinstance(copy, View)
        if copy.dtype != given.source.dtype:  # the same bytes, in other lanes
            copy = redescribe(copy, shape=given.source.shape, dtype=given.source.dtype)
        return cls(given.array, given.framework, given.source, name, copy, is_borrowed)

    def remember(self, scope: StreamScope) -> None:
        """Keep its values, so that a write through another argument isn't taken for its own."""
        self.before = _snapshot(self.copy, scope)

    def differs(self, scope: StreamScope) -> bool:
        """Whether the function has changed the copy."""
        return not are_same(self.copy, self.before or self.values(scope), scope)

    def is_changed(self, scope: StreamScope) -> bool:
        """`differs`, with a refusal if the change can't be written back."""
        if not self.differs(scope):
            return False
        if problem := self.unwritable():
            raise ExchangeError(
                f"{problem}, and the function wrote to its copy. It is unchanged. Pass a writable "
                "array, or give the function copies of its own with bridge(..., copy=True)"
            )
        return True

    def unwritable(self) -> str | None:
        view = self.footprint
        if self.is_borrowed and view and view.device == CPU and _is_write_protected(view):
            return "is read-only"
        return super().unwritable()

    def merged(self, present: View, scope: StreamScope) -> View:
        """Its `present` values, with the elements that the function changed in the copy."""
        assert self.before is not None
        result = _snapshot(self.copy, scope)
        mine, theirs, before = map(_element_bytes, (result, present, self.before))
        changed = (mine != before).any(axis=1)
        if (theirs != before)[changed].any():
            raise ExchangeError(
                "had to be copied, and the function changed the same element through it and "
                "through another argument. No copy was written back. Pass arrays that don't "
                "overlap, or one array that the function slices"
            )
        np.copyto(mine, theirs, where=~changed[:, None])
        return result

    def store(self, values: View, scope: StreamScope) -> None:
        self.write_back(values, self.values(scope), scope)
        self.mark_written()
        if copy_log.listeners:
            why = "the function wrote to its copy", "pass an array that can be shared"
            target = f"{self.framework.name} {self.source.device}"
            copy_log.report(
                copy_log.Copy(self.name, repr(self.source), target, values.nbytes, *why)
            )


def write_back(
    arguments: Sequence[CopiedArgument], home: Framework, shared: Iterable[View] = ()
) -> None:
    """Write back what changed, or nothing. `shared` is the memory of the uncopied arguments."""
    with StreamScope(None, [home]) as scope:
        for view in shared:
            if view.device.type == "cuda":
                scope.use(view)  # its own framework's stream waits for the function's writes
        changed = []
        for argument in arguments:
            with naming_errors(argument.name):
                changed += [argument] * argument.is_changed(scope)
        _merge([argument for argument in changed if argument.before], scope)
        for argument in changed:
            if not argument.before:
                with naming_errors(argument.name):
                    argument.store(argument.copy, scope)


def _merge(overlapping: Iterable[CopiedArgument], scope: StreamScope) -> None:
    """Only writing one shows how it lies among the others, so a refusal has writes to undo."""
    done: list[tuple[CopiedArgument, View]] = []
    try:
        for argument in overlapping:
            with naming_errors(argument.name):
                present = _snapshot(argument.values(scope), scope)
                argument.store(argument.merged(present, scope), scope)
            done.append((argument, present))
    except ExchangeError:
        for argument, present in reversed(done):
            argument.store(present, scope)
        raise


def _snapshot(view: View, scope: StreamScope) -> View:
    return duplicate(view, CPU, Needs(padded=True), scope)


def _element_bytes(snapshot: View) -> Array:
    width = item_bits(snapshot) // 8
    shape = snapshot.nbytes // width, width
    as_bytes = redescribe(snapshot, shape=shape, dtype=DType("uint8"), flags=0)
    return framework_named("numpy").adapter.wrap(as_bytes)  # NumPy 2.0's own import is read-only


def _is_write_protected(view: View) -> bool:
    """A borrowed tensor has no read-only flag. The system can try a write without crashing."""
    first = (c_char * 1).from_address(view.data_ptr)
    reader, writer = os.pipe()
    try:
        os.write(writer, first)
        os.readv(reader, [first])
    except OSError:
        return True
    finally:
        os.close(reader)
        os.close(writer)
    return False
