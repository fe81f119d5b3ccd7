"""What /proc says about a process tree that is being saved or started."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host import procfs
from ckptscope.snapshots import mounts
from ckptscope.snapshots.criu.connections import unmapped

_ESTABLISHED = "01"
_NAMESPACES = {"pid": "pid", "mnt": "mount", "net": "network"}


def check(pids: Sequence[int]) -> None:
    """Refuse a tree, given from its root down, that CRIU could not bring back beside us."""
    refusal = f"Cannot save {pids[0]}"
    if os.getpid() in pids:
        raise Refused(f"{refusal}: we are part of its tree. Do it from another process.")
    if pids[0] == 1:
        raise Refused(
            f"{refusal}: it is the first process of its container. Start the program under an "
            "init, such as `tini` or a shell, and save the program."
        )
    is_replica = mounts.is_replica(pids[0])  # CRIU joins it in its mounts
    for pid in pids:
        for kind, word in _NAMESPACES.items():
            beside = pids[0] if is_replica and kind == "mnt" else "self"
            with suppress(FileNotFoundError):
                if not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/{beside}/ns/{kind}"):
                    raise Refused(
                        f"{refusal}: process {pid} is in another {word} namespace. Nothing was "
                        f"changed. Save it from inside, as with `nsenter --all --target {pid}`."
                    )
        if (tracer := procfs.status(pid).get("TracerPid", "0")) != "0":
            raise Refused(f"{refusal}: process {tracer} traces {pid}, so CRIU cannot. Detach it.")


def outside_sockets(root: int) -> list[int]:
    """Return the inodes of the root's standard streams that are sockets, as under systemd."""
    streams = [to for fd, to in procfs.descriptors(root).items() if fd < 3]
    return sorted({int(to[8:-1]) for to in streams if to.startswith("socket:[")})


def _end(written: str) -> tuple[str, str]:
    address, _, port = written.partition(":")
    words = (bytes.fromhex(address[at : at + 8])[::-1] for at in range(0, len(address), 8))
    return unmapped(b"".join(words)), port


def talks_to_itself(pids: Sequence[int]) -> bool:
    """Return whether the processes hold both ends of a TCP connection."""
    held = {to for pid in pids for to in procfs.descriptors(pid).values()}
    rows = (line.split() for name in ("tcp", "tcp6") for line in procfs.lines(f"/proc/net/{name}"))
    ends = {
        (_end(row[1]), _end(row[2]))
        for row in rows
        if row[3:4] == [_ESTABLISHED] and f"socket:[{row[9]}]" in held
    }
    return any((theirs, ours) in ends for ours, theirs in ends)


def has_own_terminal(pids: Sequence[int]) -> bool:
    return any(to.endswith("/ptmx") for pid in pids for to in procfs.descriptors(pid).values())


def bytes_moved(pids: Sequence[int], direction: str) -> int:
    """Return how much the processes have read (`rchar`) or written (`wchar`)."""
    return sum(procfs.numbers(f"/proc/{pid}/io").get(direction, 0) for pid in pids)
