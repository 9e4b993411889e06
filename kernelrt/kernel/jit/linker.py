"""Links one of LLVM's ELF objects into a CodeImage, which later processes can map without LLVM."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from kernelrt.plan.code import ADDRESS, CodeImage

FILE_HEADER = struct.Struct("<18xH20xQ12xH2x")
"""The machine, the offset of the section headers, and their count."""
SECTION, SYMBOL, RELOCATION = struct.Struct("<4xIQ8xQQIIQ8x"), struct.Struct("<I2xHQ8x"), struct.Struct("<QIIq")
SHT_PROGBITS, SHT_SYMTAB, SHT_RELA, SHF_ALLOC = 1, 2, 4, 2
EM_X86_64, EM_AARCH64 = 62, 183

STUBS = {
    EM_X86_64: bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
    EM_AARCH64: bytes.fromhex("50000058 00021fd6"),  # ldr x16, [pc + 8]; br x16
}
"""For each machine, eight bytes that jump to the address stored directly after them."""


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


type _Patch = Callable[[int, int, int], int]
"""Maps a 32-bit word, the offset of its target and its own offset to the relocated word."""


def _patch_relative(word: int, target: int, position: int) -> int:
    return (target - position) & 0xFFFFFFFF


def _patch_branch(word: int, target: int, position: int) -> int:
    return word | ((target - position) >> 2) & 0x3FFFFFF


def _patch_page(word: int, target: int, position: int) -> int:
    pages = (target >> 12) - (position >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _create_page_offset_patch(scale_bits: int) -> _Patch:
    return lambda word, target, position: word | (target & 0xFFF) >> scale_bits << 10


PATCHES: dict[int, _Patch] = {
    2: _patch_relative,  # R_X86_64_PC32
    4: _patch_relative,  # R_X86_64_PLT32
    261: _patch_relative,  # R_AARCH64_PREL32
    275: _patch_page,  # R_AARCH64_ADR_PREL_PG_HI21
    277: _create_page_offset_patch(0),  # R_AARCH64_ADD_ABS_LO12_NC
    278: _create_page_offset_patch(0),  # R_AARCH64_LDST8_ABS_LO12_NC
    282: _patch_branch,  # R_AARCH64_JUMP26
    283: _patch_branch,  # R_AARCH64_CALL26
    284: _create_page_offset_patch(1),  # R_AARCH64_LDST16_ABS_LO12_NC
    285: _create_page_offset_patch(2),  # R_AARCH64_LDST32_ABS_LO12_NC
    286: _create_page_offset_patch(3),  # R_AARCH64_LDST64_ABS_LO12_NC
    299: _create_page_offset_patch(4),  # R_AARCH64_LDST128_ABS_LO12_NC
}
"""The relocations that calls and constant pools need in position-independent code of the small model."""

GOT_LOADS = {9, 41, 42}
"""R_X86_64_GOTPCREL and its two variants. LLVM uses them to keep a library function's address in a register."""


def link_object(elf: bytes, entry_name: str) -> CodeImage:
    """Return the image of the relocatable object `elf`, whose function `entry_name` is the entry point."""
    machine, table_offset, section_count = FILE_HEADER.unpack_from(elf)
    table = elf[table_offset : table_offset + section_count * SECTION.size]
    sections = [*map(_Section._make, SECTION.iter_unpack(table))]

    def read_section(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    content, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.kind == SHT_PROGBITS and section.flags & SHF_ALLOC:
            content += bytes(-len(content) % max(section.alignment, 1))
            starts[index] = len(content)
            content += read_section(section)
    content += bytes(-len(content) % ADDRESS.size)

    (symbol_table,) = (section for section in sections if section.kind == SHT_SYMTAB)
    strings, symbols, imports = read_section(sections[symbol_table.link]), [], {}
    for name_offset, section_index, value in SYMBOL.iter_unpack(read_section(symbol_table)):
        name = strings[name_offset : strings.index(0, name_offset)].decode()
        if name and not section_index:
            symbols.append((name, len(content)))
            content += STUBS[machine] + bytes(ADDRESS.size)
            imports[name] = len(content) - ADDRESS.size
        else:
            symbols.append((name, starts.get(section_index, 0) + value))

    for section in sections:
        if section.kind == SHT_RELA and section.info in starts:
            for offset, kind, symbol_index, addend in RELOCATION.iter_unpack(read_section(section)):
                (name, target), position = symbols[symbol_index], starts[section.info] + offset
                patch, target = (_patch_relative, imports[name]) if kind in GOT_LOADS else (PATCHES[kind], target)
                word = int.from_bytes(content[position : position + 4], "little")
                content[position : position + 4] = patch(word, target + addend, position).to_bytes(4, "little")
    return CodeImage(bytes(content), dict(symbols)[entry_name], imports)
