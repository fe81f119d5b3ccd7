"""List, load and unload the models of a running gateway, read their logs, or reload its file.

The key is taken from CKPTSCOPE_ADMIN_KEY, or else from CKPTSCOPE_API_KEY.

Example: ckptscope models load chat --url http://127.0.0.1:8080
"""

import os
from argparse import ArgumentParser, Namespace
from typing import Any

from ckptscope import text
from ckptscope.cli._actions import add_actions
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.errors import Error
from ckptscope.serving.gateway.client import GatewayClient

_URL = "http://127.0.0.1:8080"
_KEY_VARIABLES = ("CKPTSCOPE_ADMIN_KEY", "CKPTSCOPE_API_KEY")


def configure(parser: ArgumentParser) -> None:
    actions = add_actions(parser, _list, _load, _unload, _log, _reload)
    for each in actions:
        each.add_argument("--url", default=_URL, help=f"the gateway (default: {_URL})")
    for each in actions[1:4]:
        each.add_argument("name", metavar="NAME", help="the model, or an alias of it")


def _client(args: Namespace) -> GatewayClient:
    return GatewayClient(args.url, next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None))


def _row(name: str, row: dict[str, Any]) -> list[str]:
    state = "failing" if row["error"] and row["state"] == "stopped" else row["state"]
    state += f" -> {row['moving_to']}" if row["moving_to"] else ", draining" * row["draining"]
    running = sum(replica["state"] == "running" for replica in row.get("replicas", ()))
    sizes = (text.size(row[key]) if row[key] else "-" for key in ("gpu_bytes", "host_bytes"))
    return [name, state, str(running), *sizes, str(row["in_flight"]), str(row["waiting"])]


def _list(args: Namespace) -> None:
    """Show each model's state, memory and requests.

    Example: ckptscope models list
    """
    models = _client(args).models()
    if args.json:
        return print_json([{"name": name, **row} for name, row in models.items()])
    header = ["model", "state", "running", "on each GPU", "host RAM", "in flight", "waiting"]
    print_table(header, map(_row, models, models.values()), left=2)
    for row in models.values():
        if row["error"]:
            note(row["error"])


def _say_state(args: Namespace, done: dict[str, Any]) -> None:
    if args.json:
        return print_json(done)
    print(text.printable(f"{done['model']}: {done['state']}"))


def _load(args: Namespace) -> None:
    """Bring a model onto the GPU, and wait until it runs.

    Example: ckptscope models load chat
    """
    _say_state(args, _client(args).load(args.name))


def _unload(args: Namespace) -> None:
    """Stop a model's servers, once their requests have finished.

    Example: ckptscope models unload chat
    """
    _say_state(args, _client(args).unload(args.name))


def _log(args: Namespace) -> None:
    """Print the end of what a model's servers have printed.

    Example: ckptscope models log chat
    """
    log = _client(args).log(args.name)
    if args.json:
        return print_json({"model": args.name, "log": log})
    for line in log.splitlines():
        print(text.printable(line.expandtabs()))


def _reload(args: Namespace) -> None:
    """Apply the gateway's file again. Unchanged models keep their servers.

    A file with a mistake changes nothing.

    Example: ckptscope models reload
    """
    changes = _client(args).reload()
    if args.json:
        return print_json(changes)
    kinds = [kind for kind in ("added", "removed", "changed") if changes.get(kind)]
    said = "; ".join(f"{kind} {', '.join(changes[kind])}" for kind in kinds)
    print(text.printable(f"Reloaded: {said or 'no model has changed'}"))


def run(args: Namespace) -> None:
    try:
        args.action(args)
    except Error as error:
        if error.code not in ("invalid_api_key", "admin_key_needed"):
            raise
        error.args = (f"The gateway wants another key. Set {' or '.join(_KEY_VARIABLES)}.",)
        raise
