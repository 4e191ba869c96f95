"""Matching a call's arguments to a signature's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dlhub._arrays.framework import Framework
from dlhub._arrays.reading import is_traced
from dlhub._arrays.registry import framework_of
from dlhub._base.aliases import Argument, Array, FrameworkLike, StreamLike
from dlhub._base.errors import ArgumentError, suggestion
from dlhub._exchange.trees import Tree, is_array
from dlhub._kernels.core import KernelCore
from dlhub._signatures.signature import Access, Kind, Parameter, Signature, inputs_of, outputs_of


class _Omitted:
    """The type of `OMITTED`."""

    def __repr__(self) -> str:
        return "OMITTED"


OMITTED: Argument = _Omitted()
"""In place of an output that dlhub is to allocate."""


@dataclass(frozen=True)
class Invocation:
    """One call, with a value for each parameter in the function's own order."""

    core: KernelCore
    values: tuple[Argument, ...]
    to: FrameworkLike = None
    copy: bool | None = None
    stream: StreamLike = None


def assign(
    kernel: str,
    signature: Signature | None,
    args: tuple[Argument, ...],
    named: dict[str, Argument],
    out: Argument,
) -> tuple[Argument, ...]:
    if signature is None:
        if named or out is not None:
            raise ArgumentError(
                f"{kernel} has no signature, so it takes its arguments by position, got "
                f"{next(iter(named), 'out')}=. Add one: dlhub.kernel(function, 'x: f32[n], ...')"
            )
        return args

    def wrong(problem: str) -> ArgumentError:
        return ArgumentError(f"{kernel}: {problem}. Call it as {kernel}({signature})")

    in_order = (
        tuple(signature) if _lists_outputs(signature, args, named, out) else inputs_of(signature)
    )
    if len(args) > len(in_order):
        raise wrong(f"takes {_count(signature)}, got {len(args)}")
    given = {parameter.name: value for parameter, value in zip(in_order, args, strict=False)}
    pairs = list(named.items())
    if out is not None:
        outputs = list(out) if isinstance(out, tuple | list) else [out]
        if len(outputs) != len(outputs_of(signature)):
            raise wrong(f"out must hold {len(outputs_of(signature))} arrays, got {len(outputs)}")
        pairs += zip([parameter.name for parameter in outputs_of(signature)], outputs, strict=True)
    names = [parameter.name for parameter in signature]
    for name, value in pairs:
        if name not in names:
            raise wrong(f"has no parameter {name!r}.{suggestion(name, names)}".removesuffix("."))
        if name in given:
            raise wrong(f"{name} was given twice")
        given[name] = value

    for parameter in inputs_of(signature):
        if parameter.name not in given and not parameter.may_be_omitted:
            raise wrong(f"{parameter.name} is missing: takes {_count(signature)}, got {len(given)}")
    return tuple(_value(parameter, given) for parameter in signature)


def _value(parameter: Parameter, given: dict[str, Argument]) -> Argument:
    if parameter.access is not Access.OUT:
        return given.get(parameter.name, parameter.default)
    value = given.get(parameter.name, OMITTED)
    return OMITTED if value is None and not parameter.optional else value


def _lists_outputs(
    signature: Signature, args: tuple[Argument, ...], named: dict[str, Argument], out: Argument
) -> bool:
    """Whether the positional arguments are in TVM's own order, outputs among them."""
    if out is not None or not outputs_of(signature):
        return False
    inputs = inputs_of(signature)
    if len(args) > len(inputs) or any(p.name in named for p in inputs[: len(args)]):
        return True
    first = tuple(signature).index(outputs_of(signature)[0])
    if first >= len(args) or inputs[first].kind in (Kind.ARRAY, Kind.ANY):
        return False
    # An array where a scalar would be, as in k(x, y) for "x, out y, alpha = 1.0".
    return framework_of(args[first]) is not None and getattr(args[first], "shape", None) != ()


def _count(signature: Signature) -> str:
    inputs = len(inputs_of(signature))
    text = f"{inputs} argument{'s' * (inputs != 1)}"
    return f"{text}, or {len(signature)} with its outputs" if outputs_of(signature) else text


def is_loose_array(leaf: Argument) -> bool:
    """Whether something that no signature describes goes as a tensor, as it does in tvm_ffi."""
    return not isinstance(leaf, np.generic | bytearray) and is_array(leaf)


def arrays_in(invocation: Invocation) -> Iterator[tuple[Array, Framework]]:
    """Each array among the arguments, with its framework. A traced float scalar counts."""
    for position, value in enumerate(invocation.values):
        parameter = invocation.core.contract.parameter(position)
        leaves = [value] if parameter.kind is Kind.ARRAY else []
        if parameter.is_float_scalar and is_traced(value):
            leaves = [value]
        elif parameter.kind is Kind.ANY:
            leaves = list(filter(is_loose_array, Tree(parameter.name, value).leaves))
        yield from ((leaf, framework) for leaf in leaves if (framework := framework_of(leaf)))
