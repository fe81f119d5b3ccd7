"""Describe the public surface of whichever ckptscope this Python has, as JSON.

`tests/data/VERSION/surface.json` is what this printed for that release, under the stand-in driver.
It uses nothing of ckptscope but its public names and `main`.
"""

import argparse
import inspect
import json
import os
import shlex
import subprocess
import sys
import tempfile
import traceback
from dataclasses import is_dataclass
from pathlib import Path
from unittest import mock

import pandas  # noqa: F401  (imported once, for every command that is forked)

import ckptscope
from ckptscope.cli._main import commands, main

TESTS = Path(__file__).resolve().parents[1]
TARGET = [sys.executable, str(TESTS / "support" / "target.py"), "4"]

# In order, and a release only adds to the end. {pid} has the shim, {direct} the direct path too,
# {bare} has neither, and {gone} has exited.
TOUR = """
--version
no-such-command
shim --json
run -- true
run -- false
run -- no-such-program
run --spill . -- true
state --pid {pid} --json
state --pid {gone}
state
status --pid {bare} --json
unlock --pid {pid}
checkpoint --pid {pid}
lock --pid {pid} --timeout 5000
lock --pid {pid}
checkpoint --pid {pid}
image map --pid {pid} --json
image write --pid {pid} --offset 0 --value 7 --json
image read --pid {pid} --offset 0 --json
image find --pid {pid} --value 7 --json
image find --pid {pid} --type hex --value 0123456789abcdef0123
image save --pid {pid} -o saved.img --json
prepare --pid {pid} --size 8MiB
restore --pid {pid}
unlock --pid {pid}
image map --pid {pid}
status --pid {pid} --json
prepare --pid {pid} --size 8MiB
prepare --pid {pid} --release
prepare --pid {bare} --size 8MiB
boost --pid {pid} --keep --threads 2
toggle --pid {bare}
toggle --pid {bare} --backend api
suspend --pid {pid} --pid {bare} --sequential --json
suspend --pid {pid} --tree
resume --pid {pid} --pid {bare} --wait 1 --json
resume --pid {pid}
resume --pid {gone}
doctor --pid {pid} --json
watch --pid {bare} --json
cycle --pid {pid} --compare --repeat 1 -o pid.ckpt --json
cycle --size 4MiB --fast -o built-in.ckpt --json
cycle --pid {pid} --size 4MiB
replay pid.ckpt --pid {pid} --json
sweep --sizes 4MiB,8MiB --modes stock,fast --repeat 1 --json
ceiling --size 4MiB --json
trace -o empty.ckpt -- false
import {data}/small.jsonl.xz -o small.ckpt
import {data}/8gib.jsonl.xz -o large.ckpt
import no-such-file -o no.ckpt
show small.ckpt --phase restore --json
show no-such-file
hist small.ckpt --by class --json
objects small.ckpt --all --json
objects small.ckpt --phase checkpoint --changes --json
diff small.ckpt large.ckpt --json
diff small.ckpt small.ckpt
report small.ckpt --json
export small.ckpt --format jsonl -o /dev/stdout
export small.ckpt -o small.unknown
abi list --json
abi show 580.142 NVOS54_PARAMETERS --json
abi diff 580.142 590.48.01 --json
abi show 1.2 NVOS54_PARAMETERS
protocol check --json
prepare --pid {direct} --json
suspend --pid {direct} --keep-context --json
state --pid {direct} --tree --json
status --pid {direct} --json
suspend --pid {bare} --store store --json
suspend --pid {direct} --store store --json
snapshot list --store store --json
snapshot verify --store store --json
snapshot start none --store store --json
snapshot list
resume --pid {direct} --json
resume --pid {gone} --json
snapshot rm --store store --json
lock --pid {direct} --json
unlock --pid {direct} --json
explain {data}/stalled.ckpt --json
explain {data}/stalled.ckpt --cycle 99 --json
diff {data}/stalled.ckpt --cycle 1,2 --json
protocol inspect {libcuda} --json
protocol inspect small.ckpt
serve {examples}/no-gpu.yaml --check
serve small.ckpt --check
"""
# Below these, the keys are data, the names of a struct's fields.
OPEN_ENDED = {"args", "params", "changed", "pointed"}


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    return "a function" if callable(parameter.default) else repr(parameter.default)


def _parameters(function):
    return [
        [each.name, each.kind.name, _default(each)]
        for each in inspect.signature(function).parameters.values()
    ]


def names():
    """Every public name and member: its parameters if it is called, or the bases of an error.

    Users make no results themselves, so those may gain fields.
    """
    found = {}
    for name in ckptscope.__all__:
        value = getattr(ckptscope, name)
        if isinstance(value, type) and issubclass(value, Exception):
            found[name] = {"bases": [base.__name__ for base in value.__mro__]}
            continue
        is_class = isinstance(value, type)
        is_result = is_class and (issubclass(value, tuple | str) or is_dataclass(value))
        found[name] = {} if is_result else {"parameters": _parameters(value)}
        members = {*dir(value), *value.__annotations__} if is_class else set()
        for member in sorted(members - {*dir(str)} if is_result else members):
            if not member.startswith("_"):
                inner = getattr(value, member, None)
                is_method = inspect.isfunction(inner)
                found[f"{name}.{member}"] = {"parameters": _parameters(inner)} if is_method else {}
    return found


def _arguments(name, parser, found):
    found[name], places = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                _arguments(f"{name} {word}", inner, found)
            continue
        places += not action.option_strings
        for spelling in action.option_strings or [f"argument {places}"]:
            found[name][spelling] = {
                "nargs": action.nargs,
                "required": action.required and action.nargs != argparse.REMAINDER,
                "default": None if action.default is None else str(action.default),
                "choices": action.choices and list(action.choices),
            }


def flags():
    found = {}

    def describe(parser, *_):
        _arguments(parser.prog.removeprefix("ckptscope "), parser, found)
        raise SystemExit

    for command in commands():
        with mock.patch.object(argparse.ArgumentParser, "parse_args", describe):
            try:
                main([command])
            except SystemExit:
                continue
    return found


def _add_keys(value, path, found):
    """Note the type of each value by its path. One that is always null has none."""
    kind = {int: "number", float: "number"}.get(type(value), type(value).__name__)
    found[path] = found.get(path) if value is None else kind
    if isinstance(value, list):
        for item in value:
            _add_keys(item, f"{path}[]", found)
    elif isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_ENDED:
        for key, item in value.items():
            _add_keys(item, f"{path}.{key}", found)


def _run(words):
    """The exit status and stdout of a command, in a fork of this process."""
    with tempfile.TemporaryFile("w+") as output:
        if not (pid := os.fork()):
            os.dup2(output.fileno(), 1)
            sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
            try:
                status = main(words)
            except SystemExit as exit:
                status = exit.code
            except BaseException:
                traceback.print_exc()
                status = 99
            sys.stdout.flush()
            os._exit(status or 0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return status, output.read()


def _start(*under):
    popen = subprocess.Popen([*under, *TARGET], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    popen.stdout.readline()
    return popen


def tour():
    """The exit status and the JSON keys of each command of the tour."""
    found, gone = [], subprocess.Popen(["true"])
    gone.wait()
    run = sys.executable, "-m", "ckptscope", "run"
    with _start(*run, "--") as target, _start(*run, "--direct", "--") as direct, _start() as bare:
        values = {"pid": target.pid, "direct": direct.pid, "bare": bare.pid, "gone": gone.pid}
        values |= {"data": TESTS / "data", "examples": TESTS.parent / "examples"}
        values["libcuda"] = Path(os.environ["LD_LIBRARY_PATH"], "libcuda.so.1")
        for line in TOUR.strip().splitlines():
            print("$", line, file=sys.stderr, flush=True)
            status, printed = _run([word.format(**values) for word in shlex.split(line)])
            keys = {}
            if "--json" in line or "--format jsonl" in line:
                one_a_line = line.startswith(("show", "export"))
                for text in printed.splitlines() if one_a_line else [printed]:
                    _add_keys(json.loads(text), "", keys)
            found.append({"command": line, "status": status, "keys": keys})
        for each in (target, direct, bare):
            each.kill()
    return found


def columns():
    capture = ckptscope.open("small.ckpt")
    tables = {name: getattr(capture, name) for name in ("calls", "phases", "objects")}
    tables["hist"] = capture.hist()
    return {name: {c: table[c].dtype.kind for c in table} for name, table in tables.items()}


if __name__ == "__main__":
    surface = {"tour": tour(), "columns": columns(), "names": names(), "flags": flags()}
    print(json.dumps(surface, indent=1))
