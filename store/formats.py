"""Read the store's sealed files. `shims/store/format.h` has the writer's side."""

import os
import stat
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ckptscope.checkpoint.errors import Damaged
from ckptscope.store.errors import Mismatch
from ckptscope.text import printable

VERSION = 1
KEY_MAGIC, CHUNK_MAGIC = b"CKPTSKEY", b"CKPTCHNK"
MANIFEST_MAGIC, RECORD_MAGIC = b"CKPTIMAG", b"CKPTSNAP"
CHUNK_BYTES = 2 << 20
BLOCK = 4096
KEY_BYTES = 32
SEAL = struct.Struct("<8sII")
ENTRY = struct.Struct("<32sII")
MANIFEST = struct.Struct("<5Q40s64s")
SUFFIXES = {2: "raw", 3: "packed"}
_DUMPED = 1
LARGEST_FILE = 1 << 28  # the manifest of 12 TiB

Origin = Path | str  # the file or the URL that an error is to name


class Chunk(NamedTuple):
    digest: bytes
    length: int
    encoding: int

    @property
    def name(self) -> str:
        return f"{self.digest.hex()}.{SUFFIXES[self.encoding]}"

    @property
    def file_bytes(self) -> int:
        return self.length + -self.length % BLOCK + ENTRY.size + SEAL.size


class Manifest(NamedTuple):
    """The chunks of one image, and the process that wrote it."""

    dumped: bool  # a CRIU dump may need it
    created: int
    pid: int  # in its own namespace
    pid_namespace: int
    started: int
    boot: str
    host: str
    chunks: list[Chunk]


def damage(origin: Origin, problem: str) -> Damaged:
    return Damaged(f"{printable(str(origin))} {problem}.")


def open_stored(path: Path) -> BinaryIO:
    """Open a file of the store, without waiting on a pipe that has taken its place."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        raise damage(path, "is missing") from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise damage(path, "is not a file")
    return open(fd, "rb", buffering=0)


def sealed(magic: bytes, body: bytes) -> bytes:
    """Return the content of a file that holds `body`."""
    checked = body + SEAL.pack(magic, VERSION, 0)[:-4]
    return checked + zlib.crc32(checked).to_bytes(4, "little")


def read_small(path: Path) -> memoryview:
    """Return a sealed file's content, or nothing if it is too large to be one."""
    with open_stored(path) as file:
        is_plausible = os.fstat(file.fileno()).st_size <= LARGEST_FILE
        return memoryview(file.read() if is_plausible else b"")


def unsealed(content: memoryview, magic: bytes, origin: Origin) -> memoryview:
    """Return what comes before the seal, if that is in order."""
    if len(content) >= SEAL.size:
        found, version, crc = SEAL.unpack(content[-SEAL.size :])
        if found == magic and crc == zlib.crc32(content[:-4]):
            if version != VERSION:
                raise Mismatch(
                    f"{printable(str(origin))} has format version {version}, and this ckptscope "
                    f"reads version {VERSION}. Use a newer ckptscope."
                )
            return content[: -SEAL.size]
    raise damage(origin, "is damaged")


def read_sealed(path: Path, magic: bytes) -> memoryview:
    return unsealed(read_small(path), magic, path)


def check_key(path: Path) -> None:
    if len(read_sealed(path, KEY_MAGIC)) != KEY_BYTES:
        raise damage(path, "is damaged")


def _is_valid(chunk: Chunk) -> bool:
    least = CHUNK_BYTES if SUFFIXES.get(chunk.encoding) == "raw" else 1
    return chunk.encoding in SUFFIXES and least <= chunk.length <= CHUNK_BYTES


def read_manifest(path: Path) -> Manifest:
    return decode_manifest(read_small(path), path)


def decode_manifest(content: memoryview, origin: Origin) -> Manifest:
    """Return the manifest, with each chunk once."""
    body = unsealed(content, MANIFEST_MAGIC, origin)
    if len(body) < MANIFEST.size or (len(body) - MANIFEST.size) % ENTRY.size:
        raise damage(origin, "is damaged")
    flags, created, pid, namespace, started, *names = MANIFEST.unpack_from(body)
    boot, host = (name.partition(b"\0")[0].decode(errors="replace").strip() for name in names)
    chunks = [*map(Chunk._make, dict.fromkeys(ENTRY.iter_unpack(body[MANIFEST.size :])))]
    if not all(map(_is_valid, chunks)):
        raise damage(origin, "is damaged")
    return Manifest(bool(flags & _DUMPED), created, pid, namespace, started, boot, host, chunks)


def check_chunk(content: memoryview, chunk: Chunk, origin: Origin) -> None:
    """Raise `Damaged` unless that is the content of the chunk's file."""
    body = unsealed(content, CHUNK_MAGIC, origin)
    if len(content) != chunk.file_bytes or body[-ENTRY.size :] != ENTRY.pack(*chunk):
        raise damage(origin, "holds another chunk")
