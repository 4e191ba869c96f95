"""The PTX of a cast on a GPU. It needs no CUDA toolkit, and gives the values of the host's cast.

A thread loads a few elements, converts them and stores them, and then moves on by the size of the
grid. An element's bits are in a 64-bit register, and a complex one's in two. Floats of at most
8 bits go through tables that NumPy fills, so their rounding is not written a second time.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dlhub._arrays.numpy_casts import cast_patterns, cast_steps, rounds_once
from dlhub._base.dtypes import BCOMPLEX, BOOL, COMPLEX, INT, UINT, DType
from dlhub._cuda.ptx import THREADS

ENTRY = "dlhub_cast"


class Storage(NamedTuple):
    """How the elements on one side of a cast are stored."""

    dtype: DType
    is_packed: bool = False  # several to a byte

    @property
    def parts(self) -> int:
        return 2 if self.dtype.code in (COMPLEX, BCOMPLEX) else 1

    @property
    def part(self) -> DType:
        """The real dtype of each part."""
        if self.parts == 1:
            return self.dtype
        return DType("bfloat16" if self.dtype.code == BCOMPLEX else f"float{self.dtype.bits // 2}")

    @property
    def part_bytes(self) -> int:
        return max(self.part.bits // 8, 1)

    @property
    def stride_unit(self) -> int:
        """One element's stride, in bits if they are packed and else in bytes."""
        return self.dtype.bits if self.is_packed else self.parts * self.part_bytes


class CastForm(NamedTuple):
    """All that a cast's code depends on.

    The kernel's parameters are the addresses of the destination, the source and the flag, and the
    number of elements. Then each axis, innermost first, has its size and its two strides.
    """

    source: Storage
    destination: Storage  # row-major, if it is packed
    rank: int
    checks: bool  # it sets the flag if an integer doesn't fit
    writes: bool

    @property
    def group(self) -> int:
        """The elements that a thread takes at once. Eight packed ones are whole bytes."""
        return 8 if self.destination.is_packed else 4


def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.code == BOOL:
        return 0, 1
    half = 1 << (dtype.bits - 1)
    return (-half, half - 1) if dtype.code == INT else (0, 2 * half - 1)


def cast_code(form: CastForm) -> str:
    parameters = ["to", "from", "flag", "count"]
    parameters += [f"{name}{axis}" for axis in range(form.rank) for name in ("size", "put", "get")]
    elements, per_block = range(form.group), THREADS * form.group
    tables, conversion = _conversion(form)
    body = [
        f".reg .b64 {', '.join(f'%{name}' for name in parameters)}",
        ".reg .b64 %first, %advance, %index, %outer, %at, %value, %wide, %bits, %mask",
        f".reg .b64 %place<{form.group}>, %real<{form.group}>, %imag<{form.group}>",
        ".reg .b32 %single, %word",
        ".reg .b16 %half",
        f".reg .pred %test, %lost, %within<{form.group}>",
        *(f"ld.param.u64 %{name}, [p_{name}]" for name in parameters),
        "mov.u32 %word, %nctaid.x",
        f"mul.wide.u32 %advance, %word, {per_block}",
        "mov.u32 %word, %ctaid.x",
        f"mul.wide.u32 %first, %word, {per_block}",
        "mov.u32 %word, %tid.x",
        f"mad.wide.u32 %first, %word, {form.group if form.destination.is_packed else 1}, %first",
        "setp.ne.u32 %lost, %word, %word",
        "NEXT: setp.ge.u64 %test, %first, %count",
        "@%test bra DONE",
    ]
    for element in elements:
        body += _address(form, element) + _load(form.source, element)
    for element in elements:
        for part in ("real", "imag")[: form.source.parts]:
            register = f"%{part}{element}"
            body += [f"mov.b64 %value, {register}", *conversion, f"mov.b64 {register}, %value"]
    if form.writes:
        body += (_store_packed if form.destination.is_packed else _store)(form)
    body += [
        "add.u64 %first, %first, %advance",
        "bra NEXT",
        "DONE: mov.u32 %word, 1",
        "@%lost st.volatile.u32 [%flag], %word",
        "ret",
    ]
    return "\n".join(
        [
            ".version 7.0\n.target sm_52\n.address_size 64",
            *tables,
            f".visible .entry {ENTRY}({', '.join(f'.param .u64 p_{name}' for name in parameters)})",
            f".maxntid {THREADS}, 1, 1",
            "{",
            *(f"  {line};" for line in body),
            "}\n",
        ]
    )


def _address(form: CastForm, element: int) -> list[str]:
    """The element's offset in the source into %at, and in the destination into its %place."""
    place, spacing = f"%place{element}", 1 if form.destination.is_packed else THREADS
    lines = [
        f"add.u64 %index, %first, {element * spacing}",
        f"setp.lt.u64 %within{element}, %index, %count",
        "mov.b64 %at, 0",
        f"mov.b64 {place}, 0",
    ]
    for axis in range(form.rank):
        has_outer = axis < form.rank - 1
        if has_outer:
            lines += [
                f"div.u64 %outer, %index, %size{axis}",
                f"mul.lo.u64 %wide, %outer, %size{axis}",
                "sub.u64 %index, %index, %wide",
            ]
        lines += [
            f"mad.lo.s64 %at, %index, %get{axis}, %at",
            f"mad.lo.s64 {place}, %index, %put{axis}, {place}",
        ]
        lines += ["mov.b64 %index, %outer"] * has_outer
    return lines


def _load(source: Storage, element: int) -> list[str]:
    """An element past the end is 0, and so is a real one's imaginary part."""
    real, imag, within = f"%real{element}", f"%imag{element}", f"%within{element}"
    load, bits = f"@{within} ld.global.u{8 * source.part_bytes}", source.dtype.bits
    lines = [f"mov.b64 {real}, 0", f"mov.b64 {imag}, 0"]
    if source.is_packed:
        lines += ["cvt.u32.u64 %word, %at", "and.b32 %word, %word, 7", "shr.s64 %at, %at, 3"]
    lines += ["add.s64 %at, %at, %from", f"{load} {real}, [%at]"]
    if source.parts == 2:
        lines.append(f"{load} {imag}, [%at+{source.part_bytes}]")
    if source.is_packed and 8 % bits:  # it may end in the next byte
        lines += [
            f"setp.gt.and.u32 %test, %word, {8 - bits}, {within}",
            "mov.b64 %wide, 0",
            "@%test ld.global.u8 %wide, [%at+1]",
            f"mad.lo.u64 {real}, %wide, 256, {real}",
        ]
    if source.is_packed:
        lines.append(f"shr.u64 {real}, {real}, %word")
    return lines


def _store(form: CastForm) -> list[str]:
    lines, size = [], form.destination.part_bytes
    for element in range(form.group):
        lines.append(f"add.s64 %at, %place{element}, %to")
        store = f"@%within{element} st.global.u{8 * size}"
        for i, part in enumerate(("real", "imag")[: form.destination.parts]):
            lines.append(f"{store} [%at+{i * size}], %{part}{element}")
    return lines


def _store_packed(form: CastForm) -> list[str]:
    """The bits of the last byte that lie past the array's end keep their values."""
    bits = form.destination.dtype.bits
    lines = ["mov.b64 %bits, 0", "mov.b64 %mask, 0"]
    for element in range(form.group):
        shift, within = element * bits, f"@%within{element}"
        lines += [
            f"{within} mad.lo.u64 %bits, %real{element}, {1 << shift}, %bits",
            f"{within} or.b64 %mask, %mask, {(2**bits - 1) << shift}",
        ]
    lines += ["shr.u64 %at, %place0, 3", "add.s64 %at, %at, %to"]
    for byte in range(bits):
        lines += [
            "and.b64 %wide, %mask, 255",
            "setp.ne.u64 %within0, %wide, 0",
            "setp.ne.and.u64 %test, %wide, 255, %within0",
            "mov.b64 %value, 0",
            f"@%test ld.global.u8 %value, [%at+{byte}]",
            "not.b64 %wide, %wide",
            "and.b64 %value, %value, %wide",
            "or.b64 %value, %value, %bits",
            f"@%within0 st.global.u8 [%at+{byte}], %value",
            "shr.u64 %bits, %bits, 8",
            "shr.u64 %mask, %mask, 8",
        ]
    return lines


def _conversion(form: CastForm) -> tuple[list[str], list[str]]:
    """The tables that it reads, and the instructions that cast the bits in %value in place."""
    given, wanted = form.source.part, form.destination.part
    lines = _low_bits(given)
    if given.code == BOOL:
        lines += ["setp.ne.u64 %test, %value, 0", "selp.b64 %value, 1, 0, %test"]
    if _is_small_float(given) or _is_small_float(wanted):
        tables, search = _by_table(given, wanted)
        return tables, lines + search
    if given.code == INT:
        lines += [f"{shift} %value, %value, {64 - given.bits}" for shift in ("shl.b64", "shr.s64")]
    if not _is_integer(wanted):
        return [], lines + _to_float(form)
    return [], lines + (_range_check(given, wanted) if form.checks else []) + _low_bits(wanted)


def _is_integer(dtype: DType) -> bool:
    return dtype.code in (INT, UINT, BOOL)


def _is_small_float(dtype: DType) -> bool:
    return dtype.bits <= 8 and not _is_integer(dtype)


def _low_bits(dtype: DType) -> list[str]:
    return [f"and.b64 %value, %value, {2**dtype.bits - 1}"] if dtype.bits < 8 else []


def _range_check(given: DType, wanted: DType) -> list[str]:
    (lowest, highest), (low, high) = integer_range(given), integer_range(wanted)
    kind = "s64" if given.code == INT else "u64"
    tests = [("lt", low)] * (lowest < low) + [("gt", high)] * (highest > high)
    return [f"setp.{test}.or.{kind} %lost, %value, {bound}, %lost" for test, bound in tests]


def _to_float(form: CastForm) -> list[str]:
    """To a float of 16 bits or more, from another or from an integer."""
    given, wanted = form.source.part, form.destination.part
    if given == wanted:
        return []
    if str(given) in _TO_SINGLE:
        return _TO_SINGLE[str(given)] + _FROM_SINGLE[str(wanted)]
    kind = {INT: "s", UINT: "u", BOOL: "u"}.get(given.code, "f") + str(max(given.bits, 32))
    if wanted.bits == 64:
        return [f"cvt.rn.f64.{kind} %value, %value"]
    lines = [f"cvt.rn.f32.{kind} %single, %value"]
    if (
        wanted.bits == 16
        and given.bits >= 32
        and rounds_once(form.source.dtype, form.destination.dtype)
    ):
        lines = [  # of its two neighbours the odd one, which is never a tie in the second rounding
            f"cvt.rm.f32.{kind} %single, %value",
            "and.b32 %word, %single, 1",
            "setp.eq.u32 %test, %word, 0",
            f"@%test cvt.rp.f32.{kind} %single, %value",
        ]
    return lines + _FROM_SINGLE[str(wanted)]


_TO_SINGLE = {
    "float16": ["cvt.u16.u64 %half, %value", "cvt.f32.f16 %single, %half"],
    "bfloat16": ["cvt.u32.u64 %single, %value", "shl.b32 %single, %single, 16"],
    "float32": ["cvt.u32.u64 %single, %value"],
}
_FROM_SINGLE = {
    "float16": ["cvt.rn.f16.f32 %half, %single", "cvt.u64.u16 %value, %half"],
    "bfloat16": [  # to the nearest, and ties to even. Only sm_80 has an instruction for it.
        "bfe.u32 %word, %single, 16, 1",
        "add.u32 %word, %word, %single",
        "add.u32 %word, %word, 0x7FFF",
        "setp.nan.f32 %test, %single, %single",
        "@%test or.b32 %word, %single, 0x400000",
        "shr.u32 %word, %word, 16",
        "cvt.u64.u32 %value, %word",
    ],
    "float32": ["cvt.u64.u32 %value, %single"],
    "float64": ["cvt.f64.f32 %value, %single"],
}


def _by_table(given: DType, wanted: DType) -> tuple[list[str], list[str]]:
    """A source of at most 8 bits is its own index. A wider one's step is found by bisection."""
    result_bits = max(wanted.bits, 8)
    if given.bits <= 8:
        results = cast_patterns(np.arange(2**given.bits), given, wanted)
        tables = [_table("results", result_bits, results)]
        return tables, _look_up("results", result_bits, "%value", "%value")
    starts, results = cast_steps(given, wanted)
    depth = (len(starts) - 1).bit_length()
    starts, results = (
        np.pad(each, (0, 2**depth - len(each)), "edge") for each in (starts, results)
    )
    lines = ["mov.b64 %index, 0"]
    for level in reversed(range(depth)):
        lines += [
            f"add.u64 %outer, %index, {1 << level}",
            *_look_up("starts", given.bits, "%outer", "%wide"),
            "setp.ge.u64 %test, %value, %wide",
            "selp.b64 %index, %outer, %index, %test",
        ]
    tables = [_table("starts", given.bits, starts), _table("results", result_bits, results)]
    return tables, lines + _look_up("results", result_bits, "%index", "%value")


def _table(name: str, bits: int, entries: Iterable[int]) -> str:
    texts = [f"{entry}U" for entry in entries]
    return f".global .align 8 .u{bits} {name}[{len(texts)}] = {{{', '.join(texts)}}};"


def _look_up(table: str, bits: int, index: str, result: str) -> list[str]:
    return [
        f"mov.u64 %at, {table}",
        f"mad.lo.u64 %at, {index}, {bits // 8}, %at",
        f"ld.global.nc.u{bits} {result}, [%at]",
    ]
