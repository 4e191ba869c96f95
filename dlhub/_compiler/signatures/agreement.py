"""A given signature may rename what the TIR declares and narrow it, but never contradict it."""

import collections
from collections.abc import Sequence
from typing import NoReturn

from dlhub._base.errors import ArgumentError
from dlhub._compiler.analysis.polynomials import Poly, Symbol, poly
from dlhub._signatures.signature import ANY_SIZE, Axes, Kind, Parameter, Signature
from dlhub._signatures.sizes import Size, evaluate, has_extremes, variables


def check_agreement(kernel: str, given: Signature, declared: Sequence[Parameter]) -> None:
    if len(given) != len(declared):
        raise ArgumentError(
            f"{kernel}: the signature must have the function's {len(declared)} parameters, got "
            f"{len(given)}. Start from '{Signature(tuple(declared))}'"
        )

    def refuse(parameter: Parameter, wanted: Parameter) -> NoReturn:
        raise ArgumentError(
            f"{kernel}: the signature must agree with the TIR's '{wanted}', got '{parameter}'. "
            f"Start from '{Signature(tuple(declared))}'"
        )

    symbols: dict[str, Poly] = collections.defaultdict(lambda: poly(Symbol()))

    def value(size: Size) -> Poly:
        if has_extremes(size):
            return symbols[str(size)]
        return poly(Symbol() if size == ANY_SIZE else evaluate(size, symbols))

    renamed: dict[str, Poly] = {}  # each of the TIR's sizes in the signature's terms
    sizes: list[tuple[Parameter, Parameter, Size, Size]] = []
    for parameter, wanted in zip(given, declared, strict=True):
        if not _has_same_type(parameter, wanted):
            refuse(parameter, wanted)
        if wanted.kind is Kind.SCALAR:
            renamed[wanted.name] = symbols[parameter.name]
        for size, wanted_size in zip(parameter.shape, wanted.shape, strict=True):
            if isinstance(size, Axes) or isinstance(wanted_size, Axes):
                refuse(parameter, wanted)
            # Polynomials can't compare a minimum. The compiled function checks those sizes.
            if wanted_size != ANY_SIZE and not has_extremes(wanted_size):
                sizes.append((parameter, wanted, size, wanted_size))
    # A size that stands alone says what its variable is now called, so those go first.
    for parameter, wanted, size, wanted_size in sorted(sizes, key=lambda s: type(s[3]) is not str):
        actual = value(size)
        if isinstance(wanted_size, str):
            renamed.setdefault(wanted_size, actual)
        for old, new in zip(variables(wanted_size), variables(size), strict=False):
            renamed.setdefault(old, symbols[new])
        is_bound = renamed.keys() >= set(variables(wanted_size))
        if not is_bound or poly(evaluate(wanted_size, renamed)) != actual:
            refuse(parameter, wanted)


def _has_same_type(parameter: Parameter, wanted: Parameter) -> bool:
    if wanted.kind is Kind.ANY:
        return parameter.kind in (Kind.ANY, Kind.STR, Kind.STREAM)
    return (
        (parameter.kind, parameter.dtype) == (wanted.kind, wanted.dtype)
        and len(parameter.shape) == len(wanted.shape)
        and not (parameter.optional or parameter.on_host)
    )
