"""What a generic kernel's function is traced for: a call's dtypes, ranks and static values."""

import inspect
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlhub._base.aliases import Argument, Extent
from dlhub._base.dtypes import DType
from dlhub._base.errors import ArgumentError, type_name
from dlhub._kernels.arguments import assign, is_loose_array
from dlhub._kernels.callers import Symbolic
from dlhub._kernels.core import KernelCore
from dlhub._kernels.values import array_type, checked_value, number_dtype, stands_for_array
from dlhub._signatures.binding import ArrayType, Bindings
from dlhub._signatures.parser import parse_signature
from dlhub._signatures.signature import ANY_SIZE, Axes, Dimension, Kind, Parameter, Signature
from dlhub._signatures.sizes import variables

_FLOAT32, _FLOAT64 = DType("float32"), DType("float64")
_SIZE_NAMES = "nmkpqrstuvw"


class NeedsValues(BaseException):
    """Ends a trace whose Python needs some sizes or scalars as numbers. It names them.

    It is no `Exception`, so that the traced function's own handlers let it through.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)


@dataclass(frozen=True)
class Form:
    """One variant of a generic kernel. Each item is an argument of its function, in order.

    A static one is the `repr` of its value, which tells 1 from True and from 1.0.
    """

    items: tuple[Parameter | str, ...]
    keywords: tuple[str, ...]  # the names by which the last ones are passed
    narrows: bool = False  # whether 64-bit results become 32-bit ones, as for JAX without x64

    @property
    def inputs(self) -> Signature:
        """The arguments that reach the compiled function."""
        return Signature(tuple(item for item in self.items if isinstance(item, Parameter)))

    def encoded(self) -> list[Any]:
        """As JSON."""
        items = [item if isinstance(item, str) else [str(item)] for item in self.items]
        return [items, self.keywords, *[True] * self.narrows]

    @staticmethod
    def decoded(data: list[Any]) -> "Form":
        items = (i if isinstance(i, str) else next(iter(parse_signature(*i))) for i in data[0])
        return Form(tuple(items), tuple(data[1]), *data[2:])

    def with_values(self, names: Collection[str], values: Sequence[Argument]) -> "Form":
        """With these sizes and scalars static. `values` has a call's argument for each item."""
        pairs = list(zip(self.items, values, strict=True))
        return replace(self, items=tuple(_with_values(names, *pair) for pair in pairs))

    def with_scalars(self) -> "Form":
        """With each 0-d float array as a scalar, which is how a tracer brings a Python float."""
        return replace(self, items=tuple(map(_as_scalar, self.items)))


def _with_values(names: Collection[str], item: Parameter | str, value: Argument) -> Parameter | str:
    if isinstance(item, str):
        return item
    if item.kind is Kind.SCALAR:
        return _static_scalar(item, value) if item.name in names else item

    def is_needed(size: Dimension) -> bool:
        return not isinstance(size, Axes) and any(name in names for name in variables(size))

    if not any(map(is_needed, item.shape)):
        return item
    sizes = zip(item.shape, _type_of(item.name, value).shape, strict=True)
    return replace(item, shape=tuple(int(n) if is_needed(size) else size for size, n in sizes))


def _static_scalar(parameter: Parameter, value: Argument) -> str:
    if isinstance(value, Symbolic):
        value.needed()
    number = checked_value("jit", replace(parameter, optional=False), value)
    if math.isnan(number):
        raise ArgumentError(
            f"{parameter.name} must not be NaN, since the function's Python depends on its value. "
            "Choose with np.where, so that it needn't be static"
        )
    return repr(number).replace("inf", "1e999")  # which is a literal


def _as_scalar(item: Parameter | str) -> Parameter | str:
    if isinstance(item, str) or item.shape or not item.is_float:
        return item
    return replace(item, kind=Kind.SCALAR)


class DeclaredForms:
    """Reads calls against the signature that the author gave."""

    def __init__(self, core: KernelCore, by_name: bool) -> None:
        assert core.signature is not None
        self._core, self._signature = core, core.signature
        self._keywords = tuple(parameter.name for parameter in core.signature) if by_name else ()

    def bind(self, args: tuple[Argument, ...], named: dict[str, Argument]) -> list[Argument]:
        return list(assign(self._core.name, self._signature, args, named, None))

    def form(self, args: tuple[Argument, ...], named: dict[str, Argument]) -> Form:
        values, bindings = self.bind(args, named), Bindings(self._core.name)
        items = (self._item(i, values, bindings) for i in range(len(values)))
        return Form(tuple(items), self._keywords)

    def _item(self, position: int, values: list[Argument], bindings: Bindings) -> Parameter | str:
        parameter, value = self._core.contract.parameter(position), values[position]
        subject = self._core.subject(position)
        if parameter.kind in (Kind.STR, Kind.ANY) or (value is None and parameter.optional):
            if parameter.kind is Kind.STR and not isinstance(value, str | None):
                raise ArgumentError(f"{subject} must be a str, got {type_name(value)}. Pass text")
            return _static(subject, value)
        parameter = replace(parameter, optional=False)
        if parameter.kind is Kind.SCALAR:
            return parameter
        if stands_for_array(parameter, value) or (not parameter.shape and _is_float(value)):
            given = ArrayType(number_dtype(self._core, values, position), ())
        else:
            given = _type_of(subject, value, parameter.type_text)
        dtype = bindings.bind_array(parameter, given)
        return replace(parameter, dtype=dtype, shape=tuple(self._axes(parameter, len(given.shape))))

    def _axes(self, parameter: Parameter, rank: int) -> Iterator[Dimension]:
        """Its shape, with a name for each axis of a run."""
        for size in parameter.shape:
            if not isinstance(size, Axes):
                yield size
                continue
            stem = size.name
            while f"{stem}0" in str(self._signature):
                stem += "_"
            for axis in range(rank - len(parameter.shape) + 1):
                yield ANY_SIZE if size.name == ANY_SIZE else f"{stem}{axis}"


class InferredForms:
    """Reads calls with no signature: equal sizes share a symbol, and a size of 1 is static."""

    def __init__(self, name: str, function: Callable[..., object], *, is_numpy: bool) -> None:
        self._name, self._python, self._is_numpy = name, inspect.signature(function), is_numpy

    def bind(self, args: tuple[Argument, ...], named: dict[str, Argument]) -> list[Argument]:
        bound = self._bound(args, named)
        return [*bound.args, *bound.kwargs.values()]

    def form(self, args: tuple[Argument, ...], named: dict[str, Argument]) -> Form:
        bound = self._bound(args, named)
        values = dict(zip(_names(bound), [*bound.args, *bound.kwargs.values()], strict=True))
        types = {
            name: _type_of(f"{self._name}: {name}", value)
            for name, value in values.items()
            if isinstance(value, ArrayType) or is_loose_array(value)
        }
        scalar = _FLOAT64 if any(each.dtype == _FLOAT64 for each in types.values()) else _FLOAT32
        symbols = _Symbols(values)

        def item(name: str) -> Parameter | str:
            if name in types:
                shape = tuple(map(symbols.of, types[name].shape))
                return Parameter(name, Kind.ARRAY, types[name].dtype, shape)
            if self._is_numpy and isinstance(values[name], np.floating):  # it keeps its dtype
                return Parameter(name, Kind.ARRAY, DType(values[name].dtype.name))
            if not _is_float(values[name]):
                return _static(f"{self._name}: {name}", values[name])
            default = getattr(self._python.parameters.get(name), "default", None)
            is_kept = type(default) is float and math.isfinite(default)
            return Parameter(name, Kind.SCALAR, scalar, default=default if is_kept else None)

        return Form(tuple(map(item, values)), tuple(bound.kwargs))

    def _bound(
        self, args: tuple[Argument, ...], named: dict[str, Argument]
    ) -> inspect.BoundArguments:
        try:
            bound = self._python.bind(*args, **named)
        except TypeError as error:
            raise ArgumentError(
                f"{self._name}: {error}. Call it as {self._name}{self._python}"
            ) from None
        bound.apply_defaults()
        return bound


class _Symbols:
    """One name for each different size. A tracer's sizes can be compared, but not hashed."""

    def __init__(self, taken: Sequence[str] | dict[str, Argument]) -> None:
        self._known: list[tuple[Extent, str]] = []
        self._taken = taken

    def of(self, size: Extent) -> int | str:
        if size == 1:
            return 1
        for known, name in self._known:
            if known == size:
                return name
        turn, letter = divmod(len(self._known), len(_SIZE_NAMES))
        name = f"{_SIZE_NAMES[letter]}{turn or ''}"
        while name in self._taken:
            name += "_"
        self._known.append((size, name))
        return name


def _names(bound: inspect.BoundArguments) -> Iterator[str]:
    """One for each of the positional arguments, and then of the others."""
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            yield from (f"{name}_{i}" for i in range(len(value)))
        else:
            yield from value if kind is inspect.Parameter.VAR_KEYWORD else [name]


def _type_of(subject: str, value: Argument, expected: str = "an array") -> ArrayType:
    """A call from another kernel's function brings only the types of its arrays."""
    return value if isinstance(value, ArrayType) else array_type(subject, value, expected)


def _is_float(value: Argument) -> bool:
    """A tracer's symbolic float counts."""
    if isinstance(value, Symbolic):
        return value.is_float
    if isinstance(value, np.generic) or is_loose_array(value):
        return isinstance(value, np.floating)
    return hasattr(value, "__float__") and not hasattr(value, "__index__")


def _static(subject: str, value: Argument) -> str:
    return repr(_plain(subject, value))


def _plain(subject: str, value: Argument) -> Argument:
    """The value in Python's own types."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, tuple):
        return tuple(_plain(subject, each) for each in value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if hasattr(value, "__index__") and not is_loose_array(value):
        return operator.index(value)
    raise ArgumentError(
        f"{subject} must be an array, a float, or a static int, bool, str, None or tuple of "
        f"those, got {type_name(value)}. Pass each array as an argument of its own, outside any "
        "container, and make a list of static values a tuple"
    )
