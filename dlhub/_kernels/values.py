"""The arguments that aren't arrays, checked and in the form in which they are passed."""

from collections.abc import Sequence

import numpy as np

from dlhub._arrays.reading import checked_framework, is_traced, read
from dlhub._arrays.registry import framework_of
from dlhub._arrays.stream_scope import StreamScope
from dlhub._base.aliases import Argument, Array
from dlhub._base.devices import CPU
from dlhub._base.dtypes import DType, parse_dtype, printed_name
from dlhub._base.errors import ArgumentError, ExchangeError, naming_errors, type_name
from dlhub._base.options import Options
from dlhub._base.text import array_text
from dlhub._exchange.conversion import Conversion
from dlhub._exchange.targets import resolve_target
from dlhub._kernels.core import KernelCore
from dlhub._signatures.binding import ArrayType
from dlhub._signatures.scalars import SCALAR_TYPES, checked_scalar
from dlhub._signatures.signature import Kind, Parameter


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


def check_traced_scalar(kernel: str, parameter: Parameter, array: Array) -> None:
    """What can be checked of a float scalar whose value isn't known yet."""
    dtype = printed_name(array.dtype)
    if tuple(array.shape) != () or not ("float" in dtype or "int" in dtype):
        raise ArgumentError(
            f"{kernel}: {parameter.name} must be a scalar of type {parameter.dtype}, got "
            f"{array_text(dtype, array.shape)}. Pass a float, or a 0-d array of one"
        )


def stands_for_array(
    parameter: Parameter, value: Argument, symbolic: tuple[type, ...] = ()
) -> bool:
    """Whether it is a number, given for a 0-d array that is only read."""
    is_number = type(value) in (bool, int, float, *symbolic)
    return is_number and parameter.kind is Kind.ARRAY and not (parameter.shape or parameter.access)


def number_dtype(core: KernelCore, values: Sequence[Argument], position: int) -> DType:
    """The dtype of the array that a number stands for. Other arrays fix a dtype variable."""
    dtype = core.contract.parameter(position).dtype
    if isinstance(dtype, DType):
        return dtype
    for other, value in enumerate(values):
        if core.contract.parameter(other).dtype == dtype and framework_of(value):
            return array_type(core.subject(other), value).dtype
    return DType({bool: "bool", int: "int32"}.get(type(values[position]), "float32"))


def number_as_array(core: KernelCore, values: Sequence[Argument], position: int) -> Array:
    """In NumPy. It is checked as a scalar of that dtype would be."""
    dtype, subject = number_dtype(core, values, position), core.subject(position)
    if dtype not in SCALAR_TYPES:
        raise ArgumentError(f"{subject} must be {dtype}[], got a number. Pass a 0-d array")
    return np.array(checked_scalar(subject, dtype, values[position]), str(dtype))


def array_type(subject: str, array: Array, expected: str = "an array") -> ArrayType:
    """The dtype and shape of any array, also one that is traced or sharded."""
    framework = checked_framework(subject, array, expected)
    if not is_traced(array) and not (framework.sharding and framework.sharding.is_sharded(array)):
        with naming_errors(subject), StreamScope() as scope:
            source = read(array, framework, scope)
        return ArrayType(source.dtype, source.shape)
    if (dtype := parse_dtype(printed_name(array.dtype))) is None:
        raise ExchangeError(
            f"{subject} must have a dtype that DLPack has, got {array.dtype}. Cast it"
        )
    return ArrayType(dtype, tuple(array.shape))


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
            "tracing or differentiating. Make it static, or declare it as a 0-d array: int32[]"
        )
    with naming_errors(subject), StreamScope() as scope:
        source = read(value, framework, scope)
        if source.shape != () or source.device != CPU:
            return value
        return Conversion(value, framework, resolve_target("numpy"), Options(), scope).run()[()]
