"""What a module's file says about an address in it: its function, its caller, its instructions."""

import struct
from bisect import bisect_right
from collections import deque
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from elftools.dwarf.callframe import CallFrameInfo, RegisterRule
from elftools.dwarf.structs import DWARFStructs
from elftools.elf.elffile import ELFFile

# DWARF's numbers for the stack pointer, the frame pointer and the return address.
_REGISTERS = {"EM_X86_64": (7, 6, 16), "EM_AARCH64": (31, 29, 30)}
# .eh_frame_hdr as linkers write it: version 1, and a sorted table of 32-bit relative pairs.
_INDEX, _INDEX_ENCODING = struct.Struct("<4s4xI"), b"\x01\x1b\x03\x3b"
_AROUND, _MAX_FUNCTION = 3, 1 << 20


class UnwindRule(NamedTuple):
    """How to get from a frame to its caller's. Saved registers lie at offsets from the CFA."""

    cfa_from_fp: bool  # else from the stack pointer
    cfa_offset: int
    return_at: int
    fp_at: int | None  # None: the frame pointer is unchanged


class Instruction(NamedTuple):
    offset: int
    text: str


class ModuleFile:
    """Offsets are the file's own virtual addresses. A malformed file may raise anything."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._elf: Any = ELFFile(stream)

    def build_id(self) -> str:
        for segment in self._elf.iter_segments("PT_NOTE"):
            for note in segment.iter_notes():
                if note["n_type"] == "NT_GNU_BUILD_ID":
                    return str(note["n_desc"])
        return ""

    def _read(self, offset: int, length: int) -> bytes:
        self._stream.seek(next(self._elf.address_offsets(offset)))
        return bytes(self._stream.read(length))

    @cached_property
    def _frames(self) -> tuple[Any, Any, Any]:
        """Each function's start, the place of its entry, and the parser of entries."""
        index = next(self._elf.iter_segments("PT_GNU_EH_FRAME"))
        data, base = index.data(), index["p_vaddr"]
        encoding, count = _INDEX.unpack_from(data)
        if encoding != _INDEX_ENCODING:
            raise ValueError("an unknown kind of unwind index")
        pairs = np.frombuffer(data, "<i4", 2 * count, _INDEX.size).astype(np.int64) + base
        shift = base - index["p_offset"]  # .eh_frame lies in the same segment
        structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
        parser = CallFrameInfo(self._stream, 0, shift, structs, for_eh_frame=True)
        return pairs[::2].copy(), pairs[1::2] - shift, parser

    def _entry(self, offset: int) -> Any:
        starts, places, parser = self._frames
        if (nearest := int(np.searchsorted(starts, offset, side="right")) - 1) < 0:
            return None
        # The public way parses every entry first, which takes long for a library like libcuda.
        entry = parser._parse_entry_at(int(places[nearest]))
        return entry if offset - entry["initial_location"] < entry["address_range"] else None

    def rule(self, offset: int) -> UnwindRule | None:
        if not (entry := self._entry(offset)):
            return None
        sp, fp, link = _REGISTERS[self._elf["e_machine"]]
        row = [row for row in entry.get_decoded().table if row["pc"] <= offset][-1]
        saved = {
            n: row[n].arg for n in (fp, link) if n in row and row[n].type == RegisterRule.OFFSET
        }
        if row["cfa"].expr or row["cfa"].reg not in (sp, fp) or link not in saved:
            return None
        return UnwindRule(row["cfa"].reg == fp, row["cfa"].offset, saved[link], saved.get(fp))

    @cached_property
    def _symbols(self) -> list[tuple[int, int, str]]:
        return sorted(
            (symbol["st_value"], symbol["st_size"], symbol.name)
            for kind in ("SHT_DYNSYM", "SHT_SYMTAB")
            for table in self._elf.iter_sections(kind)
            for symbol in table.iter_symbols()
            if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_size"]
        )

    def function(self, offset: int) -> tuple[str, int] | None:
        """Its name and start. One without a symbol is called sub_ and its start."""
        if index := bisect_right(self._symbols, offset, key=lambda symbol: symbol[0]):
            start, size, name = self._symbols[index - 1]
            if offset < start + size:
                return name, start
        entry = self._entry(offset)
        return (f"sub_{entry['initial_location']:x}", entry["initial_location"]) if entry else None

    def instructions(self, return_offset: int) -> list[Instruction]:
        """The call that returns there, and a few on either side."""
        import capstone

        function = self.function(return_offset - 1)
        if not function or return_offset - (start := function[1]) > _MAX_FUNCTION:
            return []
        engine = {
            "EM_X86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
            "EM_AARCH64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
        }[self._elf["e_machine"]]
        # Only from the function's start is it certain where instructions begin.
        code = self._read(start, return_offset - start + 16 * _AROUND)
        decoded = capstone.Cs(*engine).disasm_lite(code, start)
        found: deque[Instruction] = deque(maxlen=_AROUND + 1)
        for at, size, name, operands in decoded:
            found.append(Instruction(at, f"{name} {operands}".strip()))
            if at + size == return_offset:
                after = islice(decoded, _AROUND)
                return [*found, *(Instruction(i[0], f"{i[2]} {i[3]}".strip()) for i in after)]
        return []
