"""The control groups that bind a process, in version 1 or 2."""

from ckptscope.checkpoint.host import procfs

MOUNT = "/sys/fs/cgroup"
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def folders(pid: int, controller: str) -> list[str]:
    """Its group and that group's ancestors.

    Inside a container the path often does not exist and the mount's root is the group, which
    walking up also finds.
    """
    found = []
    for line in procfs.lines(f"/proc/{pid}/cgroup"):
        names, _, path = line.partition(":")[2].partition(":")
        steps = [step for step in path.split("/") if step]
        if ".." in steps or (names and controller not in names.split(",")):
            continue  # a path with `..` lies outside our cgroup namespace
        mount = f"{MOUNT}/{controller}" if names else MOUNT
        found += ["/".join((mount, *steps[:depth])) for depth in range(len(steps), -1, -1)]
    return found


def _number(folder: str, name: str) -> int | None:
    text = procfs.read(f"{folder}/{name}").strip()
    return int(text) if text.isdecimal() else None


def memory_room(folder: str, free_swap: int) -> int | None:
    """Bytes that the group can take before the OOM killer comes. None: it has no limit."""
    for limit_file, usage_file, prefix in _MEMORY_FILES:
        limit, usage = _number(folder, limit_file), _number(folder, usage_file)
        if limit is None or usage is None:
            continue
        stat = procfs.numbers(f"{folder}/memory.stat")
        cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
        if (most := _number(folder, "memory.swap.max")) is not None:
            free_swap = min(free_swap, most - (_number(folder, "memory.swap.current") or 0))
        elif (both := _number(folder, "memory.memsw.limit_in_bytes")) is not None:
            free_swap = min(free_swap, both - limit)
        return max(0, limit - max(0, usage - cache) + free_swap)
    return None


def quota_cores(pid: int) -> int | None:
    cores = []
    for folder in folders(pid, "cpu"):
        words = procfs.read(f"{folder}/cpu.max").split() or [
            procfs.read(f"{folder}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        if all(word.isdecimal() for word in words):
            cores.append(max(1, int(words[0]) // int(words[1])))
    return min(cores, default=None)


def is_frozen(pid: int) -> bool:
    return any(
        procfs.read(f"{folder}/freezer.state") == "FROZEN\n"
        or "frozen 1" in procfs.read(f"{folder}/cgroup.events")
        for folder in folders(pid, "freezer")
    )
