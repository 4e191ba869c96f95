"""A bridged function in the form that a transform takes: from a list of arrays to a list."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from dlhub._arrays.capabilities import ArrayFunction
from dlhub._arrays.framework import Framework
from dlhub._arrays.reading import checked_framework
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import Array, Gradient, Result
from dlhub._base.errors import ArgumentError, naming_errors
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.targets import Target
from dlhub._transforms.templates import ResultTemplate


@dataclass(frozen=True)
class FlatFunction:
    """A function from a list of `home`'s arrays to a list, taken to have no other effect."""

    name: str
    function: ArrayFunction
    home: Framework
    options: Options
    labels: Sequence[str]  # of its first arguments; gradients follow them
    origin: Callable[..., Result]  # the user's callable
    returns: ResultTemplate  # the structure of what that returns

    def enter(self, arrays: Sequence[Array], *, borrowed: bool = False) -> list[Array]:
        """The caller's arrays in `home`, where the function's writes can't reach the caller."""
        options = self.options
        shares = options.readonly or options.copy is False or self.home.reader.immutable
        options = replace(options, copy=True) if borrowed or not shares else options
        labels = itertools.chain(self.labels, itertools.repeat("a gradient"))
        return self._convert(arrays, labels, Target(self.home), options)

    def leave(self, results: Sequence[Array], target: Target) -> list[Array]:
        return self._convert(results, itertools.repeat("the result"), target, self.options)

    def _convert(
        self, arrays: Sequence[Array], labels: Iterable[str], target: Target, options: Options
    ) -> list[Array]:
        converted = []
        with StreamScope(None, [target.framework]) as scope:
            for array, label in zip(arrays, labels, strict=False):
                subject = f"{self.name}: {label}"
                origin = checked_framework(subject, array)
                with naming_errors(subject):
                    conversion = Conversion(array, origin, target, options, scope)
                    converted.append(conversion.run(subject))
        return converted

    @property
    def has_gradient(self) -> bool:
        return self.home.differentiation is not None

    def differentiate(
        self, arrays: list[Array], wanted: list[bool]
    ) -> tuple[list[Array], ArrayFunction]:
        """Its results and its pullback, for arrays that have entered. It must have a gradient."""
        assert self.home.differentiation is not None
        return self.home.differentiation.differentiate(self.function, arrays, wanted)

    def recording(self, arrays: list[Array]) -> AbstractContextManager[list[Array]]:
        """Around a run: gives the hidden state that it starts from, as arrays."""
        hidden = self.home.hidden_state
        return nullcontext([]) if hidden is None else hidden.recording(arrays)

    def replaying(self, arrays: list[Array], state: list[Array]) -> AbstractContextManager[None]:
        """Around an extra run, from a recorded state if any, that leaves no trace."""
        hidden = self.home.hidden_state
        return nullcontext() if hidden is None else hidden.replaying(self.origin, arrays, state)

    def pullback(self, wanted: list[bool], given: list[bool], state: int = 0) -> "FlatFunction":
        """The gradients of the inputs that are `wanted`, which can be differentiated in turn.

        It takes the inputs, the gradients of the results for which one is `given`, and `state`
        arrays from `recording`. It runs the function again.
        """
        if not self.has_gradient:
            raise ArgumentError(
                f"{self.name} is a {self.home.name} function, so no gradient flows through it. "
                "Write it in torch or JAX, or stop the gradient before the call"
            )

        def gradients(arrays: list[Array]) -> list[Array]:
            inputs, grads = arrays[: len(wanted)], arrays[len(wanted) : len(arrays) - state]
            recorded = arrays[len(arrays) - state :]
            if recorded and not recorded[0].any():
                # vmap runs the branches that `cond` didn't take on zeros, and drops their results.
                return list(
                    replace(self, function=lambda _: []).differentiate(inputs, wanted)[1]([])
                )
            with self.replaying(inputs, recorded):
                _, pull = self.differentiate(inputs, wanted)
                return list(pull(scatter(grads, given)))

        return replace(self, function=gradients)


def scatter(values: Sequence[Array], mask: Sequence[bool]) -> list[Gradient]:
    """`values` where `mask` is set, and None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if is_set else None for is_set in mask]
