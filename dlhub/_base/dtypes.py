"""Element types, as DLPack encodes them and TVM names them."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from dlhub._base.errors import ArgumentError, suggestion, type_name

INT, UINT, FLOAT, HANDLE, BFLOAT, COMPLEX, BOOL = range(7)
BCOMPLEX = 18

_FLOAT8_KINDS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
SCALARS: dict[str, tuple[int, int]] = {
    **{f"int{bits}": (INT, bits) for bits in (1, 2, 4, 8, 16, 32, 64, 128)},
    **{f"uint{bits}": (UINT, bits) for bits in (1, 2, 4, 8, 16, 32, 64, 128)},
    **{f"float{bits}": (FLOAT, bits) for bits in (16, 32, 64, 128)},
    **{f"complex{bits}": (COMPLEX, bits) for bits in (32, 64, 128)},
    **{f"float8_{kind}": (code, 8) for code, kind in enumerate(_FLOAT8_KINDS, 7)},
    "handle": (HANDLE, 64),
    "bfloat16": (BFLOAT, 16),
    "bool": (BOOL, 8),
    "float6_e2m3fn": (15, 6),
    "float6_e3m2fn": (16, 6),
    "float4_e2m1fn": (17, 4),
    "bcomplex32": (BCOMPLEX, 32),
}
_NAMES = {encoding: name for name, encoding in SCALARS.items()}
_SHORT_PREFIXES = {"i": "int", "u": "uint", "f": "float", "fp": "float", "bf": "bfloat"}
_ALIASES = {
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "float": "float64",
    "int": "int64",
    "long": "int64",
    "complex": "complex128",
    "c64": "complex64",
    "c128": "complex128",
    "bool_": "bool",
}
_MAX_LANES = 0xFFFF


@dataclass(frozen=True, init=False, repr=False, eq=False)
class DType:
    """An element type, from a name or any framework's dtype.

    >>> import numpy as np
    >>> DType("f32"), DType(np.uint8).bits, DType("float32x4").lanes
    (DType('float32'), 8, 4)
    """

    __module__ = "dlhub"

    code: int
    """DLPack's number for its kind, such as 2 for floats."""
    bits: int
    """The width of one lane."""
    lanes: int
    """The numbers in one element: 1, unless it is a vector."""

    def __new__(cls, dtype: object) -> "DType":
        if isinstance(dtype, DType):
            return dtype
        name = _name_of(dtype)
        if found := parse_dtype(name):
            return found
        raise ArgumentError(
            f"unknown dtype {name!r}.{suggestion(name.lower(), SCALARS)} "
            "Use a name such as 'float32', 'bf16' or 'float32x4'"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DType):
            return NotImplemented
        return self is other or encode_dtype(self) == encode_dtype(other)

    def __hash__(self) -> int:
        return hash(encode_dtype(self))

    def __reduce__(self) -> tuple[object, ...]:
        return DType, (str(self),)

    def __str__(self) -> str:
        name = _NAMES[self.code, self.bits]
        return name if self.lanes == 1 else f"{name}x{self.lanes}"

    def __repr__(self) -> str:
        return f"DType({str(self)!r})"


def encode_dtype(dtype: DType) -> tuple[int, int, int]:
    """The fields of a `DLDataType`."""
    return dtype.code, dtype.bits, dtype.lanes


def scalar_of(dtype: DType) -> DType:
    """The type of one lane."""
    return decode_dtype(dtype.code, dtype.bits, 1)


@functools.lru_cache(maxsize=256)
def decode_dtype(code: int, bits: int, lanes: int) -> DType:
    dtype = object.__new__(DType)
    vars(dtype).update(code=code, bits=bits, lanes=lanes)
    return dtype


def parse_dtype(text: str) -> DType | None:
    name, lanes = text.strip().lower(), 1
    if vector := re.fullmatch(r"(.*(?:\d|fn|fnu|fnuz|bool))_?x(\d{1,5})", name):
        name, lanes = vector[1], int(vector[2])
    if short := re.fullmatch(r"(i|u|f|fp|bf)(\d\w*)", name):
        name = _SHORT_PREFIXES[short[1]] + short[2]
    encoding = SCALARS.get(_ALIASES.get(name, name))
    return decode_dtype(*encoding, lanes) if encoding and 1 <= lanes <= _MAX_LANES else None


def printed_name(dtype: object) -> str:
    """Some frameworks' dtypes print as "framework.name"."""
    return str(dtype).rpartition(".")[2]


def _name_of(dtype: object) -> str:
    if isinstance(dtype, str):
        return str(dtype)
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    if isinstance(dtype, np.dtype):
        # NumPy's float128 is the platform's long double, not DLPack's IEEE quadruple.
        return "longdouble" if dtype.type is np.longdouble else dtype.name
    if type(dtype).__name__.lower() in ("dtype", "datatype"):
        return printed_name(dtype)
    raise ArgumentError(f"a dtype must be a name or a framework's dtype, got {type_name(dtype)}")


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
STANDARD_DTYPES = frozenset(
    map(DType, ["bool", *_INTEGERS, "float32", "float64", "complex64", "complex128"])
)
