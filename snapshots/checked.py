"""Check a program's files against a snapshot, and read each at most once on this machine."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptscope.checkpoint.errors import Damaged
from ckptscope.checkpoint.host import folders
from ckptscope.files import replacing
from ckptscope.store import checksums
from ckptscope.store.progress import Progress
from ckptscope.store.record import File

_VERSION = 1
_KEPT_S = 30 * 24 * 3600


def _stamp(path: str) -> str | None:
    try:
        return checksums.stamp(os.stat(path))
    except OSError:
        return None


def _recall(memo: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (found := json.loads(memo.read_bytes()))["version"] == _VERSION:
            return dict(found["stamps"])
    return {}


def _remember(memo: Path, stamps: dict[str, str | None]) -> None:
    with suppress(OSError):  # then they are read again
        memo.parent.mkdir(0o700, parents=True, exist_ok=True)
        for other in memo.parent.iterdir():
            if time.time() - other.stat().st_mtime > _KEPT_S:
                other.unlink()
        with replacing(memo) as file:
            file.write(json.dumps({"version": _VERSION, "stamps": stamps}).encode())


def changes(files: Sequence[File], step: str, progress: Progress) -> list[Damaged]:
    """Return an error for each of the files, which have absolute paths, whose content has changed.

    One that is not the very file that was saved, as on another machine, is read. If all is well,
    its stamp is remembered in the state folder.
    """
    if not (doubtful := [file for file in files if not checksums.is_untouched(file)]):
        return []
    content = ascii([(file.path, file.size, file.crcs) for file in files])
    memo = Path(folders.state_folder("checked"), hashlib.sha256(content.encode()).hexdigest())
    known, stamps = _recall(memo), {file.path: _stamp(file.path) for file in doubtful}
    unread = [file for file in doubtful if known.get(file.path, "") != stamps[file.path]]
    found = [*checksums.changes(Path("/"), unread, step, progress)]
    if unread and not found:
        _remember(memo, stamps)
    return found
