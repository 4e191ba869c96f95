"""The arguments of a plain bridged call, on their way into the function."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dlhub._arrays.copy_only import Reason
from dlhub._arrays.framework import Framework
from dlhub._arrays.layouts import identity
from dlhub._arrays.needs import Flag
from dlhub._arrays.overlaps import find_overlaps
from dlhub._arrays.reading import checked_framework, read
from dlhub._arrays.stream_scope import StreamScope
from dlhub._arrays.view import View, has_flag
from dlhub._base.aliases import Argument, Array
from dlhub._base.errors import ExchangeError, naming_errors
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.staging import CallerArray
from dlhub._exchange.targets import Target
from dlhub._exchange.trees import is_array
from dlhub._transforms.bridged_writes import CopiedArgument, write_back

_MAY_BE_FREED = Reason("FSDP may free its memory", "pass copy=False if it isn't sharded")


class BridgedArgument:
    """One of the caller's arrays, for a function of the framework `home`.

    Its refusals are worded to follow its name.
    """

    def __init__(
        self, name: str, array: Array, home: Framework, options: Options, scope: StreamScope
    ) -> None:
        origin = checked_framework(name, array)
        self.name, self._home, self._is_borrowed = name, home, is_borrowed(array, origin)
        if self._is_borrowed and options.copy is False:
            raise ExchangeError(
                "must be copied, but copy=False: TVM only lends it until the function returns. "
                "Allow the copy, or have the caller pass an owned tensor"
            )
        asked = replace(options, copy=True) if self._is_borrowed else options
        self.conversion = Conversion(array, origin, Target(home), asked, scope)
        if options.copy is not False and origin.reader.may_be_freed(array):
            self.conversion.plan.copy_because(_MAY_BE_FREED)
        self.given, self.is_copied = self.conversion.given, self.conversion.plan.copies
        self.is_watched = self.is_copied and keeps_writes(home, options)

    @property
    def elements(self) -> object:
        """Equal for arguments that are the very same elements, which one copy serves."""
        source = self.given.source
        return (
            (identity(source), source.readonly)
            if isinstance(source, View)
            else id(self.given.array)
        )

    def watch(self, entered: Array, scope: StreamScope) -> CopiedArgument:
        copy = read(entered, self._home, scope)
        return CopiedArgument.of(self.name, self.given, copy, self._is_borrowed)


class BridgedArguments:
    """All the arrays of one call that cross. `arrays` has them in the framework `home`."""

    def __init__(
        self,
        names: Sequence[str],
        arrays: Sequence[Array],
        others: Iterable[Argument],
        home: Framework,
        options: Options,
    ) -> None:
        """`others` are the call's other leaves, through which the function may also write."""
        self._home, arguments = home, []
        self.arrays: list[Array] = []
        self._copied: list[CopiedArgument] = []
        with StreamScope(None, [home]) as scope:
            for name, array in zip(names, arrays, strict=True):
                with naming_errors(name):
                    arguments.append(BridgedArgument(name, array, home, options, scope))
            copies: dict[object, Array] = {}
            for argument in arguments:
                with naming_errors(argument.name):
                    self.arrays.append(self._enter(argument, copies, scope))
            self.uncopied = [a.given.array for a in arguments if not a.is_copied]
            self._shared = [a.given.footprint for a in arguments if not a.is_copied]
            if self._copied:
                self._guard_overlaps([*self._shared, *_footprints(others, scope)], scope)

    def _enter(
        self, argument: BridgedArgument, copies: dict[object, Array], scope: StreamScope
    ) -> Array:
        if not argument.is_watched:
            return argument.conversion.run(argument.name)
        if (elements := argument.elements) not in copies:
            copies[elements] = argument.conversion.run(argument.name)
            self._copied.append(argument.watch(copies[elements], scope))
        return copies[elements]

    def _guard_overlaps(self, shared: list[View | None], scope: StreamScope) -> None:
        views = [argument.footprint for argument in self._copied] + shared
        for i in find_overlaps(views, range(len(self._copied)), range(len(views))):
            with naming_errors(self._copied[i].name):
                self._copied[i].remember(scope)

    def leave(self) -> None:
        """Write back what the function changed in its copies."""
        write_back(self._copied, self._home, filter(None, self._shared))


def keeps_writes(home: Framework, options: Options) -> bool:
    """Whether what a function writes to a copy must reach the caller."""
    return not (options.copy or options.readonly or home.reader.immutable)


def is_borrowed(array: Array, framework: Framework) -> bool:
    """Whether its memory goes when the callback that received it returns."""
    if isinstance(array, View):
        return has_flag(array, Flag.BORROWED)
    return framework.reader.is_borrowed(array)


def _footprints(leaves: Iterable[Argument], scope: StreamScope) -> list[View | None]:
    found = []
    for array in filter(is_array, leaves):
        framework = checked_framework("an argument", array)
        with contextlib.suppress(ExchangeError):  # a sparse tensor, say, which overlaps nothing
            found.append(CallerArray(array, framework, read(array, framework, scope)).footprint)
    return found
