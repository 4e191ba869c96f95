"""What a generic kernel is made from, checked when it is made."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from dlhub._base.errors import ArgumentError
from dlhub._kernels.kernel import Kernel
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.signature import Kind, Parameter, Signature

Tracer: TypeAlias = "functools.partial[Kernel]"
"""Makes the kernel for a `Template` and a `Form`. Its keywords are `options` and `copy`."""


@dataclass(frozen=True)
class Template:
    """A function, its signature if it has one, and the way to trace it."""

    name: str
    function: Callable[..., object]
    signature: Signature | None
    by_name: bool  # whether the signature's parameters go to the function as keywords
    trace: Tracer
    is_numpy: bool = False  # whether it is written as NumPy, for `jit`, and not in te


def is_python_function(source: object) -> bool:
    return (
        inspect.isfunction(source) or inspect.ismethod(source) or type(source) is functools.partial
    )


def checked_template(
    function: Callable[..., object], signature: Signature | None, trace: Tracer
) -> Template:
    name = str(getattr(getattr(function, "func", function), "__name__", "kernel"))
    if signature is None:
        return Template(name, function, None, False, trace)
    for parameter in signature:
        if parameter.is_written or parameter.on_host or parameter.kind is Kind.STREAM:
            raise ArgumentError(
                f"{name}: a generic kernel's signature lists the inputs of its function, got "
                f"'{parameter}'. Leave it out: the function's results are the outputs"
            )
    python, names = inspect.signature(function), [parameter.name for parameter in signature]
    by_name = _takes(python, **dict.fromkeys(names))
    if not by_name and not _takes(python, *names):
        raise ArgumentError(
            f"{name}: the signature must list the parameters of {name}{python}, got "
            f"({signature}). Give it one for each"
        )
    own = (
        [python.parameters[each] for each in names if each in python.parameters] if by_name else []
    )
    defaults = {each.name: each.default for each in own}
    filled = Signature(tuple(_with_default(p, defaults.get(p.name, ...)) for p in signature))
    return Template(name, function, parse_signature(str(filled)), by_name, trace)


def _takes(python: inspect.Signature, /, *args: object, **named: object) -> bool:
    try:
        python.bind(*args, **named)
    except TypeError:
        return False
    return True


def _with_default(parameter: Parameter, default: object) -> Parameter:
    """The function's own default serves where the signature has none."""
    if parameter.may_be_omitted:
        return parameter
    if default is None:
        return replace(parameter, optional=True)
    is_literal = isinstance(default, bool | int | float | str) and parameter.kind is not Kind.ARRAY
    return replace(parameter, default=default) if is_literal else parameter  # type: ignore[arg-type]
