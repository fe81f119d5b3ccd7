"""Save a process tree to disk with its GPU memory, and start it again in moments.

Saving and starting need root and CRIU 4. A store is a plain folder, and its snapshots share the
GPU memory that they have in common.

Example: ckptscope snapshot save llama --pid 4121 --store /var/lib/models
"""

import os
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from ckptscope import text
from ckptscope.cli import _arguments
from ckptscope.cli._actions import add_actions
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.errors import UsageError
from ckptscope.interrupts import treat_all_as_ctrl_c
from ckptscope.snapshots.store import Snapshot, Store
from ckptscope.store.repository import Transfer

_VARIABLE = "CKPTSCOPE_STORE"
_QUIET_S = 1.0 if sys.stderr.isatty() else 5.0
_LONGEST_COMMAND = 60


def _port_pair(typed: str) -> tuple[int, int]:
    old, _, new = typed.partition("=")
    if not all(word.isascii() and word.isdigit() and int(word) < 1 << 16 for word in (old, new)):
        raise ArgumentTypeError(f"{typed!r} is not a pair of ports. Write one such as 8001=8002")
    return int(old), int(new)


def configure(parser: ArgumentParser) -> None:
    actions = add_actions(parser, _save, _start, _push, _pull, _list, _verify, _rm)
    saving, starting, pushing, pulling, _, verifying, removing = actions
    for each in actions:
        each.add_argument("--store", metavar="DIR", help=f"the store (default: ${_VARIABLE})")
    for each in (saving, starting, pushing, pulling):
        each.add_argument("name", metavar="NAME", help="the snapshot")
    for each in (pushing, pulling):
        each.add_argument("url", metavar="URL", help="the remote: s3://, gs://, az:// or file://")
    for each in (saving, pushing, pulling):
        each.add_argument("--replace", action="store_true", help="replace a snapshot of that name")
    pushing.add_argument(
        "--verify", action="store_true", help="read back what is there, and mend any damage"
    )
    for each in (verifying, removing):
        each.add_argument("names", nargs="*", metavar="NAME", help="snapshots, or pins")

    number = _arguments.whole_number(1)
    saving.add_argument("-p", "--pid", type=number, required=True, help="the root of the tree")
    saving.add_argument("--stop", action="store_true", help="kill the tree once it is saved")
    saving.add_argument(
        "-t", "--timeout", type=number, default=10_000, metavar="MS", help="for all to lock"
    )

    starting.add_argument(
        "--port",
        type=_port_pair,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="listen on NEW in place of OLD; 0 is any free port",
    )
    starting.add_argument("--pull", metavar="URL", help="pull it, and load it while it arrives")
    starting.add_argument("--log", metavar="FILE", help="append its stdout and stderr to this")
    starting.add_argument("-d", "--device-map", metavar="MAP", help="OLD_UUID=NEW_UUID,...")
    starting.add_argument(
        "--wait", type=_arguments.seconds, default=0, metavar="SECONDS", help="for GPU memory"
    )

    removing.add_argument(
        "--exited", action="store_true", help="also the pins of processes that have exited"
    )
    removing.add_argument(
        "--wait", type=_arguments.seconds, default=60, metavar="SECONDS", help="for other users"
    )


@contextmanager
def _opened(args: Namespace) -> Iterator[Store]:
    """Work that takes long says now and then how far it is."""
    if not (folder := args.store or os.environ.get(_VARIABLE)):
        raise UsageError(f"name the store with --store DIR, or in {_VARIABLE}")
    last = time.monotonic()

    def report(step: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _QUIET_S:
            last = time.monotonic()
            amount = f": {text.size(done)}" if done else ""
            note(f"{step}{amount}{f' of {text.size(total)}' if amount and total else ''}...")

    treat_all_as_ctrl_c()
    yield Store(folder, progress=report)


def _save(args: Namespace) -> None:
    """Save a process and all below it, and leave them running.

    Example: ckptscope snapshot save llama --pid 4121 --store /var/lib/models
    """
    with _opened(args) as store:
        saved = store.save(
            args.name, args.pid, stop=args.stop, replace=args.replace, timeout_ms=args.timeout
        )
    if not saved.accelerated:
        note(
            "Without the shim, its GPU memory went into CRIU's files, which are slow to start "
            "from. Use `ckptscope run --direct` or `ckptscope boost` first."
        )
    for remark in saved.notes:
        note(remark)
    if args.json:
        return print_json(saved._asdict())
    print(f"Saved {saved.name}: {text.size(saved.stored_bytes)} on disk")


def _start(args: Namespace) -> None:
    """Start a replica of a snapshot, and print its pid once it runs on the GPU.

    Example: ckptscope snapshot start llama --port 8001=8002 --store /var/lib/models
    """
    with _opened(args) as store:
        replica = store.start(
            args.name,
            ports=dict(args.port),
            log=args.log,
            device_map=args.device_map,
            wait=args.wait,
            pull=args.pull,
        )
    if replica.copies:
        note(
            f"{text.printable(', '.join(replica.copies))}: in use, or changed since the save. The "
            "replica has its own copy of each, and what it writes there ends with it."
        )
    if args.json:
        return print_json(replica._asdict())
    ports = "".join(f", port {port}" for port in replica.ports.values())
    note(f"Started {args.name}{ports}. Its output goes to {replica.log}.")
    print(replica.pid)


def _report(args: Namespace, verb: str, done: Transfer) -> None:
    if args.json:
        return print_json(done._asdict())
    found = f", and {text.size(done.found_bytes)} was there already" if done.found_bytes else ""
    print(f"{verb} {done.name}: {text.size(done.copied_bytes)} was copied{found}")


def _push(args: Namespace) -> None:
    """Copy a snapshot to a remote. Credentials come from the cloud's usual variables.

    Example: ckptscope snapshot push llama s3://models/snapshots --store /var/lib/models
    """
    with _opened(args) as store:
        done = store.push(args.name, args.url, replace=args.replace, verify=args.verify)
    _report(args, "Pushed", done)


def _pull(args: Namespace) -> None:
    """Copy a snapshot from a remote, and check every byte of it.

    Example: ckptscope snapshot pull llama s3://models/snapshots --store /var/lib/models
    """
    with _opened(args) as store:
        done = store.pull(args.name, args.url, replace=args.replace)
    _report(args, "Pulled", done)


def _when(seconds: int) -> str:
    is_known = 0 < seconds < 1 << 36
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if is_known else ""


def _row(snapshot: Snapshot) -> list[str]:
    if snapshot.error:
        return [snapshot.name, "", "", "cannot be read; `verify` says why", "", "", ""]
    command = " ".join(snapshot.command)
    return [
        snapshot.name,
        _when(snapshot.created),
        ",".join(map(str, snapshot.ports)),
        command if len(command) <= _LONGEST_COMMAND else f"{command[: _LONGEST_COMMAND - 3]}...",
        "no" if snapshot.mismatch else "yes",
        text.size(snapshot.gpu_bytes),
        text.size(snapshot.stored_bytes),
    ]


def _list(args: Namespace) -> None:
    """List the snapshots, and the pins of suspended processes and plain CRIU dumps.

    Example: ckptscope snapshot list --store /var/lib/models
    """
    with _opened(args) as store:
        snapshots, pins = store.snapshots(), store.pins()
    if args.json:
        return print_json(
            {"snapshots": [s._asdict() for s in snapshots], "pins": [p._asdict() for p in pins]}
        )
    header = ["Snapshot", "Saved", "Ports", "Command", "Starts here", "On the GPU", "Stored"]
    print_table(header, map(_row, snapshots), left=5)
    for each in snapshots:
        if each.mismatch:
            note(f"{each.name}: {each.mismatch}")
    if pins:
        print()
        rows = (
            [p.name, _when(p.created), p.state, p.host, str(p.pid), text.size(p.stored_bytes)]
            for p in pins
        )
        print_table(["Pin", "Saved", "State", "Host", "Pid", "Stored"], rows, left=4)


def _verify(args: Namespace) -> int:
    """Read every stored byte of the snapshots and pins, by default of all, against its checksum.

    Example: ckptscope snapshot verify --store /var/lib/models
    """
    with _opened(args) as store:
        problems = store.verify(*args.names)
    spoiled = ", ".join(sorted({problem.name for problem in problems}))
    verdict = f"Damaged: {spoiled}. Copy those files back, or save again, which mends chunks."
    if args.json:
        failure = {"error": verdict, "code": "damaged"} if problems else {}
        print_json({"problems": [problem._asdict() for problem in problems], **failure})
    else:
        for problem in problems:
            print(f"{problem.name}: {problem.message}")
        if not problems:
            print("No damage was found.")
    if problems:
        note(verdict)
    return 1 if problems else 0


def _rm(args: Namespace) -> None:
    """Remove snapshots or pins, and free all the space that nothing else needs.

    Example: ckptscope snapshot rm llama --store /var/lib/models
    """
    with _opened(args) as store:
        freed = store.remove(*args.names, exited=args.exited, wait=args.wait)
        left = [pin for pin in store.pins() if pin.state == "exited"]
    if left:
        note(
            f"The images of exited processes remain ({len(left)}), in case CRIU dumped them. "
            "--exited removes those."
        )
    if args.json:
        return print_json({"removed": args.names, "freed_bytes": freed})
    print(f"Freed {text.size(freed)}.")


def run(args: Namespace) -> int | None:
    status: int | None = args.action(args)
    return status
