"""Snapshots of random bytes, for what needs a store and no process."""

import random

from ckptscope.store import checksums, formats, record
from ckptscope.store.folder import Folder
from ckptscope.store.progress import ignore


def chunk_file(seed):
    rng = random.Random(seed)
    chunk = formats.Chunk(rng.randbytes(32), formats.CHUNK_BYTES, 2)
    body = rng.randbytes(4096) * (chunk.length // 4096) + formats.ENTRY.pack(*chunk)
    return chunk, memoryview(formats.sealed(formats.CHUNK_MAGIC, body))


def snapshot(path, name, seeds, pages_bytes=17 << 20):
    """Add a snapshot with a chunk for each seed. Return the store's path."""
    (folder := Folder(path)).create()
    if not folder.key.exists():
        folder.key.write_bytes(formats.sealed(formats.KEY_MAGIC, random.randbytes(32)))
    entries = b""
    for chunk, content in map(chunk_file, seeds):
        folder.write(folder.chunk_path(chunk), content, replace=True)
        entries += formats.ENTRY.pack(*chunk)
    parts = {
        "manifest-7": formats.sealed(
            formats.MANIFEST_MAGIC, bytes(formats.MANIFEST.size) + entries
        ),
        "pages-1.img": (random.randbytes(4099) * (pages_bytes // 4099 + 1))[:pages_bytes],
        "pages-2.img": b"",
    }
    with folder.draft() as draft:
        for part, content in parts.items():
            (draft / part).write_bytes(content)
        files = checksums.describe(draft, [*parts], "", ignore)
        machine, members = record.Machine("", [], "", []), [record.SavedProcess(7, "manifest-7")]
        found = record.SnapshotRecord(1, [name], 7, members, machine, [], files, [], [], {})
        (draft / record.FILE_NAME).write_bytes(record.encode(found))
        folder.publish(draft, name, replace=True)
    return path
