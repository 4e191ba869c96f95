"""A bridged function in the form that a transform takes: from a list of arrays to a list."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from dlhub._arrays.capabilities import ArrayFunction, Reruns
from dlhub._arrays.comparing import are_same
from dlhub._arrays.framework import Framework
from dlhub._arrays.memory import duplicate
from dlhub._arrays.needs import Needs
from dlhub._arrays.reading import checked_framework, read
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import Array, Gradient
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors
from dlhub._base.extension import _native
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.recipes import open_natively
from dlhub._exchange.staging import CallerArray
from dlhub._exchange.targets import Target
from dlhub._transforms.bridged_arguments import BridgedArgument, keeps_writes
from dlhub._transforms.bridged_writes import CopiedArgument
from dlhub._transforms.repeats import check_repeated
from dlhub._transforms.templates import ResultTemplate

Differentiated: TypeAlias = tuple[list[Array], ArrayFunction]
"""A function's results, and its pullback."""


class Entered(NamedTuple):
    """A call's arrays in the function's framework, and those copies whose changes matter."""

    arrays: list[Array]
    watched: Sequence[CopiedArgument] = ()  # one for each array, or none

    def written(self, home: Framework) -> list[int]:
        """The indices of the arrays that the function has changed."""
        if not self.watched:
            return []
        with StreamScope(None, [home]) as scope:
            return [i for i, argument in enumerate(self.watched) if argument.differs(scope)]


@dataclass(frozen=True)
class FlatFunction:
    """A function from a list of `home`'s arrays to a list."""

    name: str
    function: ArrayFunction
    home: Framework
    options: Options
    labels: Sequence[str]  # of its first arguments; gradients follow them
    returns: ResultTemplate  # the structure of what the user's callable returns
    own_arrays: Sequence[Array] = ()  # the arguments that are `home`'s, and so don't cross
    # A quicker `differentiate`, which gives None if it declines.
    shortcut: Callable[[list[Array], list[bool]], Differentiated | None] | None = None
    is_pullback: bool = False  # it repeats a call whose effects have been dealt with

    @property
    def minds_writes(self) -> bool:
        """Whether a write to an argument has to reach the caller, or else be refused."""
        return not self.is_pullback and keeps_writes(self.home, self.options)

    def enter(self, arrays: Sequence[Array], *, borrowed: bool = False) -> Entered:
        """The caller's arrays in `home`. The function gets copies of those that it might write."""
        options = self.options
        shares = options.readonly or options.copy is False or self.home.reader.immutable
        options = replace(options, copy=True) if borrowed or not shares else options
        given, spelled = tuple(arrays), options.spelled()
        if options.copy:
            entered = _native.try_convert(given, self.home, **spelled)
        else:  # unlike `convert`, this leaves what it shares free to be resized after the call
            entry = _native.try_enter(given, False, open_natively, self.home, **spelled)
            entered = entry and entry[0]
        entered = list(entered or self._enter_planned(arrays, options))
        if not (options.copy and self.minds_writes):
            return Entered(entered)
        with StreamScope(None, [self.home]) as scope:
            watched = []
            for array, copy in zip(arrays, entered, strict=True):
                origin = checked_framework(self.name, array)
                caller = CallerArray(array, origin, read(array, origin, scope))
                watched.append(CopiedArgument.of(self.name, caller, read(copy, self.home, scope)))
        return Entered(entered, watched)

    def _enter_planned(self, arrays: Sequence[Array], options: Options) -> list[Array]:
        entered, labels = [], itertools.chain(self.labels, itertools.repeat("a gradient"))
        with StreamScope(None, [self.home]) as scope:
            for array, label in zip(arrays, labels, strict=False):
                with naming_errors(name := f"{self.name}: {label}"):
                    argument = BridgedArgument(name, array, self.home, options, scope)
                    entered.append(argument.conversion.run(name))
        return entered

    def leave(self, results: Sequence[Array], target: Target) -> list[Array]:
        is_plain, spelled = target.device_name == "cpu" and not target.place, self.options.spelled()
        if is_plain and (made := _native.try_convert(results, target.framework, **spelled)):
            return list(made)
        converted, subject = [], f"{self.name}: the result"
        with StreamScope(None, [target.framework]) as scope:
            for array in results:
                origin = checked_framework(subject, array)
                with naming_errors(subject):
                    conversion = Conversion(array, origin, target, self.options, scope)
                    converted.append(conversion.run(subject))
        return converted

    @contextlib.contextmanager
    def keeping_own_arrays(self) -> Iterator[list[Array]]:
        """Surround an extra run, to undo its writes to the arguments that don't cross.

        It gives a list, which afterwards has those that were written.
        """
        saved, written, home = [], list[Array](), self.home
        with StreamScope(None, [home]) as scope:
            for array in self.own_arrays:
                with contextlib.suppress(ExchangeError):  # one of strings, say, stays as it is
                    own = CallerArray(array, home, read(array, home, scope))
                    if not own.unwritable():
                        values = own.values(scope)
                        saved.append((own, duplicate(values, values.device, Needs(), scope)))
        try:
            yield written
        finally:
            with StreamScope(None, [home]) as scope:
                for own, values in saved:
                    if not are_same(values, own.values(scope), scope):
                        written.append(own.array)
                        own.write_back(values, own.values(scope), scope)

    def lost_write(self, index: int, problem: str) -> ExchangeError:
        """The refusal of a write to an argument that can't be given to the caller."""
        return ExchangeError(
            f"{self.name}: {self.labels[index]} {problem}, and the function wrote to its copy. It "
            "is unchanged. Return the new values, or give the function copies of its own with "
            "bridge(..., copy=True)"
        )

    @property
    def has_gradient(self) -> bool:
        return self.home.differentiation is not None

    def differentiate(self, arrays: list[Array], wanted: list[bool]) -> Differentiated:
        """Its results and its pullback, for arrays that have entered. It must have a gradient."""
        if self.shortcut and (found := self.shortcut(arrays, wanted)):
            return found
        assert self.home.differentiation is not None
        return self.home.differentiation.differentiate(self.function, arrays, wanted)

    def pullback(
        self, wanted: list[bool], given: list[bool], reruns: Reruns | None = None
    ) -> "FlatFunction":
        """The gradients of the inputs that are `wanted`, which can be differentiated in turn.

        It runs the function again. It takes the inputs, the gradients of the results for which one
        is `given`, those results or an `excerpt` of each, and the state that `reruns` recorded.
        """
        if not self.has_gradient:
            raise ArgumentError(
                f"{self.name} is a {self.home.name} function, so no gradient flows through it. "
                "Write it in torch or JAX, or stop the gradient before the call"
            )

        def differentiated(function: ArrayFunction, inputs: list[Array]) -> Differentiated:
            return replace(self, function=function, shortcut=None).differentiate(inputs, wanted)

        def gradients(arrays: list[Array]) -> list[Array]:
            inputs, rest, count = arrays[: len(wanted)], arrays[len(wanted) :], sum(given)
            grads, earlier, state = rest[:count], rest[count : 2 * count], rest[2 * count :]
            if state and not state[0].any():
                # vmap runs the branches that `cond` didn't take on zeros, and drops their results.
                return differentiated(lambda _: [], inputs)[1]([])
            unguarded = contextlib.nullcontext(self.function)
            with reruns.replaying(self.function, state) if reruns else unguarded as function:
                results, pull = differentiated(function, inputs)
                if not self.is_pullback:  # else it has just checked the call that it repeats
                    check_repeated(self.name, results, scatter(earlier, given))
                return pull(scatter(grads, given))

        return replace(self, function=gradients, shortcut=None, is_pullback=True)


def scatter(values: Sequence[Array], mask: Sequence[bool]) -> list[Gradient]:
    """`values` where `mask` is set, and None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if is_set else None for is_set in mask]
