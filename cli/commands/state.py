"""Print whether a process is running, locked, parked or checkpointed.

It answers within a second. In the middle of a step that is `locking`, `checkpointing` or
`restoring`, or `busy` if the step is another tool's. A ruined process is `failed`.

Example: ckptscope state --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.shim import glance
from ckptscope.cli import _arguments, _operating
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.cli._remedies import worded
from ckptscope.errors import Error


def configure(parser: ArgumentParser) -> None:
    _operating.add_target(parser)
    _arguments.add_tree(parser)
    _arguments.add_json(parser)


def _print_tree(args: Namespace) -> int:
    from ckptscope.checkpoint import listing

    clients = [Client(pid, args.backend) for pid in service.members([args.pid], tree=True)]
    found = listing.states_or_errors(clients)
    errors = {pid: each for pid, each in found.items() if isinstance(each, Error)}
    rows = [
        {
            "pid": pid,
            "state": listing.state_of(each),
            "error": worded(errors[pid]) if pid in errors else None,
            "code": errors[pid].code if pid in errors else None,
        }
        for pid, each in found.items()
    ]
    if args.json:
        print_json(rows)
    else:
        print_table(("pid", "state"), ((str(row["pid"]), str(row["state"])) for row in rows), 2)
    for error in errors.values():
        note(worded(error))
    return 1 if errors else 0


def run(args: Namespace) -> int:
    if args.tree:
        return _print_tree(args)
    client = Client(args.pid, args.backend)
    state = glance.state(client)
    if args.json:
        print_json({"pid": client.pid, "state": state})
    else:
        print(state)
    return 0
