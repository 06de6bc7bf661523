"""One relocatable object as a code object that HIP can load: an ELF shared library with nothing left to relocate.

A kernel refers only to its own code and constants, and only by distances, so the work is to give three sections their
addresses, fill in those distances, and list the symbols for the loader.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headrace.backends.binary import AssemblerError

_HEADER, _SEGMENT, _SECTION = (struct.Struct(f"<{form}") for form in ("16sHHIQQQIHHHHHH", "IIQQQQQQ", "IIQQQQIIQQ"))
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")

_SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 2, 3, 4, 5, 6, 7, 11  # the kinds of section
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4  # their flags
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_PERMISSIONS = {_ALLOC: 4, _ALLOC | _EXECUTE: 5, _ALLOC | _WRITE: 6}  # a segment for each, in this order
_DISTANCES = {4: (4, 0), 5: (8, 0), 10: (4, 0), 11: (4, 32)}  # R_AMDGPU_REL32, REL64, REL32_LO, REL32_HI: bytes, shift
_SEGMENTS, _PAGE, _SHARED_OBJECT, _ABSOLUTE = 6, 0x1000, 3, 0xFFF1


@dataclass(eq=False)
class _Section:
    name: bytes
    kind: int
    flags: int
    data: bytearray
    alignment: int = 8
    link: int = 0
    info: int = 0
    entry_bytes: int = 0
    offset: int = 0
    address: int = 0


class _Symbol(NamedTuple):
    name: bytes
    info: int
    visibility: int
    section: int
    value: int
    size: int


class _Header(NamedTuple):
    identity: bytes
    kind: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segments: int
    section_size: int
    sections: int
    titles: int  # the number of the section that has the names of all


class _Exports:
    """The sections by which the loader finds symbols. They link to each other by their numbers, and so come first."""

    def __init__(self, symbols: list[_Symbol]) -> None:
        self.symbols, count = symbols, len(symbols) + 1
        chain = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # every symbol in one bucket
        self.names = _Section(b".dynstr", _STRTAB, _ALLOC, _strings(symbol.name for symbol in symbols), 1)
        self.table = _Section(b".dynsym", _DYNSYM, _ALLOC, bytearray(count * _SYMBOL.size), 8, 1, 1, _SYMBOL.size)
        self.hashes = _Section(b".hash", _HASH, _ALLOC, bytearray(chain), 4, 2, 0, 4)
        self.dynamic = _Section(b".dynamic", _DYNAMIC, _ALLOC | _WRITE, bytearray(6 * 16), 8, 1, 0, 16)

    def fill(self, given: list[_Section], placed: list[_Section]) -> None:
        for i, (name, info, visibility, number, value, size) in enumerate(self.symbols, 1):
            at, home = _find(self.names.data, name), given[number]
            fields = at, info, visibility, placed.index(home) + 1, home.address + value, size
            _SYMBOL.pack_into(self.table.data, i * _SYMBOL.size, *fields)
        tags = {
            _DT_HASH: self.hashes.address,
            _DT_STRTAB: self.names.address,
            _DT_SYMTAB: self.table.address,
            _DT_STRSZ: len(self.names.data),
            _DT_SYMENT: _SYMBOL.size,
        }
        for i, tag in enumerate(tags.items()):  # the entry that is left, of zeros, ends the list
            struct.pack_into("<QQ", self.dynamic.data, 16 * i, *tag)


def link(image: bytes) -> bytes:
    header = _Header(*_HEADER.unpack_from(image))
    given = _sections(image, header)
    table = next(section for section in given if section.kind == _SYMTAB)
    symbols = [_Symbol(_text(given[table.link].data, at), *rest) for at, *rest in _SYMBOL.iter_unpack(table.data)]
    exports = _Exports([symbol for symbol in symbols if symbol.info >> 4])  # those that are not local
    if missing := [symbol.name.decode() for symbol in exports.symbols if not symbol.section]:
        raise AssemblerError(f"the code needs {', '.join(missing)}, but nothing else is linked with it")

    kept = [section for section in given if section.flags & _ALLOC and section.data]
    for section in kept:
        section.flags, section.entry_bytes = section.flags & (_ALLOC | _EXECUTE | _WRITE), 0
    loaded = [exports.names, exports.table, exports.hashes, *kept, exports.dynamic]
    loaded.sort(key=lambda section: list(_PERMISSIONS).index(section.flags))
    listing = _Section(b".symtab", _SYMTAB, 0, exports.table.data, 8, len(loaded) + 2, 1, _SYMBOL.size)
    titles = _Section(b".shstrtab", _STRTAB, 0, bytearray(), 1)
    sections = [*loaded, listing, _Section(b".strtab", _STRTAB, 0, exports.names.data, 1), titles]
    titles.data = _strings(section.name for section in sections)
    end = _place(sections)

    for relocations in (section for section in given if section.kind == _RELA and given[section.info] in kept):
        _relocate(given[relocations.info], relocations, symbols, given)
    exports.fill(given, sections)
    return _written(header, sections, end)


def _written(header: _Header, sections: list[_Section], end: int) -> bytes:
    """The file: its header and segments, the sections' data and, from `end` on, their headers."""
    header = header._replace(kind=_SHARED_OBJECT, sections_at=end, sections=len(sections) + 1, titles=len(sections))
    header = header._replace(segments_at=_HEADER.size, segment_size=_SEGMENT.size, segments=_SEGMENTS)
    output = bytearray(_HEADER.pack(*header))
    output += b"".join(_segments([section for section in sections if section.flags]))
    for section in sections:
        output += bytes(section.offset - len(output)) + section.data
    output += bytes(end - len(output) + _SECTION.size)  # the first header is of zeros
    for s in sections:
        place, rest = (s.address, s.offset), (len(s.data), s.link, s.info, s.alignment, s.entry_bytes)
        output += _SECTION.pack(_find(sections[-1].data, s.name), s.kind, s.flags, *place, *rest)
    return bytes(output)


def _strings(names: Iterable[bytes]) -> bytearray:
    return bytearray(b"\0".join([b"", *names, b""]))


def _text(table: bytes | bytearray, at: int) -> bytes:
    return bytes(table[at : table.index(0, at)])


def _find(table: bytearray, name: bytes) -> int:
    return table.index(b"\0" + name + b"\0") + 1


def _sections(image: bytes, header: _Header) -> list[_Section]:
    rows = [_SECTION.unpack_from(image, header.sections_at + i * _SECTION.size) for i in range(header.sections)]
    titles = rows[header.titles][4]
    return [
        _Section(_text(image, titles + name), kind, flags, bytearray(image[at : at + size]), align, link, info)
        for name, kind, flags, _, at, size, link, info, align, _ in rows
    ]


def _place(sections: list[_Section]) -> int:
    """Give each section its offset and address, and say where they end. Each segment has pages of its own."""
    end = _HEADER.size + _SEGMENTS * _SEGMENT.size
    for section in sections:
        section.offset = end + -end % max(section.alignment, 1)
        end = section.offset + len(section.data)
        if section.flags:
            section.address = section.offset + list(_PERMISSIONS).index(section.flags) * _PAGE
    return end + -end % 8


def _relocate(section: _Section, relocations: _Section, symbols: list[_Symbol], given: list[_Section]) -> None:
    for at, kind, number, addend in _RELOCATION.iter_unpack(relocations.data):
        symbol = symbols[number]
        if kind not in _DISTANCES or symbol.section == _ABSOLUTE:
            raise AssemblerError(f"cannot link a relocation of kind {kind} against {symbol.name.decode()!r}")
        size, shift = _DISTANCES[kind]
        distance = given[symbol.section].address + symbol.value + addend - section.address - at
        section.data[at : at + size] = ((distance >> shift) % 256**size).to_bytes(size, "little")


def _segments(loaded: list[_Section]) -> Iterator[bytes]:
    def covering(kind: int, run: list[_Section], alignment: int, from_start: bool = False) -> bytes:
        offset, address = (0, 0) if from_start else (run[0].offset, run[0].address)
        size = run[-1].offset + len(run[-1].data) - offset
        return _SEGMENT.pack(kind, _PERMISSIONS[run[0].flags], offset, address, address, size, size, alignment)

    yield _SEGMENT.pack(_PT_PHDR, 4, *[_HEADER.size] * 3, *[_SEGMENTS * _SEGMENT.size] * 2, 8)
    for flags in _PERMISSIONS:
        yield covering(_PT_LOAD, [section for section in loaded if section.flags == flags], _PAGE, flags == _ALLOC)
    yield covering(_PT_DYNAMIC, [section for section in loaded if section.kind == _DYNAMIC], 8)
    yield covering(_PT_NOTE, [section for section in loaded if section.kind == _NOTE], 4)
