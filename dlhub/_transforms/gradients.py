"""Calling a kernel's `defvjp` rule, and checking what it returns."""

from collections.abc import Sequence

from dlhub._base.aliases import Array, Gradient
from dlhub._base.dtypes import printed_name
from dlhub._base.errors import ArgumentError, type_name
from dlhub._base.text import array_text
from dlhub._kernels.derivations import NotDerivableError
from dlhub._kernels.rules import checked_gradients
from dlhub._transforms.traced_call import TracedCall


def missing_rule(traced: TracedCall, error: NotDerivableError | None = None) -> str:
    name = traced.core.name
    if traced.core.program.is_model:
        return f"{name} is a model, which has no gradient. Stop the gradient before the call"
    obstacle = "" if error is None else error.clause
    first = "" if traced.kernel.signature is not None else "a signature and "
    return (
        f"{name} has no gradient rule{obstacle}. Give it {first}one with "
        f"{name}.defvjp(rule), or stop the gradient before the call"
    )


def check_outputs_are_constant(traced: TracedCall, wanted: Sequence[bool]) -> None:
    """An `out` array that has to be given only lends its size, and what the kernel leaves alone."""
    for position in traced.given_outputs:
        if wanted[traced.positions.index(position)]:
            raise ArgumentError(
                f"{traced.subject(position)} is overwritten, got an array whose own gradient is "
                "tracked. Pass a new one, such as zeros"
            )


def pull_back(
    traced: TracedCall,
    arrays: Sequence[Array],
    outputs: Sequence[Array],
    grads: Sequence[Gradient],
    wanted: Sequence[bool],
    array_class: type[Array] | tuple[type[Array], ...],
) -> list[Gradient]:
    """The rule's gradient, checked, for each of the arrays that is `wanted`; else None."""
    rule, signature, name = traced.core.rule, traced.kernel.signature, traced.core.name
    if rule is None or signature is None:
        raise ArgumentError(missing_rule(traced))
    places = traced.input_positions
    inputs = tuple(map(traced.values(arrays).__getitem__, places))
    found = rule(inputs, traced.with_absent(outputs), traced.with_absent(grads))
    found = checked_gradients(name, signature, found)
    gradients = []
    for position, array, is_wanted in zip(traced.positions, arrays, wanted, strict=True):
        gradient = found[places.index(position)] if is_wanted else None
        if gradient is not None and not (
            isinstance(gradient, array_class)
            and gradient.dtype == array.dtype
            and gradient.shape == array.shape
        ):
            came = _text(gradient) if isinstance(gradient, array_class) else type_name(gradient)
            raise ArgumentError(
                f"{traced.subject(position)} must get a gradient of {_text(array)} from the "
                f"defvjp rule, got {came}. Return one like the input, in the same framework"
            )
        gradients.append(gradient)
    return gradients


def _text(array: Array) -> str:
    return array_text(printed_name(array.dtype), array.shape)
