"""Where ckptscope keeps what must outlast a command."""

import os
import stat
from contextlib import suppress

from ckptscope.errors import UsageError

RUNTIME_VARIABLE = "CKPTSCOPE_RUNTIME_DIR"
_RUNTIME_PARENTS = ("/tmp", "/dev/shm")  # not $TMPDIR: every command must find the same folder


def state_folder(name: str) -> str:
    """The path of that folder in the user's state directory. It may not exist yet."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "ckptscope", name)


def runtime_folder() -> str | None:
    """The private folder that this user's commands share, made if need be. None: there is none."""
    chosen = os.environ.get(RUNTIME_VARIABLE)
    for parent in [chosen] if chosen else _RUNTIME_PARENTS:
        folder = f"{parent}/ckptscope-{os.geteuid()}"
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            found = os.lstat(folder)
            if found.st_uid == os.geteuid() and found.st_mode & ~0o7000 == stat.S_IFDIR | 0o700:
                return folder
    return None


def check_runtime_folder() -> None:
    """Refuse to go on without a folder that the user has named."""
    if (chosen := os.environ.get(RUNTIME_VARIABLE)) and not runtime_folder():
        raise UsageError(
            f"{RUNTIME_VARIABLE} is {chosen!r}, in which we cannot have a private folder. Nothing "
            "was changed. Name a folder that you can write in, or unset it."
        )
