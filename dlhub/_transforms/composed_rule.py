"""The gradient rule of a kernel whose function calls kernels that have rules of their own.

The program is cut at those calls. Going backwards, a derived kernel takes the gradients from one
cut to the one before, and each callee's rule takes them across its call.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dlhub._arrays.reading import checked_framework
from dlhub._base.aliases import Argument, Array, Gradient
from dlhub._base.errors import ArgumentError
from dlhub._kernels.core import GradientRule
from dlhub._kernels.kernel import Kernel
from dlhub._kernels.rules import checked_gradients
from dlhub._signatures.signature import Signature
from dlhub._transforms.derived import Relative


class Cut(NamedTuple):
    """One call. A position is that of a parameter of the program without these calls.

    That program takes the kernel's inputs and the calls' results, and gives the kernel's outputs
    and the calls' arguments.
    """

    name: str
    signature: Signature
    rule: GradientRule
    arguments: tuple[int | tuple[Argument], ...]  # a position, or a constant
    results: tuple[int, ...]
    backward: Relative  # to its results, from the outputs and the arguments of later calls


@dataclass(frozen=True)
class AcrossCuts:
    """The rule of a kernel that gives the calls' results, the outputs and the calls' arguments."""

    cuts: tuple[Cut, ...]
    backward: Relative  # to the kernel's inputs

    def __call__(
        self, inputs: Sequence[Argument], outputs: Sequence[Array], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        values, seeds = [*inputs, *outputs], dict(enumerate(grads, len(inputs)))
        for cut in reversed(self.cuts):
            _add_to(seeds, _pulled_back(cut.backward, values, seeds).items())
            arguments = tuple(values[i] if isinstance(i, int) else i[0] for i in cut.arguments)
            incoming = tuple(
                _or_zeros(seeds[i], values[i]) if "float" in str(values[i].dtype) else None
                for i in cut.results
            )
            given = cut.rule(arguments, tuple(values[i] for i in cut.results), incoming)
            pairs = zip(
                cut.arguments, checked_gradients(cut.name, cut.signature, given), strict=True
            )
            _add_to(seeds, ((i, gradient) for i, gradient in pairs if isinstance(i, int)))
        reached = _pulled_back(self.backward, values, seeds)
        return [reached.get(position) for position in range(len(inputs))]


@dataclass(frozen=True)
class ComposedRule:
    """`at_cuts` has an `AcrossCuts`, so higher derivatives keep the callees' rules too."""

    at_cuts: Kernel
    cuts: tuple[Cut, ...]
    backward: Relative

    def __call__(
        self, inputs: Sequence[Argument], outputs: Sequence[Array], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        values = self.at_cuts(*inputs)
        seeds = [*(None for cut in self.cuts for _ in cut.results), *grads]
        across = AcrossCuts(self.cuts, self.backward)
        return across(inputs, values, [*seeds, *[None] * (len(values) - len(seeds))])


@dataclass(frozen=True)
class RefusingRule:
    """In place of a `ComposedRule` that can't be made. No derived gradient may stand in for it."""

    message: str

    def __call__(self, *_: object) -> None:
        raise ArgumentError(self.message)


def _pulled_back(
    backward: Relative, values: Sequence[Argument], seeds: dict[int, Gradient]
) -> dict[int, Array]:
    kernel, wiring = backward
    if kernel is None:
        return {}
    arguments = [
        values[i]
        if kind == "value"
        else values[i].shape[axis]
        if kind == "size"
        else _or_zeros(seeds.get(i), values[i])
        for kind, i, axis in wiring.sources
    ]
    results = kernel(*arguments)
    found = dict(zip(wiring.results, results if wiring.results[1:] else [results], strict=True))
    return found | {i: found[i] + _or_zeros(None, values[i]) for i in wiring.broadcast}


def _add_to(seeds: dict[int, Gradient], more: Iterable[tuple[int, Gradient]]) -> None:
    for i, gradient in more:
        if gradient is not None:
            seeds[i] = gradient if seeds[i] is None else seeds[i] + gradient


def _or_zeros(gradient: Gradient, like: Array) -> Array:
    if gradient is not None:
        return gradient
    tracing = checked_framework("a gradient", like).tracing
    assert tracing is not None
    return tracing.zeros_like(like)
