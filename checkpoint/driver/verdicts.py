"""What `protocol check` found out, remembered by the build id of libcuda."""

import json
import os
import struct
from contextlib import suppress
from typing import BinaryIO

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.folders import state_folder
from ckptscope.errors import Error

_VERSION = 1
_ELF64_LITTLE = b"\x7fELF\x02\x01"
_PT_NOTE = 4
_NT_GNU_BUILD_ID = 3
_MAX_NOTES = 1 << 16


def _id_among(notes: bytes) -> str | None:
    at = 0
    while at + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from("<3I", notes, at)
        body = at + 12 + (name_size + 3 & ~3)
        if kind == _NT_GNU_BUILD_ID and notes[at + 12 : body] == b"GNU\0":
            return notes[body : body + size].hex() or None
        at = body + (size + 3 & ~3)
    return None


def _id_of(elf: BinaryIO) -> str | None:
    header = elf.read(64)
    if not header.startswith(_ELF64_LITTLE):
        return None
    table, entry_size, entries = struct.unpack_from("<Q14xHH", header, 32)
    for number in range(entries):
        elf.seek(table + number * entry_size)
        kind, offset, size = struct.unpack("<I4xQ16xQ", elf.read(40))
        if kind == _PT_NOTE:
            elf.seek(offset)
            if found := _id_among(elf.read(min(size, _MAX_NOTES))):
                return found
    return None


def build_id(pid: int) -> str | None:
    """Of the libcuda in that process. None if it has none, or the file was replaced since."""
    for mapping in procfs.mappings(pid):
        if os.path.basename(mapping.path).startswith("libcuda.so"):
            path = f"/proc/{pid}/root{mapping.path}"
            with suppress(OSError, struct.error, ValueError), open(path, "rb") as elf:
                return _id_of(elf)
            break
    return None


def path_for(build: str) -> str:
    return os.path.join(state_folder("verdicts"), f"{build}.json")


def remember(build: str, speaks: bool, driver: str | None, libcuda: str | None = None) -> str:
    """Returns the file that now holds the verdict."""
    from pathlib import Path

    from ckptscope.files import replacing

    path = Path(path_for(build))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot keep the verdict in {path.parent}: {error.strerror}. "
            "Set XDG_STATE_HOME to a folder that you may write in."
        ) from None
    with replacing(path) as file:
        verdict = {"version": _VERSION, "speaks": speaks, "driver": driver, "libcuda": libcuda}
        file.write(json.dumps(verdict).encode())
    return str(path)


def speaks_protocol(pid: int) -> bool | None:
    """Whether the libcuda of that process speaks our pipe protocol. None: it was never checked."""
    if build := build_id(pid):
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(procfs.read(path_for(build)))
            if record["version"] == _VERSION and isinstance(record["speaks"], bool):
                return record["speaks"]
    return None
