"""What a program took in while it started: files and variables. A change makes its snapshot stale.

`shims/replica/reads.c` lists the files.
"""

import hashlib
import json
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.checkpoint.errors import Refused
from ckptscope.snapshots import caches, checked, scratch
from ckptscope.store import checksums, formats
from ckptscope.store.progress import Progress
from ckptscope.store.record import File
from ckptscope.text import printable

PART = "inputs"
VARIABLE = "CKPTSCOPE_READS"
_MAGIC = b"CKPTINPT"
_NOT_INPUTS = re.compile(  # these tell of the machine or the moment
    r"/(proc|sys)/|/(var/)?run/secrets/|/dev/(?!shm/)|/etc/(hosts|hostname|resolv\.conf|machine-id)$"
)
_BYTECODE = re.compile(r"(.*?)(?:/__pycache__)?(/[^/]+?)\.[a-z]+-\d+[\w.-]*\.pyc")


def _digests(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: hashlib.sha256(os.fsencode(text)).hexdigest() for name, text in settings.items()}


def _changed_meanwhile(path: str) -> Refused:
    return Refused(
        f"{printable(path)} changed while the program started, so a snapshot would be stale."
    )


class Watch:
    """Has the shim list what one program reads, from its start until it is saved.

    Start the program with `environment`. `settings` are what else it depends on, by name.
    `example` is kept as JSON: a request and its answer, for replicas to be checked against.
    """

    def __init__(self, environment: Mapping[str, str], settings: Mapping[str, str]) -> None:
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        folder = stack.enter_context(scratch.folder())
        self._list = folder / os.urandom(16).hex()
        self._list.touch()
        # The program may become another user. Only those who see its variables know the name.
        self._list.chmod(0o622)
        folder.chmod(0o711)
        self._began_ns = self._list.stat().st_ctime_ns
        self._settings, self._bytecode = settings, environment.get("PYTHONPYCACHEPREFIX", "")
        self._is_cached = caches.matcher(environment.get)
        self.example: list[Any] = []
        self.environment = {**environment, VARIABLE: str(self._list)}

    def _source_of(self, path: str) -> str | None:
        """Python opens only the bytecode of a module whose source is as it was."""
        if not (found := _BYTECODE.fullmatch(path)):
            return None
        return f"{found[1].removeprefix(self._bytecode.rstrip('/'))}{found[2]}.py"

    def _files(self, listed: bytes) -> Iterator[str]:
        """Leave out what the program made, in this run or an earlier one, or has removed again."""
        rows = [os.fsdecode(line).split(" ", 4) for line in listed.split(b"\0")[:-1]]
        made = {f"{device} {inode}" for use, device, inode, *_ in rows if use == "w"}
        updated = {f"{device} {inode}" for use, device, inode, *_ in rows if use == "u"}
        for use, device, inode, changed_ns, opened in dict.fromkeys(map(tuple, rows)):
            path = (source := self._source_of(opened)) or opened
            if use == "w" or _NOT_INPUTS.match(path) or self._is_cached(path):
                continue
            if not os.path.isfile(path):
                continue
            if (file := f"{(now := os.stat(path)).st_dev} {now.st_ino}") in made:
                continue
            if source:
                is_same = now.st_ctime_ns <= self._began_ns
            else:
                is_as_read = file in updated or now.st_ctime_ns == int(changed_ns)
                is_same = file == f"{device} {inode}" and is_as_read
            if not is_same:
                raise _changed_meanwhile(path)
            yield path

    def finish(self, progress: Progress) -> bytes:
        """End the list, and return the content of the snapshot's part."""
        try:
            listed = self._list.read_bytes()
            paths = sorted({*self._files(listed)})
        except (FileNotFoundError, ValueError):
            raise Refused(
                "The list of the files that the program read is lost, so a snapshot could not be "
                f"known to be stale. Make room in {printable(str(self._list.parents[1]))}."
            ) from None
        finally:
            self.close()
        files = checksums.describe(Path("/"), paths, "Reading what the program read", progress)
        body = {"settings": _digests(self._settings), "files": files, "example": self.example}
        return formats.sealed(_MAGIC, json.dumps(body).encode())


class Inputs(NamedTuple):
    settings: dict[str, str]  # the digest of each
    files: list[File]
    example: list[Any]

    def why_stale(self, settings: Mapping[str, str], progress: Progress) -> str | None:
        """Return the first difference between these and what a start would take in now."""
        then, now = self.settings, _digests(settings)
        if names := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
            return printable(f"{', '.join(names)} changed.")
        return next(map(str, checked.changes(self.files, "Checking what it read", progress)), None)


def decode(content: memoryview, origin: formats.Origin) -> Inputs:
    body = formats.unsealed(content, _MAGIC, origin)
    try:
        stored = json.loads(bytes(body))
        files = [File(*file) for file in stored["files"]]
        return Inputs(dict(stored["settings"]), files, list(stored.get("example", ())))
    except (ValueError, TypeError, KeyError):
        raise formats.damage(origin, "is damaged") from None
