"""Run CRIU, without its plugins: the processes are off the GPU whenever it handles them."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptscope.checkpoint.errors import Missing, NotAllowed
from ckptscope.checkpoint.host import killing, procfs
from ckptscope.interrupts import Deferred
from ckptscope.snapshots.criu import connections
from ckptscope.snapshots.errors import CriuFailed, CriuNoRoom, NoNamespace
from ckptscope.text import printable

VARIABLE = "CKPTSCOPE_CRIU"
_OLDEST = 4
_CAP_SYS_ADMIN, _CAP_CHECKPOINT_RESTORE = 21, 40
_MOST_ERRORS = 4
_HARMLESS = "Can't setup RLIMIT_NOFILE for self"
_PAUSED, _READY = "ckptscope-paused", "ckptscope-ready"
# CRIU gives its scripts no stdin, so this one reads CRIU's own.
_WHILE_RESTORING = {
    "post-restore": f"echo {_PAUSED}; read -r go </proc/$PPID/fd/0",
    "post-resume": f"echo {_READY}",
}
# A replica belongs to the cgroup of whoever starts it.
_OPTIONS = ["--no-default-config", "--manage-cgroups=ignore", "--file-locks"]
_KEEP_TCP, _CLOSE_TCP = ["--tcp-established", "--network-lock", "skip"], ["--tcp-close"]
_DUMP_OPTIONS = ["--leave-running", "--shell-job", "--skip-in-flight", "--link-remap"]
_LARGEST_DELETED_FILE = "1G"
_NEW_PIDS = ["unshare", "--pid", "--fork", "--mount-proc", "--propagation", "slave"]


def locate() -> str:
    """Return the path of CRIU, if there is one and we may use it."""
    name = os.environ.get(VARIABLE) or "criu"
    path = shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin")
    if not path:
        raise Missing(
            f"A snapshot needs CRIU {_OLDEST}, and there is no program {printable(name)}. "
            f"Install it, or set {VARIABLE} to its path.",
        )
    capabilities = int(procfs.status(os.getpid()).get("CapEff", "-1"), 16)
    if not capabilities & (1 << _CAP_SYS_ADMIN | 1 << _CAP_CHECKPOINT_RESTORE):
        raise NotAllowed(
            "CRIU needs root's rights. Run this as root, and in a container as a privileged one.",
        )
    return os.path.abspath(path)


def find() -> str:
    """Return the path of CRIU, having also run it to see that it is new enough."""
    path = locate()
    said = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace")
    version = re.search(r"Version: ((\d+)\S*)", said.stdout)
    if not version or int(version[2]) < _OLDEST:
        found = f"is version {version[1]}" if version else f"gave no version: {said.stderr.strip()}"
        raise CriuFailed(
            printable(f"A snapshot needs CRIU {_OLDEST} or later, and {path} {found}. ")
            + f"Install a newer one, or set {VARIABLE} to its path."
        )
    return path


def _command(criu: str, verb: str, images: Path, work: Path, at: Mapping[str, str]) -> list[str]:
    """`at` has the shell code that CRIU is to run at some of its actions."""
    script, no_plugins = work / "action", work / "no-plugins"
    cases = "".join(f"{action})\n{code}\n;;\n" for action, code in at.items())
    script.write_bytes(
        os.fsencode(f'#!/bin/sh -e\ncase "$CRTOOLS_SCRIPT_ACTION" in\n{cases}esac\n')
    )
    script.chmod(0o700)
    no_plugins.mkdir(exist_ok=True)
    places = ["-D", images, "-W", work, "-L", no_plugins, "--action-script", script]
    return [criu, verb, *_OPTIONS, *map(str, places)]


def _failure(verb: str, printed: bytes) -> CriuFailed:
    said = printed.decode(errors="replace")
    lines = [line for line in said.splitlines() if "Error (" in line and _HARMLESS not in line]
    lines = lines or said.splitlines()[-2:]
    errors = [printable(re.sub(r".*Error \(.*?\): ", "", line)) for line in lines[:_MOST_ERRORS]]
    message = "\n  ".join([f"CRIU could not {verb} the processes. It said:", *errors])
    if "Can't get 1:16 opt" in said:
        message += "\nOn Linux 6.16 and later, a program with a TCP socket needs CRIU 4.2."
    if "Can't open cwd" in said and (gone := re.search("Can't open file (.*) on restore", said)):
        message += f"\nThe program was working in /{printable(gone[1])}. Make that folder here."
    return (CriuNoRoom if re.search("No space left|quota exceeded", said) else CriuFailed)(message)


def dump(
    criu: str,
    pid: int,
    images: Path,
    work: Path,
    outside_sockets: Iterable[int],
    copies: Mapping[str, Path],
    keep_tcp: bool,
    in_its_mounts: bool,
    **options: Any,
) -> None:
    """Dump the tree and leave it running. `copies` are made of files while it is frozen."""
    copying = (shlex.join(["cp", source, str(copy)]) for source, copy in copies.items())
    command = _command(criu, "dump", images, work, {"post-dump": "\n".join(copying)})
    command += [*_DUMP_OPTIONS, "--ghost-limit", _LARGEST_DELETED_FILE, "--tree", str(pid)]
    command += _KEEP_TCP if keep_tcp else _CLOSE_TCP
    command += [f"--external=unix[{inode}]" for inode in outside_sockets]
    command[:0] = ["nsenter", f"--mount=/proc/{pid}/ns/mnt"] * in_its_mounts
    # A CRIU that is stopped halfway can take the tree with it, so nothing may cut it short.
    with Deferred(), open(work / "printed", "wb") as printed:
        options |= {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}
        running = subprocess.Popen(command, start_new_session=True, **options)
        try:
            running.wait()
        finally:
            running.wait()
    if running.returncode:
        raise _failure("save", (work / "printed").read_bytes())


class Restore:
    """A CRIU that restores a tree, and then stays as its parent until all of it has ended.

    It is not our child. With `new_pids`, it is the first process of a new pid namespace.
    It pauses at the last moment at which it can still give up, before any of the tree has run.
    """

    def __init__(
        self,
        criu: str,
        images: Path,
        work: Path,
        provided: Mapping[str, int],
        new_pids: bool,
    ) -> None:
        command = _command(criu, "restore", images, work, _WHILE_RESTORING)
        command += _KEEP_TCP if any(images.glob(f"{connections.STREAM}*")) else _CLOSE_TCP
        command += [f"--inherit-fd=fd[{fd}]:{path[1:]}" for path, fd in provided.items()]
        # It waits for a line, so that nothing runs before the caller knows what to clean up.
        detached = ["setsid", "--fork", "/bin/sh", "-c", 'echo $$; exec "$@"', "sh"]
        gate = ["/bin/sh", "-c", 'readlink /proc/self/ns/pid; read -r go && exec "$@"', "sh"]
        self._shell = subprocess.Popen(
            [*detached, *_NEW_PIDS * new_pids, *gate, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            pass_fds=[*provided.values()],
        )
        assert self._shell.stdout
        said = self._shell.stdout.readline() + self._shell.stdout.readline()
        self._shell.wait()
        numbers = re.fullmatch(rb"(\d+)\npid:\[(\d+)\]\n", said)
        if not numbers or not (found := procfs.stat(int(numbers[1]))):
            with self._shell:
                raise NoNamespace(str(_failure("start", said.partition(b"\n")[2] or said)))
        self.pid, self.pid_namespace = map(int, numbers.groups())
        self.started = found.started

    def close(self) -> None:
        """Stop talking to it. Unless it was resumed, it then gives up."""
        with suppress(BrokenPipeError):
            self._shell.__exit__(None, None, None)

    def begin(self) -> None:
        assert self._shell.stdin
        with suppress(BrokenPipeError):  # what it has said tells why
            os.write(self._shell.stdin.fileno(), b"go\n")

    def await_pause(self) -> None:
        self._await(_PAUSED)

    def resume(self) -> None:
        """Let it go on from its pause, and wait until the tree runs."""
        self.begin()
        self._await(_READY)

    def _await(self, word: str) -> None:
        assert self._shell.stdout
        printed = b""
        for line in self._shell.stdout:
            if line.strip() == word.encode():
                return
            printed += line
        raise _failure("start", printed)


def abandon(pid: int, started: int) -> None:
    """Kill what the `Restore` with that pid has made. It then ends by itself."""
    deadline = time.monotonic() + killing.DYING_S
    while procfs.is_alive(pid, started):
        killing.kill_trees([pid] if time.monotonic() > deadline else procfs.descendants(pid))
        time.sleep(0.005)
