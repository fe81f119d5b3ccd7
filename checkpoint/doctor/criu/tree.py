"""Find the processes that CRIU would dump, and gather what would stop it in each."""

import os
from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.doctor.criu import files, sockets, tasks
from ckptscope.checkpoint.doctor.criu.obstacle import Obstacle, Rule, Task, read_task
from ckptscope.checkpoint.doctor.finding import Finding, Level, ok, unknown
from ckptscope.checkpoint.host import procfs
from ckptscope.text import printable

_UNCERTAIN = (files.UNSEEN_GHOST, sockets.UNSEEN_PEER)
_MOST_NAMED = 4


def _lineage(pid: int) -> Iterator[int]:
    while pid and (found := tasks.place(pid)):
        yield pid
        pid = found.parent


def dump_root(pid: int) -> int:
    """Return the top of the program that `pid` is part of: a worker is not dumped by itself.

    That is its session's leader, or under a terminal its job's. It is never a process that we run
    under, since CRIU would be run from there too.
    """
    ours, start, root = set(_lineage(os.getpid())), tasks.place(pid), pid
    for ancestor in [*_lineage(pid)][1:]:
        found = tasks.place(ancestor)
        if not start or not found or ancestor in ours or found.session != start.session:
            break
        if start.terminal and found.group != start.group:
            break
        root = ancestor
    return root


def _finding(pid: int, rule: Rule, found: Sequence[Obstacle]) -> Finding:
    things = [*dict.fromkeys(obstacle.thing for obstacle in found)]
    more = f" and {len(things) - _MOST_NAMED} more" if len(things) > _MOST_NAMED else ""
    name = stat.name if (stat := procfs.stat(pid)) else "exited"
    problem = rule.problem.format(", ".join(things[:_MOST_NAMED]) + more)
    # Only --ghost-limit depends on the thing, and the largest size covers them all.
    own = max((obstacle.flags for obstacle in found), key=lambda f: (len(" ".join(f)), f))
    level = Level.UNKNOWN if rule in _UNCERTAIN else Level.WARNING
    detail = printable(f"Process {pid} ({name}) {problem}")
    return Finding(rule.check, level, detail, rule.remedy, pid, (*rule.flags, *own))


def _obstacles(tree: Sequence[Task]) -> Iterator[tuple[int, Obstacle]]:
    root = tree[0].pid
    own_ipc = tasks.has_other_namespace(root, os.getpid(), "ipc")
    held = (fd for task in tree for fd in task.descriptors)
    inside = {fd.status.st_ino for fd in held if fd.link.startswith("socket:")}
    yield from ((root, obstacle) for obstacle in tasks.root_obstacles(root))
    for task in tree:
        found = (
            *tasks.obstacles(task, tree),
            *files.obstacles(task, own_ipc),
            *sockets.obstacles(task, inside),
        )
        yield from ((task.pid, obstacle) for obstacle in found)
    yield from files.outside_pipes(tree)


def _is_closed_to_us(pid: int) -> bool:
    try:
        os.readlink(f"/proc/{pid}/cwd")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def examine_from(root: int) -> Iterator[Finding]:
    """Yield what would stop `criu dump --tree ROOT`, and what would spoil its restore."""
    tree = [read_task(pid) for pid in (root, *procfs.descendants(root)) if pid != os.getpid()]
    grouped: dict[tuple[int, Rule], list[Obstacle]] = {}
    for pid, obstacle in _obstacles(tree or [read_task(root)]):
        grouped.setdefault((pid, obstacle.rule), []).append(obstacle)
    found = [_finding(pid, rule, obstacles) for (pid, rule), obstacles in grouped.items()]
    for pid in (task.pid for task in tree if _is_closed_to_us(task.pid)):
        detail = f"The files of process {pid} are closed to us."
        found.append(unknown("criu", detail, "Ask again as root.")._replace(pid=pid))
    if not any(finding.check == "criu" for finding in found):
        below = f" or the {len(tree) - 1} below it" if len(tree) > 1 else ""
        yield ok("criu", f"No known obstacle was seen in process {root}{below}.")
    yield from found


def examine(pid: int) -> Iterator[Finding]:
    """Yield the findings for the whole program that `pid` is part of."""
    return examine_from(dump_root(pid))
