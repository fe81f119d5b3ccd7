"""`ckptscope-cuda-checkpoint`: the flags, output and exit codes of NVIDIA's utility.

CRIU runs this eight times for each process, so a query imports as little as it can.
"""

import os
import sys

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import NoApi
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from ckptscope.cli._startup import exit_at_once, quick_imports
from ckptscope.errors import Error, UsageError

HELP = """\
CUDA checkpoint and restore utility: ckptscope's stand-in for NVIDIA's cuda-checkpoint.

Operations:
  --get-state --pid <pid>
        Print running, locked or checkpointed.
  --action lock | checkpoint | restore | unlock --pid <pid> [--timeout <ms>] [--device-map <uuids>]
        Take one step. A checkpoint or restore that would not fit in memory is refused.
  --toggle --pid <pid>
        Go from running to checkpointed, or back.
  --get-restore-tid --pid <pid>
        Print the id of the driver's service thread.

Options:
  --pid|-p <pid>             the process, or one of its threads
  --timeout|-t <ms>          how long a lock may wait
  --device-map|-d <uuids>    for a restore: OLD_UUID=NEW_UUID,...
  --help|-h                  print this

Other flags go to NVIDIA's utility, if it is on PATH.
CKPTSCOPE_FORCE=1 skips the memory checks. CKPTSCOPE_BACKEND is pipe or api.

Example: cuda-checkpoint --toggle --pid 4121"""

_OPERATIONS = ("--get-state", "--action", "--toggle", "--get-restore-tid")
_WITH_VALUE = ("--action", "--pid", "--timeout", "--device-map")
_SHORT = {"-p": "--pid", "-t": "--timeout", "-d": "--device-map", "-h": "--help"}
_ACTIONS = ("lock", "checkpoint", "restore", "unlock")


def _split(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Our flags with their values, and the words that are not ours."""
    given, foreign = {}, []
    words = iter(argv)
    for word in words:
        if word[:2] in _SHORT:
            flag, value = _SHORT[word[:2]], word[2:]
        else:
            flag, _, value = word.partition("=")
        if flag in _WITH_VALUE:
            given[flag] = value or next(words, "")
        elif flag in (*_OPERATIONS, "--help"):
            given[flag] = ""
        else:
            foreign.append(word)
            if flag in ("--launch-job", "-j"):  # the rest is another program's command line
                break
    return given, foreign


def _number(given: dict[str, str], flag: str, least: int) -> int:
    text = given.get(flag, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 11 and least <= int(text) < 1 << 32):
        raise UsageError(f"Invalid {flag[2:]}: {flag} needs a whole number, {least} or more")
    return int(text)


def _operation(given: dict[str, str]) -> str:
    """Scripts may match these complaints, so they follow NVIDIA's."""
    chosen = [flag for flag in _OPERATIONS if flag in given]
    if len(chosen) != 1:
        raise UsageError("Too many operations selected" if chosen else "No operation selected")
    operation = given.get("--action", chosen[0][2:])
    if "--action" in given and operation not in _ACTIONS:
        raise UsageError("Invalid process state")
    if "--pid" not in given:
        raise UsageError("Missing pid to perform operation on")
    if "--timeout" in given and operation != "lock":
        raise UsageError("Timeout is only valid for --action lock operation")
    if "--device-map" in given and operation != "restore":
        raise UsageError("Device map is only valid for --action restore operation")
    return operation


def _is_forced() -> bool:
    return os.environ.get("CKPTSCOPE_FORCE") == "1"


def _drivers_state(client: Client) -> str:
    """A parked process is `locked` here, and a query waits behind a step, as with NVIDIA's."""
    state = client.state()
    return channel.refined(state, channel.ask_by(client)) if state == "checkpointed" else state


def _perform(operation: str, pid: int, given: dict[str, str]) -> None:
    if operation == "get-state":
        return print(_drivers_state(Client(pid)))
    if operation == "get-restore-tid":
        return print(service.service_thread(procfs.process_of(pid)).tid)

    with quick_imports():
        from ckptscope.checkpoint.process import Process

    process, force = Process(pid), _is_forced()
    if operation == "lock":
        process.lock(_number(given, "--timeout", 0) if "--timeout" in given else None)
    elif operation == "checkpoint":
        process.checkpoint(force=force)
    elif operation == "restore":
        process.restore(given.get("--device-map"), force=force)
    elif operation == "unlock":
        process.unlock()
    else:
        process.toggle(force=force)


def main(argv: list[str] | None = None) -> int:
    is_whole_program = argv is None
    argv = sys.argv[1:] if argv is None else argv
    given, foreign = _split(argv)
    operation, pid = "", 0
    try:
        if foreign:
            lack = f"{foreign[0]} is not supported by ckptscope's stand-in for cuda-checkpoint."
        elif "--help" in given:
            print(HELP)
            return 0
        else:
            operation, pid = _operation(given), _number(given, "--pid", 1)
            try:
                _perform(operation, pid, given)
                if is_whole_program:
                    exit_at_once()
                return 0
            except NoApi as error:
                lack, operation = str(error), ""

        from ckptscope.cli.cuda_checkpoint.fallback import hand_over

        may_restore = "--toggle" in given or given.get("--action") == "restore"
        changes = may_restore or ("--action" in given and "--pid" in given)
        changed = _number(given, "--pid", 1) if changes else None
        must_fit = may_restore and not _is_forced()
        may_checkpoint = "--toggle" in given or given.get("--action") == "checkpoint"
        return hand_over(argv, lack, changed, may_checkpoint, must_fit, given.get("--device-map"))
    except (Error, OSError) as error:
        from ckptscope.cli.cuda_checkpoint.errors import complain

        complain(operation, pid, error, HELP)
        return 1
    except KeyboardInterrupt:
        return 130
