"""The arguments of a plain bridged call: there and, if the function wrote to a copy, back."""

import os
from collections.abc import Sequence
from ctypes import c_char
from dataclasses import replace

from dlhub import _native
from dlhub._arrays.framework import Framework
from dlhub._arrays.layouts import overlap
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Flag, Needs
from dlhub._arrays.reading import checked_framework, read
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag, redescribe
from dlhub._base.aliases import Array
from dlhub._base.devices import CPU
from dlhub._base.errors import ExchangeError, naming_errors
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.staging import CallerArray
from dlhub._exchange.targets import Target


class BridgedArgument(CallerArray):
    """One of the caller's arrays, for a function of the framework `home`.

    Its refusals are worded to follow its name.
    """

    def __init__(
        self, name: str, array: Array, home: Framework, options: Options, scope: StreamScope
    ) -> None:
        origin = checked_framework(name, array)
        super().__init__(array, origin, read(array, origin, scope))
        self.name, self._home = name, home
        self._is_borrowed = is_borrowed(array, origin)
        if self._is_borrowed and options.copy is False:
            raise ExchangeError(
                "must be copied, but copy=False: TVM only lends it until the function returns. "
                "Allow the copy, or have the caller pass an owned tensor"
            )
        self._keeps_writes = not (options.copy or options.readonly or home.reader.immutable)
        options = replace(options, copy=True) if self._is_borrowed else options
        self._conversion = Conversion(array, origin, Target(home), options, scope)
        self.is_copied = self._conversion.plan.copies
        self._copy: View | None = None
        self._before: View | None = None

    def enter(self, scope: StreamScope, shared: Sequence[View]) -> Array:
        """What the function is given. `shared` is the memory of the uncopied arguments."""
        array = self._conversion.run()
        # Comparing on CUDA goes through the host, which is too slow to spend on an error.
        is_checked = self.source.device == CPU or not self.source.readonly
        if self.is_copied and self._keeps_writes and is_checked:
            copy = read(array, self._home, scope)
            assert isinstance(copy, View)
            if copy.dtype != self.source.dtype:  # the same bytes, in other lanes
                copy = redescribe(copy, shape=self.source.shape, dtype=self.source.dtype)
            self._copy = copy
            # A write through another argument must not look like one to this copy.
            if self.footprint is not None and any(overlap(self.footprint, v) for v in shared):
                self._before = duplicate(copy, CPU, Needs(), scope)
        return array

    def must_write_back(self, scope: StreamScope) -> bool:
        if self._copy is None:
            return False
        before = self._before or self.values(scope)
        if _native.same(_on_host(self._copy, scope), _on_host(before, scope)):
            return False
        if problem := self.unwritable():
            raise ExchangeError(
                f"{problem}, and the function wrote to its copy. It is unchanged. Pass a writable "
                "array, or give the function copies of its own with bridge(..., copy=True)"
            )
        return True

    def unwritable(self) -> str | None:
        view = self.footprint
        if self._is_borrowed and view and view.device == CPU and _is_write_protected(view):
            return "is read-only"
        return super().unwritable()

    def leave(self, scope: StreamScope) -> None:
        assert self._copy is not None
        self.write_back(self._copy, self.values(scope), scope)
        self.mark_written()


class BridgedArguments:
    """All the arrays of one call. `arrays` has them in the framework `home`."""

    def __init__(
        self, names: Sequence[str], arrays: Sequence[Array], home: Framework, options: Options
    ) -> None:
        self._home, self._arguments, self.arrays = home, [], []
        with StreamScope(None, [home]) as scope:
            for name, array in zip(names, arrays, strict=True):
                with naming_errors(name):
                    self._arguments.append(BridgedArgument(name, array, home, options, scope))
            self._shared = [a.footprint for a in self._arguments if not a.is_copied and a.footprint]
            for argument in self._arguments:
                with naming_errors(argument.name):
                    self.arrays.append(argument.enter(scope, self._shared))

    def leave(self) -> None:
        """Write back what changed. All are compared first, since they may overlap."""
        with StreamScope(None, [self._home]) as scope:
            for view in self._shared:
                if view.device.type == "cuda":
                    scope.use(view)  # its own framework's stream waits for the function's writes
            changed = []
            for argument in self._arguments:
                with naming_errors(argument.name):
                    changed += [argument] * argument.must_write_back(scope)
            for argument in changed:
                with naming_errors(argument.name):
                    argument.leave(scope)


def is_borrowed(array: Array, framework: Framework) -> bool:
    """Whether its memory goes when the callback that received it returns."""
    if isinstance(array, View):
        return has_flag(array, Flag.BORROWED)
    return framework.reader.is_borrowed(array)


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


def _on_host(view: View, scope: StreamScope) -> View:
    return view if view.device == CPU else duplicate(view, CPU, Needs(), scope)
