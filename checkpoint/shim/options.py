"""The accelerator's options, checked and turned into the shim's settings."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptscope.checkpoint.host import resources, target_files
from ckptscope.errors import Error, UsageError
from ckptscope.text import MIB, folder_name, parse_size, size

MIN_MAX_RAM = 64 * MIB
_LONGEST_PATH = 799  # the shim's room for one, in shims/base/settings.h

Folder = str | os.PathLike[str]
Size = int | str


def byte_count(amount: Size) -> int:
    """Return a size that was given in bytes, or as text such as "8GiB", in bytes."""
    return parse_size(str(amount))


@dataclass(frozen=True)
class Options:
    """How the accelerator is to work in one process. `ckptscope.launch` explains each field."""

    keep: bool = False
    threads: int | None = None
    skip_zeros: bool = False
    spill: Folder | None = None
    max_ram: Size | None = None
    store: Folder | None = None
    direct: bool = False
    cache_plugin: bool = False

    def __post_init__(self) -> None:
        is_count = type(self.threads) is int and 0 < self.threads < 1 << 32
        if self.threads is not None and not is_count:
            raise UsageError(f"{self.threads!r} is not a number of threads. Give 1 or more.")
        for field in ("spill", "store"):
            if (folder := getattr(self, field)) is not None:
                object.__setattr__(self, field, folder_name(folder))
        if (self.spill is None) != (self.max_ram is None):
            raise UsageError("A spill folder and a limit on RAM go together. Give both or neither.")
        if self.max_ram is not None and byte_count(self.max_ram) < MIN_MAX_RAM:
            raise UsageError(f"The limit on RAM must be at least {size(MIN_MAX_RAM)}.")
        if self.keep and (self.skip_zeros or self.spill):
            raise UsageError(
                "Keeping the buffer spends the memory that skipping zeros or spilling is to save. "
                "Choose one."
            )
        if self.spill and self.direct:
            raise UsageError(
                "The direct path's copy does not spill, so the limit on RAM would not hold. "
                "Give it a store instead."
            )
        if self.cache_plugin and not self.direct:
            raise UsageError("Only the direct path can drop a cache.", options=["direct"])
        if self.spill and self.store:
            raise UsageError("An image goes to a store or to a spill folder. Choose one.")

    def settings(self, pid: int | None = None) -> dict[str, str]:
        """Return every setting, for a program that we start or for the running process `pid`.

        Folders are checked, and named, as that process sees them. The direct path is left as it
        is unless it was asked for.
        """
        return {
            "CKPTSCOPE_FAST": "1",
            "CKPTSCOPE_KEEP": "1" if self.keep else "0",
            "CKPTSCOPE_THREADS": str(self.threads or 0),
            "CKPTSCOPE_SKIP_ZEROS": "1" if self.skip_zeros else "0",
            "CKPTSCOPE_MAX_RAM": str(byte_count(self.max_ram) if self.max_ram else 0),
            "CKPTSCOPE_SPILL": _checked_spill_folder(Path(self.spill), pid) if self.spill else "",
            "CKPTSCOPE_STORE": _checked_store(Path(self.store), pid) if self.store else "",
            **({"CKPTSCOPE_DIRECT": "1"} if self.direct else {}),
        }


def _shares_our_files(pid: int | None) -> bool:
    return pid is None or target_files.sees_our_files(pid)


def _try_writing(folder: Path, pid: int | None, purpose: str) -> tuple[str, bool]:
    """Return the folder's name for the shim, and whether the folder is in memory."""
    with ExitStack() as stack:
        try:
            if pid is None or _shares_our_files(pid):
                folder = ours = folder.resolve()
            else:
                ours = target_files.open_folder(pid, str(folder := folder.absolute()), stack)
            fd = os.open(ours, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError as error:
            raise Error(
                f"Cannot {purpose} {folder}: {error.strerror}. "
                "Name a writable folder on a local disk."
            ) from None
        stack.callback(os.close, fd)
        if len(os.fsencode(folder)) > _LONGEST_PATH:
            raise Error(f"Cannot {purpose} {folder}: its path is too long. Use a shorter one.")
        return str(folder), resources.is_in_memory(fd)


def _checked_spill_folder(folder: Path, pid: int | None) -> str:
    theirs, is_in_memory = _try_writing(folder, pid, "spill to")
    if is_in_memory:
        raise Error(
            f"Cannot spill to {theirs}: it is itself in memory, so that would save nothing. "
            "Name a folder on a disk."
        )
    return theirs


def _checked_store(folder: Path, pid: int | None) -> str:
    if _shares_our_files(pid):
        with suppress(OSError):  # the attempt to write says what is wrong
            folder.mkdir(0o700, parents=True, exist_ok=True)
    return _try_writing(folder, pid, "keep a store in")[0]
