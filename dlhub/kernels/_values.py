"""The arguments that aren't arrays, checked and in the form in which they are passed."""

import numpy as np

from dlhub._arrays.reading import read
from dlhub._arrays.registry import framework_of
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import Argument
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError, naming_errors, type_name
from dlhub._base.options import Options
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.targets import resolve_target
from dlhub.kernels._scalars import checked_scalar
from dlhub.kernels._signature import Kind, Parameter


def checked_value(kernel: str, parameter: Parameter, value: Argument) -> Argument:
    """The value of a scalar or `str` parameter."""
    subject = f"{kernel}: {parameter.name}"
    if value is None and parameter.optional:
        return None
    if parameter.kind is Kind.STR:
        if not isinstance(value, str):
            raise ArgumentError(f"{subject} must be a str, got {type_name(value)}. Pass text")
        return str(value)
    assert isinstance(parameter.dtype, DType)
    return checked_scalar(subject, parameter.dtype, _number_in(subject, value))


def as_packed(value: Argument) -> Argument:
    """A checked scalar as a packed call takes it, which has signed integers only."""
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _number_in(subject: str, value: Argument) -> Argument:
    """A 0-d array on the host stands for its number."""
    if isinstance(value, np.generic | bytes) or (framework := framework_of(value)) is None:
        return value
    if framework.is_traced(value):
        raise ArgumentError(
            f"{subject} must be a plain number, got a {type_name(value)} that {framework.name} is "
            "tracing or differentiating. Make it static, or declare it as a 0-d array: float32[]"
        )
    with naming_errors(subject), StreamScope() as scope:
        source = read(value, framework, scope)
        if source.shape != () or source.device != CPU:
            return value
        return Conversion(value, framework, resolve_target("numpy"), Options(), scope).run()[()]
