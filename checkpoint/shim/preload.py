"""Find the shim, and start programs with it."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptscope.checkpoint.host import native
from ckptscope.checkpoint.shim.channel import LIBRARY
from ckptscope.errors import Error
from ckptscope.files import replacing


def library(build: str = "") -> Path:
    """The shim's file. The build "floor" can discard data, and is only for measuring."""
    return Path(native.find(os.path.join(build, LIBRARY)))


def copy_library(folder: Path) -> Path:
    """Replaced by a rename: overwriting a loaded library in place would crash its processes."""
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / LIBRARY) as copy:
        copy.write(library().read_bytes())
        os.fchmod(copy.fileno(), 0o755)
    return folder.absolute() / LIBRARY


def environment(
    settings: Mapping[str, str], build: str = "", base: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return `base`, or our own environment, with the settings and the shim added.

    The shim goes in front of any other preloads, because it must see who calls `ioctl`.
    """
    base = os.environ if base is None else base
    shim = str(library(build))
    if " " in shim or ":" in shim:
        raise Error(
            f"LD_PRELOAD cannot name {shim}, which has a space or a colon in it. Install "
            "ckptscope elsewhere, or preload a copy made with `ckptscope shim --copy DIR`."
        )
    others = base.get("LD_PRELOAD", "").replace(":", " ").split()
    preloads = [shim, *(other for other in others if os.path.basename(other) != LIBRARY)]
    return {**base, **settings, "LD_PRELOAD": ":".join(preloads)}


def check_program(
    command: Sequence[str], path: str | None = None, cwd: str | os.PathLike[str] | None = None
) -> None:
    """Raise an error unless the program can be run, from folder `cwd` and with that PATH."""
    program = os.path.join(cwd, command[0]) if cwd and os.sep in command[0] else command[0]
    if shutil.which(program, path=path) is None:
        problem = "it is not executable" if os.path.exists(program) else "it was not found"
        raise Error(f"Cannot run {command[0]}: {problem}. Check the name, PATH and permissions.")
