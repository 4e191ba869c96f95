"""Floats of 8 and 16 bits, converted as `ml_dtypes` does, by arithmetic on their bits.

TVM's own passes drop a cast to such a type, misread float8's zero, and crash on some vectors.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import ir, tirx

from dlhub._compiler.arithmetic.terms import converted, filled, let, like, reinterpreted
from dlhub._compiler.tir.aliases import Expr
from dlhub._compiler.tir.dtypes import bits_of, element_of, is_narrow_float, with_element
from dlhub._compiler.tir.nodes import dtype_of, is_buffer
from dlhub._compiler.tir.rewrites import with_scalar_types

_MANTISSA, _BIAS = 23, 127  # of a float32
_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_SCALE = "float8_e8m0fnu"  # a power of two, with no sign and no zero


@dataclass(frozen=True)
class _Float8:
    """A format with a sign bit. Each code is that of a positive number."""

    mantissa: int
    lowest_exponent: int  # of a normal number
    highest_code: int  # of a finite one
    overflow_code: int
    nan_code: int

    @staticmethod
    @cache
    def named(name: str) -> "_Float8":
        limits: Any = ml_dtypes.finfo(name)  # type: ignore[no-untyped-call]
        codes = (code_of(number, name) for number in (float(limits.max), math.inf, math.nan))
        return _Float8(int(limits.nmant), int(limits.minexp), *codes)

    @property
    def has_negative_zero(self) -> bool:
        """Otherwise that code is the one NaN."""
        return self.nan_code != 0x80

    @property
    def rebias(self) -> int:
        return _BIAS - 1 + self.lowest_exponent


def code_of(number: float, element: str) -> int:
    """The bits of a number that is rounded to a narrow float."""
    with np.errstate(all="ignore"):
        return int(np.array(number).astype(element).view(f"uint{bits_of(element)}"))


def widened(value: Expr) -> Expr:
    """A bfloat16 or a float8 as a float32."""
    element = element_of(dtype_of(value))
    code = converted(reinterpreted(value, _storage(element)), "uint32")
    if element == "bfloat16":
        return reinterpreted(code << like(code, 16), "float32")
    if element == _SCALE:
        return reinterpreted(let(_from_scale, code), "float32")
    return reinterpreted(let(lambda c: _from_float8(c, _Float8.named(element)), code), "float32")


def rounded(value: Expr, element: str) -> Expr:
    """A float32 as the nearest bfloat16 or float8, with ties to even."""
    bits = reinterpreted(value, "uint32")
    if element == "bfloat16":
        code = let(_to_bfloat16, bits)
    elif element == _SCALE:
        code = let(_to_scale, bits)
    else:
        code = let(lambda b: _to_float8(b, _Float8.named(element)), bits)
    return reinterpreted(converted(code, _storage(element)), element)


def with_wide_scalars(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM can't unpack a bfloat16 argument, so it takes a float64 and rounds that."""
    scalars = {i: dtype_of(x) for i, x in enumerate(function.params) if not is_buffer(x)}
    return with_scalar_types(function, {i: "float64" for i in scalars if scalars[i] == "bfloat16"})


def stored_as_bits(function: tirx.PrimFunc, native: Collection[str]) -> tirx.PrimFunc:
    """An expanded function, with unsigned integers in place of the floats that aren't `native`."""

    def is_foreign(dtype: str) -> bool:
        return is_narrow_float(dtype) and element_of(dtype) not in native and bits_of(dtype) >= 8

    def retyped(kind: ir.PrimType) -> ir.PrimType:
        dtype = str(kind.dtype)
        return ir.PrimType(with_element(dtype, _storage(dtype))) if is_foreign(dtype) else kind

    renamed: dict[Expr, Expr] = {}

    def rebuilt(node: Expr) -> Expr:
        """These take their types only when they are made."""
        if not is_foreign(dtype := dtype_of(node)) or is_buffer(node):
            return node
        match node:
            case ir.Var():
                return renamed.setdefault(node, ir.Var(node.name, retyped(node.ty)))
            case ir.Call():
                return ir.Call(node.op, node.args, node.attrs, ret_ty=retyped(node.ty))
            case tirx.FloatImm():
                return tirx.const(code_of(node.value, dtype), _storage(dtype))
            case tirx.Select():
                return tirx.Select(node.condition, node.true_value, node.false_value)
            case tirx.Broadcast():
                return tirx.Broadcast(node.value, node.lanes)
            case tirx.Shuffle():
                return tirx.Shuffle(node.vectors, node.indices)
        return tirx.Let(node.var, node.value, node.body)

    kinds = (ir.Var, ir.Call, tirx.FloatImm, tirx.Select, tirx.Broadcast, tirx.Shuffle, tirx.Let)
    return tvm_ffi.structural_map(function, [(ir.PrimType, retyped), (kinds, rebuilt)])


def _storage(dtype: str) -> str:
    return f"uint{bits_of(dtype)}"


def _select(condition: Expr, if_true: Expr | int, if_false: Expr | int) -> Expr:
    """Between codes."""
    dtype = with_element(dtype_of(condition), "uint32")
    sides = (filled(dtype, side) if isinstance(side, int) else side for side in (if_true, if_false))
    return tirx.Select(condition, *sides)


def _shortened(bits: Expr, dropped: int) -> Expr:
    """Without its lowest bits, rounded to the nearest, with ties to even."""
    is_odd = (bits >> like(bits, dropped)) & like(bits, 1)
    return (bits + like(bits, 2 ** (dropped - 1) - 1) + is_odd) >> like(bits, dropped)


def rounded_to_odd(wide: Expr) -> Expr:
    """A float32 whose last bit is set if it is inexact, so that it rounds as `wide` would."""

    def corrected(nearest: Expr) -> Expr:
        bits, back = reinterpreted(nearest, "uint32"), converted(nearest, "float64")
        is_beyond, is_short = tirx.abs(back) > tirx.abs(wide), tirx.abs(back) < tirx.abs(wide)
        odd = _select(is_beyond, bits - like(bits, 1), bits) | like(bits, 1)
        return reinterpreted(_select(tirx.Or(is_beyond, is_short), odd, bits), "float32")

    return let(corrected, converted(wide, "float32"))


def _to_bfloat16(bits: Expr) -> Expr:
    is_nan = (bits & like(bits, _MAGNITUDE)) > like(bits, _INFINITY)
    return _select(is_nan, (bits | like(bits, _NAN)) >> like(bits, 16), _shortened(bits, 16))


def _from_float8(code: Expr, kind: _Float8) -> Expr:
    magnitude, sign = code & like(code, 0x7F), (code & like(code, 0x80)) << like(code, 24)
    shift = like(code, _MANTISSA - kind.mantissa)
    bits = (magnitude << shift) + like(code, kind.rebias << _MANTISSA)
    steps = converted(converted(magnitude, "int32"), "float32")
    subnormal = steps * like(steps, 2.0 ** (kind.lowest_exponent - kind.mantissa))
    is_subnormal = magnitude < like(code, 1 << kind.mantissa)
    bits = _select(is_subnormal, reinterpreted(subnormal, "uint32"), bits)
    if not kind.has_negative_zero:
        return _select(tirx.EQ(code, like(code, kind.nan_code)), _NAN, bits | sign)
    bits = _select(magnitude > like(code, kind.highest_code), _NAN, bits)
    if kind.overflow_code != kind.nan_code:
        bits = _select(tirx.EQ(magnitude, like(code, kind.overflow_code)), _INFINITY, bits)
    return bits | sign


def _to_float8(bits: Expr, kind: _Float8) -> Expr:
    magnitude, sign = bits & like(bits, _MAGNITUDE), (bits >> like(bits, 24)) & like(bits, 0x80)
    normal = _shortened(magnitude, _MANTISSA - kind.mantissa)
    normal -= like(bits, kind.rebias << kind.mantissa)
    # Added to this power of two, a small number is rounded to a whole count of subnormal steps.
    exponent = _MANTISSA + kind.lowest_exponent - kind.mantissa
    size = reinterpreted(magnitude, "float32")
    subnormal = reinterpreted(tirx.Add(size, like(size, 2.0**exponent)), "uint32")
    subnormal -= like(bits, (exponent + _BIAS) << _MANTISSA)
    is_subnormal = magnitude < like(bits, (kind.lowest_exponent + _BIAS) << _MANTISSA)

    def signed(code: Expr) -> Expr:
        finite = _select(code > like(bits, kind.highest_code), kind.overflow_code, code)
        whole = _select(magnitude > like(bits, _INFINITY), kind.nan_code, finite) | sign
        is_zero = tirx.EQ(code, like(bits, 0))
        return whole if kind.has_negative_zero else _select(is_zero, 0, whole)

    return let(signed, _select(is_subnormal, subnormal, normal))


def _from_scale(code: Expr) -> Expr:
    power = _select(tirx.EQ(code, like(code, 0)), 1 << 22, code << like(code, _MANTISSA))
    return _select(tirx.EQ(code, like(code, 0xFF)), _NAN, power)


def _to_scale(bits: Expr) -> Expr:
    nearest = (bits + like(bits, 1 << 22)) >> like(bits, _MANTISSA)
    code = _select(bits < like(bits, 3 << 21), 0, nearest)
    has_none = tirx.Or(tirx.EQ(bits, like(bits, 0)), bits >= like(bits, _INFINITY))
    return _select(has_none, 0xFF, code)
