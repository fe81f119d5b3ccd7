"""The accelerator's options, checked and turned into the shim's settings."""

import ctypes
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ckptscope.checkpoint.host import target_files
from ckptscope.errors import Error, UsageError
from ckptscope.text import MIB, size

MIN_MAX_RAM = 64 * MIB
_IN_MEMORY = (0x01021994, 0x858458F6)  # statfs types: tmpfs and ramfs


@dataclass(frozen=True)
class Options:
    keep: bool = False
    threads: int | None = None
    skip_zeros: bool = False
    spill: Path | None = None
    max_ram: int | None = None

    def __post_init__(self) -> None:
        if (self.spill is None) != (self.max_ram is None):
            raise UsageError("--spill and --max-ram go together")
        if self.max_ram is not None and self.max_ram < MIN_MAX_RAM:
            raise UsageError(f"--max-ram must be at least {size(MIN_MAX_RAM)}")
        if self.keep and (self.skip_zeros or self.spill):
            raise UsageError("--keep spends memory that --skip-zeros and --spill are to save")

    def settings(self, pid: int | None = None) -> dict[str, str]:
        """For a program that we start, or for process `pid`, whose spill folder it then is."""
        return {
            "CKPTSCOPE_FAST": "1",
            "CKPTSCOPE_KEEP": str(int(self.keep)),
            "CKPTSCOPE_THREADS": str(self.threads or 0),
            "CKPTSCOPE_SKIP_ZEROS": str(int(self.skip_zeros)),
            "CKPTSCOPE_MAX_RAM": str(self.max_ram or 0),
            "CKPTSCOPE_SPILL": _checked_spill_folder(self.spill, pid) if self.spill else "",
        }


def _file_system_type(fd: int) -> int:
    answer = (ctypes.c_ulong * 32)()
    ctypes.CDLL(None).fstatfs(fd, answer)
    return int(answer[0]) & 0xFFFFFFFF


def _checked_spill_folder(folder: Path, pid: int | None) -> str:
    with ExitStack() as stack:
        try:
            if pid is None or target_files.sees_our_files(pid):
                folder = ours = folder.resolve()
            else:
                ours = target_files.open_folder(pid, str(folder := folder.absolute()), stack)
            fd = os.open(ours, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError as error:
            raise Error(
                f"Cannot spill to {folder}: {error.strerror}. "
                "Name a writable folder on a local disk."
            ) from None
        stack.callback(os.close, fd)
        if _file_system_type(fd) in _IN_MEMORY:
            raise Error(
                f"Cannot spill to {folder}: it is itself in memory, so that would save nothing. "
                "Name a folder on a disk."
            )
    return str(folder)
