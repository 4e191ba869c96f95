"""Reads a shared library without loading it. The system's loader crashes on a damaged one."""

import platform
import struct
from collections.abc import Iterator
from typing import NamedTuple

from dlhub._base.errors import Error

_MAGIC = b"\x7fELF"
_HEADER = struct.Struct("<6s10xHH4x8xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<8xQ16xQ16x")
_SECTION = struct.Struct("<4xI8xQQQI20x")
_SYMBOL = struct.Struct("<I2xHQQ")
_DYNAMIC = struct.Struct("<qQ")
_LITTLE_ENDIAN_64 = _MAGIC + b"\x02\x01"
_SHARED_OBJECT = 3
_DYNAMIC_TABLE, _NO_BITS, _DYNAMIC_SYMBOLS = 6, 8, 11
_PATH_TAGS = (1, 15, 29)  # a needed library, and the two kinds of search path
_MACHINES = {3: "x86", 21: "ppc64le", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


class _Section(NamedTuple):
    """One row of an ELF file's section table."""

    kind: int
    address: int
    offset: int
    size: int
    link: int


class ElfSymbol(NamedTuple):
    """Where an ELF file keeps what it exports under one name."""

    section: int  # 0 if the library only uses it
    address: int
    size: int


class Elf:
    """The dynamic symbols and constants of an ELF file, read with every offset checked."""

    def __init__(self, name: str, content: bytes) -> None:
        self._name, self._content = name, content
        if not content.startswith(_MAGIC):
            found = "another kind of" if content else "an empty"
            raise Error(
                f"{name} must be a shared library, got {found} "
                "file. Write one with dlhub.save or export_library"
            )
        start, kind, machine, *tables = _HEADER.unpack(self._span(0, _HEADER.size))
        if start != _LITTLE_ENDIAN_64 or _MACHINES.get(machine) != platform.machine():
            raise Error(
                f"{name} must be built for {platform.machine()}, got a library "
                f"for {_MACHINES.get(machine, 'another architecture')}. Save it again on this one"
            )
        if kind != _SHARED_OBJECT:
            raise Error(
                f"{name} must be a shared library, got an object file or a program. "
                "Link it with -shared"
            )
        segments_at, sections_at, _, segment_count, _, section_count = tables
        for offset, size in self._table(_SEGMENT, segments_at, segment_count * _SEGMENT.size):
            self._span(offset, size)
        rows = self._table(_SECTION, sections_at, section_count * _SECTION.size)
        self._sections = [_Section(*row) for row in rows]
        self.symbols = {
            text: ElfSymbol(section, address, size)
            for table in self._sections_of(_DYNAMIC_SYMBOLS)
            for name_at, section, address, size in self._rows(_SYMBOL, table)
            if (text := self._text(table, name_at))
        }
        self.mentions_origin = any(
            tag in _PATH_TAGS and "ORIGIN" in self._text(table, value)
            for table in self._sections_of(_DYNAMIC_TABLE)
            for tag, value in self._rows(_DYNAMIC, table)
        )

    def data(self, name: str) -> memoryview | None:
        """The bytes of a constant that the library exports."""
        symbol = self.symbols.get(name)
        if symbol is None or not symbol.section:
            return None
        section = self._section(symbol.section)
        return self._span(section.offset + symbol.address - section.address, symbol.size)

    def damaged(self) -> Error:
        return Error(
            f"{self._name} is truncated or damaged: its tables don't fit in its "
            f"{len(self._content)} bytes. Copy or save it again"
        )

    def _span(self, offset: int, size: int) -> memoryview:
        if offset < 0 or offset + size > len(self._content):
            raise self.damaged()
        return memoryview(self._content)[offset : offset + size]

    def _table(self, row: struct.Struct, offset: int, size: int) -> Iterator[tuple[int, ...]]:
        return row.iter_unpack(self._span(offset, size - size % row.size))

    def _rows(self, row: struct.Struct, section: _Section) -> Iterator[tuple[int, ...]]:
        return self._table(row, section.offset, section.size)

    def _section(self, index: int) -> _Section:
        if index >= len(self._sections) or self._sections[index].kind == _NO_BITS:
            raise self.damaged()
        return self._sections[index]

    def _sections_of(self, kind: int) -> list[_Section]:
        if not (sections := [section for section in self._sections if section.kind == kind]):
            raise self.damaged()
        return sections

    def _text(self, table: _Section, offset: int) -> str:
        start = self._section(table.link).offset + offset
        if (end := self._content.find(b"\0", start)) < 0:
            raise self.damaged()
        return self._content[start:end].decode(errors="replace")
