"""A bridged function in the form that a transform takes: from a list of arrays to a list."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dlhub._arrays.adapter import Adapter
from dlhub._arrays.reading import reader_of
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.errors import ArgumentError, naming_errors
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.targets import Target
from dlhub._transforms.templates import ResultTemplate

Flat = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class FlatFunction:
    """`function` takes and returns arrays of `home`, and is taken to have no other effect."""

    name: str
    function: Flat
    home: Adapter
    options: Options
    labels: Sequence[str]  # of its first arguments; gradients follow them
    origin: Any  # the user's callable
    returns: ResultTemplate  # the structure of what that returns

    def enter(self, arrays: Sequence[Any], *, borrowed: bool = False) -> list[Any]:
        """The caller's arrays in `home`, where the function's writes can't reach the caller."""
        options = self.options
        shares = options.readonly or options.copy is False or self.home._immutable
        options = replace(options, copy=True) if borrowed or not shares else options
        labels = itertools.chain(self.labels, itertools.repeat("a gradient"))
        return self._convert(arrays, labels, Target(self.home), options)

    def leave(self, results: Sequence[Any], target: Target) -> list[Any]:
        return self._convert(results, itertools.repeat("the result"), target, self.options)

    def _convert(
        self, arrays: Sequence[Any], labels: Any, target: Target, options: Options
    ) -> list[Any]:
        converted = []
        with StreamScope(None, [target.adapter]) as work:
            for array, label in zip(arrays, labels, strict=False):
                subject = f"{self.name}: {label}"
                origin = reader_of(subject, array)
                with naming_errors(subject):
                    converted.append(Conversion(array, origin, target, options, work).run())
        return converted

    @property
    def has_gradient(self) -> bool:
        return type(self.home)._differentiate is not Adapter._differentiate

    def pullback(self, wanted: list[bool], given: list[bool], state: int = 0) -> "FlatFunction":
        """The gradients of the inputs that are `wanted`, which can be differentiated in turn.

        It takes the inputs, the gradients of the results for which one is `given`, and `state`
        arrays from `Adapter._recording`. It runs the function again.
        """
        if not self.has_gradient:
            raise ArgumentError(
                f"{self.name} is a {self.home.name} function, so no gradient flows through it. "
                "Write it in torch or JAX, or stop the gradient before the call"
            )

        def gradients(arrays: list[Any]) -> list[Any]:
            inputs, grads = arrays[: len(wanted)], arrays[len(wanted) : len(arrays) - state]
            with self.home._replaying(self.origin, inputs, arrays[len(arrays) - state :]):
                _, pull = self.home._differentiate(self.function, inputs, wanted)
                return list(pull(scatter(grads, given)))

        return replace(self, function=gradients)


def scatter(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    """`values` where `mask` is set, and None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if is_set else None for is_set in mask]
