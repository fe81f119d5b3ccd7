"""The code of a kernel, from a cubin or from a program that embeds some."""

import io
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection

from ckptscope.errors import Error

INSTRUCTION = 16
_SIGNATURE = 4
_FATBIN = struct.Struct("<IHHQ")  # magic, version, size of this header, size of the entries
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_ENTRY = struct.Struct("<HHIQ")  # kind, version, size of its header, size of its payload
_CUBIN = 2
_ELF = b"\x7fELF"
_MOST_NAMED = 8


class Kernel(NamedTuple):
    name: str  # as the compiler spells it
    architecture: str
    code: bytes
    patched: frozenset[int] = frozenset()  # the instructions into which the loader puts addresses

    def signature(self) -> tuple[int, bytes]:
        """The first four instructions in a row that are loaded as they are, and their offset."""
        starts = range(len(self.code) // INSTRUCTION)
        first = next((n for n in starts if self.patched.isdisjoint(range(n, n + _SIGNATURE))), 0)
        return first * INSTRUCTION, self.code[first * INSTRUCTION :][: _SIGNATURE * INSTRUCTION]

    def likeness(self, loaded: bytes) -> float:
        """The share of its unpatched instructions that are the same in `loaded`."""
        starts = range(0, len(self.code), INSTRUCTION)
        spans = [
            slice(at, at + INSTRUCTION) for at in starts if at // INSTRUCTION not in self.patched
        ]
        return sum(self.code[span] == loaded[span] for span in spans) / max(len(spans), 1)


def _in_fatbins(data: bytes) -> Iterator[bytes | None]:
    """Each cubin, or None for a compressed one."""
    at = data.find(_FATBIN_MAGIC)
    while at >= 0:
        _, _, header, size = _FATBIN.unpack_from(data, at)
        entry, end = at + header, at + max(header + size, _FATBIN.size)
        while entry < end:
            kind, _, header, size = _ENTRY.unpack_from(data, entry)
            if kind == _CUBIN:
                payload = data[entry + header : entry + header + size]
                yield payload if payload.startswith(_ELF) else None
            entry += max(header + size, _ENTRY.size)
        at = data.find(_FATBIN_MAGIC, end)


def _cubins(file: BinaryIO) -> Iterator[bytes | None]:
    is_fatbin = file.read(4) == _FATBIN_MAGIC
    file.seek(0)
    if is_fatbin:
        yield from _in_fatbins(file.read())
    elif (elf := ELFFile(file))["e_machine"] == "EM_CUDA":
        file.seek(0)
        yield file.read()
    elif section := elf.get_section_by_name(".nv_fatbin"):
        yield from _in_fatbins(section.data())


def _decompressed(path: Path) -> Iterator[bytes]:
    if not (tool := shutil.which("cuobjdump")):
        raise Error(
            f"The GPU code in {path} is compressed, and unpacking it takes cuobjdump, which is "
            "not on PATH. Add the CUDA toolkit's bin folder, or build with `nvcc --no-compress`."
        )
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as folder:
        command = [tool, "--extract-elf", "all", str(path.resolve())]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"cuobjdump failed on {path}: {done.stderr.strip()}. Try a newer one.")
        for cubin in sorted(Path(folder).iterdir()):
            yield cubin.read_bytes()


def _is_named(spelled: str, name: str) -> bool:
    """A C++ name is mangled to its length and itself: `_Z9incrementPi`."""
    return spelled == name or (spelled[:2] == "_Z" and f"{len(name)}{name}" in spelled)


def _kernel(elf: ELFFile, name: str, code: bytes) -> Kernel:
    shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
    tables = (elf.get_section_by_name(f"{kind}.text.{name}") for kind in (".rel", ".rela"))
    patched = frozenset(
        relocation["r_offset"] // INSTRUCTION
        for table in tables
        if isinstance(table, RelocationSection)
        for relocation in table.iter_relocations()
    )
    return Kernel(name, f"sm_{elf['e_flags'] >> shift & 0xFF}", code, patched)


def find_kernels(path: Path, name: str) -> list[Kernel]:
    """Every overload of it, for every architecture that the file was built for."""
    found, others, compressed = [], set(), False

    def look_in(cubin: bytes) -> None:
        elf = ELFFile(io.BytesIO(cubin))
        for section in elf.iter_sections("SHT_PROGBITS"):
            if section.name.startswith(".text."):
                others.add(spelled := section.name.removeprefix(".text."))
                if _is_named(spelled, name) and (code := section.data()):
                    found.append(_kernel(elf, spelled, code))

    try:
        with path.open("rb") as file:
            for cubin in _cubins(file):
                if cubin:
                    look_in(cubin)
                compressed |= cubin is None
        if compressed and (not found or shutil.which("cuobjdump")):
            for cubin in _decompressed(path):
                look_in(cubin)
    except (ELFError, struct.error, ValueError, OverflowError):
        raise Error(
            f"{path} is no cubin, fatbin, executable or library, or is damaged. "
            "Name the file that holds the kernel."
        ) from None
    if not others:
        raise Error(
            f"{path} holds no compiled GPU code. If it has only PTX, "
            "build it for your GPU, as with `nvcc -arch=native`."
        )
    if not found:
        some = ", ".join(sorted(others)[:_MOST_NAMED]) + ", ..." * (len(others) > _MOST_NAMED)
        raise Error(f"{path} has no kernel named {name}. It has {some}.")
    return list(dict.fromkeys(found))
