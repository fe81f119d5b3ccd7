"""Read a libcuda file's imports, exports and entry stubs, without loading it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from elftools.elf.elffile import ELFFile

from ckptscope.errors import Error
from ckptscope.text import printable
from ckptscope.tracer.elf import ModuleFile

# An exported function compares a word with this, to see if the library was shut down, and then
# calls its implementation through a table. The direct path looks for the same two instructions.
STUB_MARK = 0x321CBA00
STUB_BYTES = 96

_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SLOT_TYPES = {"EM_X86_64": (6, 7), "EM_AARCH64": (1025, 1026)}  # GLOB_DAT and JUMP_SLOT
_WRITABLE = 2
_HEADER_BYTES = 64


class Library:
    """A 64-bit shared library. Addresses are the file's own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._elf: Any = ELFFile(file)
        self.machine: str = self._elf["e_machine"]
        self._loads = self._segments("PT_LOAD")
        dynamic = next(iter(self._segments("PT_DYNAMIC")))
        self._tags = {tag["d_tag"]: tag for tag in dynamic.iter_tags()}
        self.soname: str = self._tags["DT_SONAME"].soname if "DT_SONAME" in self._tags else ""
        self.build_id = ModuleFile(file).build_id() or None
        self._symbols = list(dynamic.iter_symbols())
        self.exports: dict[str, int] = {
            symbol.name: symbol["st_value"]
            for symbol in self._symbols
            if symbol["st_shndx"] != "SHN_UNDEF"
        }

    def _segments(self, kind: str) -> list[Any]:
        return list(self._elf.iter_segments(kind))

    def _read(self, address: int, length: int) -> bytes:
        self._file.seek(next(self._elf.address_offsets(address)))
        return self._file.read(min(length, self._elf.stream_len))

    def _is_writable(self, address: int) -> bool:
        return any(
            load["p_flags"] & _WRITABLE and 0 <= address - load["p_vaddr"] < load["p_memsz"]
            for load in self._loads
        )

    def import_slots(self) -> set[str]:
        """Return the functions that it reaches through a slot, which the shim can redirect."""
        names = set()
        for start, size in (("DT_JMPREL", "DT_PLTRELSZ"), ("DT_RELA", "DT_RELASZ")):
            if start in self._tags:
                # pyelftools would take seconds over libcuda's 100,000 relocations.
                data = self._read(self._tags[start]["d_ptr"], self._tags[size]["d_val"])
                entries = np.frombuffer(data, _RELOCATION)
                slots = entries[np.isin(entries["type"], _SLOT_TYPES[self.machine])]
                names |= {
                    self._symbols[symbol].name
                    for address, symbol in slots[["offset", "symbol"]].tolist()
                    if self._is_writable(address)
                }
        return names

    def stub_slot(self, name: str) -> int | None:
        """Return the writable slot that an exported x86-64 stub calls through, if it is one."""
        import capstone
        from capstone import x86

        def relative(operand: Any) -> bool:
            return bool(operand.type == x86.X86_OP_MEM and operand.mem.base == x86.X86_REG_RIP)

        engine = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        engine.detail = True
        marked, start = False, self.exports[name]
        for one in engine.disasm(self._read(start, STUB_BYTES), start):
            operands = one.operands
            if one.mnemonic == "cmp" and relative(operands[0]):
                marked |= operands[1].type == x86.X86_OP_IMM and operands[1].imm == STUB_MARK
            elif marked and one.mnemonic == "call" and relative(operands[0]):
                slot: int = one.address + one.size + operands[0].mem.disp
                return slot if slot % 8 == 0 and self._is_writable(slot) else None
        return None


def _check_whole(file: BinaryIO, path: Path) -> None:
    size = os.fstat(file.fileno()).st_size
    if not b"\x7fELF".startswith(file.read(4)) or not size:
        raise Error(
            f"{path} is not a shared library. Name the file libcuda.so.VERSION, after unpacking "
            "the driver's package."
        )
    needed = _HEADER_BYTES if size < _HEADER_BYTES else _tables_end(file)
    if size >= needed:
        elf: Any = ELFFile(file)
        needed = max(s["p_offset"] + s["p_filesz"] for s in elf.iter_segments("PT_LOAD"))
    if size < needed:
        raise Error(
            f"{path} is cut short: it has {size} bytes, and needs at least {needed}. Copy it again."
        )


def _tables_end(file: BinaryIO) -> int:
    """Return where the tables of segments and of sections end, which pyelftools takes on trust."""
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    if header[4:6] != b"\x02\x01":
        raise Error(f"{file.name} is not a 64-bit little-endian library. Name the 64-bit libcuda.")
    starts = np.frombuffer(header, "<u8", 2, 32).tolist()
    sizes = np.frombuffer(header, "<u2", 4, 54).reshape(2, 2).tolist()
    return int(max(at + entry * count for at, (entry, count) in zip(starts, sizes, strict=True)))


@contextmanager
def open_libcuda(path: Path) -> Iterator[Library]:
    """Open a libcuda file. Anything else, and damage found within the block, raises `Error`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"{path} is not a file. Name the file libcuda.so.VERSION.")
        file = path.open("rb")
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    with file:
        try:
            _check_whole(file, path)
            library = Library(file)
            if not library.soname.startswith("libcuda.so") or "cuInit" not in library.exports:
                what = printable(library.soname) or "a file with no library name"
                raise Error(
                    f"{path} is not libcuda: it is {what}. Name the driver's libcuda.so.VERSION."
                )
            if library.machine not in _SLOT_TYPES:
                raise Error(f"{path} is for {library.machine}. ckptscope runs on x86-64 and Arm.")
            yield library
        except Error:
            raise
        except Exception:  # a malformed file can make pyelftools raise anything
            raise Error(
                f"{path} is damaged, or is not a shared library. Copy libcuda again."
            ) from None
