"""A snapshot carries the shim that its processes have mapped, so that it outlasts an upgrade."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ckptscope.checkpoint.host import folders
from ckptscope.checkpoint.shim.channel import LIBRARY
from ckptscope.files import replacing
from ckptscope.store import checksums, formats
from ckptscope.store.progress import ignore
from ckptscope.store.record import Record

_PART = "shim-"


def carry(needed: Iterable[str], draft: Path) -> None:
    """Copy each of the needed files that is a shim into the draft."""
    for number, path in enumerate(p for p in needed if os.path.basename(p) == LIBRARY):
        shutil.copyfile(path, draft / f"{_PART}{number}")


def _unpack(part: Path) -> str:
    """A replica maps it from outside the store, which may go away or forbid running its files."""
    with formats.open_stored(part) as file:
        content = file.read()
    path = Path(folders.state_folder("shims"), hashlib.sha256(content).hexdigest(), LIBRARY)
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as copy:
            copy.write(content)
    return str(path.absolute())


def stand_ins(place: Path, found: Record) -> dict[str, str]:
    """Return, by the path of each shim that has changed or gone, that of a copy of the old one."""
    parts = {(p.size, *p.crcs): p.path for p in found.parts if p.path.startswith(_PART)}
    return {
        need.path: _unpack(place / part)
        for need in found.needs
        if (part := parts.get((need.size, *need.crcs)))
        and not checksums.is_untouched(need)
        and any(checksums.changes(Path("/"), [need], "", ignore))
    }
