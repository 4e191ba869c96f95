"""Which buffers are `out` and which `inout`: what is proved, and then what the user has said."""

from collections.abc import Sequence
from dataclasses import replace

from dlhub._base.errors import ArgumentError, suggestion
from dlhub._compiler.analysis.usage import Usage
from dlhub._signatures.signature import Access, Kind, Parameter


def named_positions(
    kernel: str, parameters: Sequence[Parameter], outputs: Sequence[str | int]
) -> set[int]:
    names, positions = [parameter.name for parameter in parameters], set()
    for output in outputs:
        if isinstance(output, str) and output in names:
            positions.add(names.index(output))
        elif isinstance(output, int) and -len(names) <= output < len(names):
            positions.add(output % len(names))
        else:
            raise ArgumentError(
                f"{kernel}: outputs= must name parameters, got {output!r}."
                f"{suggestion(str(output), names)} Use one of {', '.join(names)}, or a position"
            )
    return positions


def with_access(
    kernel: str, parameter: Parameter, usage: Usage, *, named: bool | None
) -> Parameter:
    """`named` is whether `outputs=` names the parameter, or None without that option."""
    if usage.escapes and named is None:
        raise ArgumentError(
            f"{kernel}: {parameter.name} is passed to another function, so what is written can't "
            "be told from the TIR. Name the written buffers with outputs=, or give a signature"
        )
    if named:
        _check_written(kernel, parameter, usage, "outputs= names")
        return replace(parameter, access=Access.INOUT if usage.is_updated else Access.OUT)
    if usage.is_stored:
        return replace(parameter, access=Access.OUT if usage.is_filled else Access.INOUT)
    return parameter


def check_access(kernel: str, parameter: Parameter, usage: Usage, *, named: bool) -> None:
    """A signature may say what can't be proved, but not what the TIR contradicts."""
    if named or parameter.is_written:
        _check_written(
            kernel, parameter, usage, "outputs= names" if named else "the signature writes"
        )
    if (usage.is_stored or named) and not parameter.is_written:
        word = "out" if usage.is_filled else "inout"
        raise ArgumentError(
            f"{kernel}: the function writes {parameter.name}, but the signature only reads it. "
            f"Declare it '{word} {parameter.name}'"
        )
    if parameter.access is Access.OUT and usage.is_updated:
        raise ArgumentError(
            f"{kernel}: the signature makes {parameter.name} out, but the function may read it "
            f"before writing it, or scatters to it. Declare it 'inout {parameter.name}'"
        )


def _check_written(kernel: str, parameter: Parameter, usage: Usage, source: str) -> None:
    if not (usage.is_stored or usage.escapes):
        what = "the function never writes" if parameter.kind is Kind.ARRAY else "is not an array"
        raise ArgumentError(
            f"{kernel}: {source} {parameter.name}, which {what}. Name only buffers that it writes"
        )
