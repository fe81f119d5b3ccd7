"""A program that was written against any release keeps working."""

import json
import pickle
import sys
from pathlib import Path

import pytest

import ckptscope
from support import standin

RELEASES = {
    path.parent.name: json.loads(path.read_text()) for path in standin.DATA.glob("*/surface.json")
}
# These come and go with the machine and with the timing, in any version.
UNSTEADY = (".fits[]", ".machine.cpu", ".machine.huge_pages", ".warnings[]", ".criu_flags[]")
NOTHING = "[]"  # a repeatable flag that was not given may also be None
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_names(released, now):
    for name, was in released["names"].items():
        if name not in now:
            yield f"{name} is gone"
        elif not set(was.get("bases", ())) <= set(now[name].get("bases", ())):
            yield f"{name} has lost a base class"
        elif "parameters" in was:
            old, new = was["parameters"], now[name].get("parameters", [])
            placed = [each for each in old if each[1] in BY_POSITION]
            added = [each for each in new if each not in old]
            if new[: len(placed)] != placed or any(each not in new for each in old):
                yield f"{name} took {old}, and takes {new}"
            elif any(default is None and "VAR_" not in kind for _, kind, default in added):
                yield f"{name} needs a further argument"


def broken_flags(released, now):
    for command, arguments in released["flags"].items():
        for spelling, was in arguments.items():
            if not (flag := now.get(command, {}).get(spelling)):
                yield f"{command} {spelling} is gone"
            elif (
                flag["nargs"] not in (was["nargs"], was["nargs"] or "?")
                or (flag["default"] or NOTHING) != (was["default"] or NOTHING)
                or flag["required"] > was["required"]
                or not set(was["choices"] or ()) <= set(flag["choices"] or was["choices"] or ())
            ):
                yield f"{command} {spelling} was {was}, and is {flag}"
        for spelling, flag in now.get(command, {}).items():
            if flag["required"] and spelling not in arguments:
                yield f"{command} needs {spelling}"


def broken_commands(released, now):
    for was, step in zip(released["tour"], now[: len(released["tour"])], strict=True):
        if step["status"] != was["status"]:
            yield f"{was['command']}: exits with {step['status']}, not {was['status']}"
        for key, kind in was["keys"].items():
            found = step["keys"].get(key, "missing")
            differs = found not in (kind, None) and (kind or found == "missing")
            if differs and not any(part in key for part in UNSTEADY):
                yield f"{was['command']}: {key} was {kind}, and is {found}"


def broken_columns(released, now):
    for table, columns in released["columns"].items():
        for column, kind in columns.items():
            if now[table].get(column) != kind:
                yield f"the column {column} of {table} is gone, or has another type"


@pytest.mark.timeout(600)  # it runs some 90 commands
def test_every_name_flag_key_and_exit_status_is_as_it_was(world, tmp_path):
    script = Path(__file__).with_name("surface.py")
    own = {"XDG_STATE_HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
    tour = world.popen([sys.executable, script], own, cwd=tmp_path)
    now = json.loads(tour.communicate()[0])
    broken = [
        f"{version}: {what}"
        for version, released in RELEASES.items()
        for what in (
            *broken_names(released, now["names"]),
            *broken_flags(released, now["flags"]),
            *broken_commands(released, now["tour"]),
            *broken_columns(released, now["columns"]),
        )
    ]
    assert not broken, "\n".join(broken)


def test_the_comparison_notices_each_kind_of_break():
    now = json.loads(json.dumps(released := RELEASES["0.1.0"]))
    del now["names"]["Job.suspended"], now["flags"]["run"]["--keep"]
    del now["names"]["Job.resume"]["parameters"][1], now["columns"]["phases"]["pid"]
    state = next(step for step in now["tour"] if ".state" in step["keys"])
    state["status"] = 1
    del state["keys"][".state"]
    assert len([*broken_names(released, now["names"])]) == 2
    assert len([*broken_flags(released, now["flags"])]) == 1
    assert len([*broken_commands(released, now["tour"])]) == 2
    assert len([*broken_columns(released, now["columns"])]) == 1


def test_states_reports_progress_and_errors_are_what_they_were(world):
    target, steps = world.start(mib=1), []
    process = ckptscope.Process(target.pid)
    job = ckptscope.Job([target.pid], progress=lambda *step: steps.append(step))
    assert (process.pid, job.pids, job.report) == (target.pid, [target.pid], [])
    with job.suspended():
        (row,) = json.loads(json.dumps(job.report))
        assert row.items() >= {"pid": target.pid, "state": "checkpointed", "error": None}.items()
        assert f"{process.state()} {process.state()!s}" == "checkpointed checkpointed"
    assert {("lock", 1, 1), ("checkpoint", 1, 1), ("restore", 1, 1), ("unlock", 1, 1)} <= {*steps}
    assert (process.toggle(), process.toggle()) == ("checkpointed", "running")
    with pytest.raises(ckptscope.DriverError) as caught:
        process.unlock()
    assert (caught.value.result, caught.value.state) == (401, "running")
    assert pickle.loads(pickle.dumps(process.state())) in {"running"}
    assert target.intact() and target.finish() == 0
    with pytest.raises(ckptscope.Unreachable):
        process.state()
