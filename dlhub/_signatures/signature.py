"""A kernel's parameters, as frozen records that print in the signature language."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from dlhub._base.dtypes import DType
from dlhub._signatures.sizes import Size, variables

ANY_SIZE = "_"


class Kind(enum.IntEnum):
    """What a parameter takes. The native launcher uses the same numbers."""

    ARRAY = 0
    SCALAR = 1
    STR = 2
    STREAM = 3
    ANY = 4


class Access(enum.StrEnum):
    """Whether a kernel reads a parameter, writes it, or both. Each value is its keyword."""

    IN = ""
    OUT = "out"
    INOUT = "inout"


class Strides(enum.StrEnum):
    """The layouts that a kernel takes for an array. Each value is its keyword."""

    PACKED = ""
    PITCHED = "pitched"
    STRIDED = "strided"


@dataclass(frozen=True)
class Axes:
    """`*s`: any number of axes. Under the name `_` they are tied to no other parameter's."""

    name: str

    def __str__(self) -> str:
        return f"*{self.name}"


Dimension: TypeAlias = Size | Axes
Default: TypeAlias = bool | int | float | str | None


@dataclass(frozen=True)
class Parameter:
    """One parameter of a signature: its name, its type, and what the kernel does to it."""

    name: str
    kind: Kind
    dtype: DType | str | None = None  # a string is a dtype variable
    shape: tuple[Dimension, ...] = ()
    access: Access = Access.IN
    strides: Strides = Strides.PACKED
    on_host: bool = False
    optional: bool = False
    default: Default = None

    @property
    def is_written(self) -> bool:
        return self.access is not Access.IN

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, DType) and "float" in str(self.dtype)

    @property
    def is_float_scalar(self) -> bool:
        return self.kind is Kind.SCALAR and self.is_float

    @property
    def may_be_omitted(self) -> bool:
        return self.optional or self.default is not None or self.kind is Kind.STREAM

    @property
    def type_text(self) -> str:
        if self.kind is Kind.ARRAY:
            return f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return str(self.dtype) if self.kind is Kind.SCALAR else self.kind.name.lower()

    def __str__(self) -> str:
        words = (self.access, "cpu" if self.on_host else "", self.strides, self.name)
        text = f"{' '.join(filter(None, words))}: {self.type_text}"
        if self.optional:
            text += " | None"
        return text if self.default is None else f"{text} = {self.default!r}"


@dataclass(frozen=True, repr=False)
class Signature:
    """The parameters in the function's own order. `str()` of it parses back."""

    _parameters: tuple[Parameter, ...]

    @cached_property
    def _inputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p in self if p.access is not Access.OUT)

    @cached_property
    def _outputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p in self if p.access is Access.OUT)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def __repr__(self) -> str:
        return f"Signature({str(self)!r})"


def inputs_of(signature: Signature) -> tuple[Parameter, ...]:
    """The parameters that the function reads: all but the `out` ones."""
    return signature._inputs


def outputs_of(signature: Signature) -> tuple[Parameter, ...]:
    """The `out` parameters, which dlhub allocates if they are left out."""
    return signature._outputs


def variables_of(parameter: Parameter) -> list[str]:
    """The names in its dtype and its shape, in order, each once."""
    names = [parameter.dtype] if isinstance(parameter.dtype, str) else []
    for dimension in parameter.shape:
        names += [dimension.name] if isinstance(dimension, Axes) else variables(dimension)
    return list(dict.fromkeys(names))
