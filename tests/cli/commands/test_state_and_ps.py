"""The truth, for people and for machines: during a step, after ruin, and on failure."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptscope import Job, Process, Ruined
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.folders import runtime_folder
from ckptscope.experiments.measure.demo import RECORDING
from support import guard, races
from support.operating import GPU0, UTILITY, pids, ps, start_several, states
from support.standin import CKPTSCOPE, MIB, TARGET, wait_for


def answer(world, *arguments, status=0):
    return json.loads(world.ckptscope(*arguments, "--json", status=status).stdout)


def test_our_own_steps_are_named_while_they_last(world):
    target = world.start("run", mib=4)
    world.faults("hold-checkpoint")
    races.watch_a_suspend(world, target, lambda seen: "checkpointing" in seen and world.faults())
    world.holding()  # which clears the sign of that one
    world.faults("hold-lock", "hold-checkpoint", "hold-restore")
    client = world.popen([*CKPTSCOPE, "watch", "--pid", target.pid])
    steps = {"lock": "locking", "checkpoint": "checkpointing", "restore": "restoring"}
    for step in [*steps]:
        world.holding()
        state = steps.pop(step)
        assert answer(world, "state", "--pid", target.pid) == {"pid": target.pid, "state": state}
        assert json.loads(ps(world, [target], "--json"))[0]["state"] == state
        world.faults(*(f"hold-{later}" for later in steps))
    assert client.wait(30) == 0


def test_a_foreign_step_shows_as_busy_and_asking_leaks_nothing(world):
    target = world.start(mib=4)
    Process(target.pid).lock()
    before = len(procfs.descriptors(target.pid))
    world.faults("hold-checkpoint")
    with ThreadPoolExecutor(1) as pool:
        foreign = pool.submit(guard.c_api(world), target, "Checkpoint")
        world.holding()
        assert states(target, target) == ["busy"] * 2
        assert json.loads(ps(world, [target], "--json"))[0]["state"] == "busy"
        world.faults()
        assert foreign.result() == [0]
    assert states(target) == ["checkpointed"]
    wait_for(lambda: len(procfs.descriptors(target.pid)) <= before)


@pytest.mark.parametrize("under", [(), ("run",)])
def test_a_ruined_process_is_failed_everywhere(world, under, tmp_path):
    world.set("capacity", 1 << 30)
    target, other = world.start(*under, mib=4), world.start(mib=4)
    world.ckptscope("suspend", *pids([target, other]))
    world.set("capacity", MIB)
    done = world.ckptscope("resume", "--force", "--pid", target.pid, "--json", status=1)
    assert [(row["state"], row["code"]) for row in json.loads(done.stdout)] == [
        ("failed", "ruined")
    ]
    assert "as it was" not in done.stderr and f"{target.pid} is failed" in done.stderr
    world.set("capacity", 1 << 30)
    world.env["CKPTSCOPE_RUNTIME_DIR"] = str(tmp_path)  # as for another user
    assert answer(world, "state", "--pid", target.pid)["state"] == "failed"
    assert answer(world, "status", "--pid", target.pid)["state"] == "failed"
    assert world.run([UTILITY, "--get-state", "--pid", target.pid]).stdout == "failed\n"
    assert json.loads(ps(world, [target], "--json"))[0]["state"] == "failed"
    if under:
        assert answer(world, "prepare", "--pid", target.pid, status=1)["code"] == "ruined"
    found = answer(world, "doctor", "--pid", target.pid, status=1)
    assert any(f["level"] == "blocker" and f["check"] == "process" for f in found)
    assert "fits" not in str(found)
    with pytest.raises(Ruined):
        Job([target.pid]).suspend()
    rows = answer(world, "resume", *pids([target, other]), status=1)
    assert [row["state"] for row in rows] == ["failed", "running"] and other.intact()


def test_failures_are_json_with_a_code(world):
    world.set("capacity", 1 << 30)
    target, idle = world.start(mib=4), world.popen(["cat"])

    def codes(*arguments, status=1):
        found = answer(world, *arguments, status=status)
        rows = found if isinstance(found, list) else [found]
        assert all(row["error"] for row in rows)
        return [row["code"] for row in rows]

    for verb in ("resume", "state", "lock"):
        assert codes(verb, "--pid", 4194305) == ["not_found"]
    assert codes("suspend", "--pid", idle.pid) == ["not_cuda"]
    assert (
        codes("resume", status=2)
        == codes("resume", "-p", target.pid, "-d", "x", status=2)
        == ["usage"]
    )
    assert (
        codes("unlock", "--pid", target.pid)
        == codes("image", "map", "-p", target.pid)
        == ["wrong_state"]
    )
    world.faults("long-kernel")
    assert codes("suspend", "--pid", target.pid, "--timeout", 20) == ["timeout"]
    world.faults()
    assert [*answer(world, "toggle", "--pid", target.pid)["steps"]] == ["lock", "checkpoint"]
    world.set("capacity", MIB)
    assert codes("resume", "--pid", target.pid) == codes("restore", "-p", target.pid) == ["no_room"]


def test_a_step_that_is_told_to_stop_says_so_in_json(world):
    target = world.start(mib=1)
    world.faults("hold-lock")
    client = world.popen([*CKPTSCOPE, "toggle", "--pid", target.pid, "--json"])
    world.holding()
    client.terminate()
    assert json.load(client.stdout)["code"] == "cancelled" and client.wait() == 130


def test_the_status_of_a_tree_that_has_died_is_a_failure(world):
    (target := world.start(mib=1)).popen.kill()
    wait_for(lambda: procfs.threads(target.pid) == [target.pid])
    assert answer(world, "status", "--tree", "--pid", target.pid, status=1)["code"] == "not_found"


def test_the_state_of_a_tree(world):
    script = 'for i in 1 2; do (sleep 99 | "$@"; true) & done; wait'
    launcher = world.popen(["sh", "-c", script, "sh", *TARGET, 1])
    locked, running = (int(launcher.stdout.readline()) for _ in range(2))
    Process(locked).lock()
    rows = answer(world, "state", "--tree", "--pid", launcher.pid)
    assert {row["pid"]: row["state"] for row in rows} == {locked: "locked", running: "running"}
    assert f"{locked}  locked" in world.ckptscope("state", "--tree", "-p", launcher.pid).stdout


def test_ps_lists_suspended_processes_too(world):
    world.set("capacity", 1 << 30)
    plain, fast = targets = [world.start(mib=4), world.start("run", mib=8)]
    world.ckptscope("suspend", *pids(targets))
    world.ckptscope("resume", "--pid", plain.pid)
    found = json.loads(ps(world, [*targets, world.popen(["cat"])], "--json"))
    rows = {
        row["pid"]: (
            row["state"],
            row["gpus"],
            row["shim"],
            row["gpu_bytes"] // MIB,
            row["needed_bytes"] // MIB,
        )
        for row in found
    }
    assert rows == {
        plain.pid: ("running", [GPU0], None, 8, 0),
        fast.pid: ("checkpointed", [GPU0], "fast", 0, 12),
    }
    assert "checkpointed  fast  0" in ps(world, targets)


def test_a_full_stdout_and_a_memory_cap_give_a_message(world):
    pid = world.start(mib=1).pid
    for arguments in (["state", "--pid", pid], ["suspend", "--pid", pid, "--json"], ["--help"]):
        done = world.run(["sh", "-c", '"$@" > /dev/full', "sh", *CKPTSCOPE, *arguments])
        assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
        assert "No space left" in done.stderr
    for kib in (40_000, 60_000):
        capped = ["sh", "-c", f'ulimit -v {kib}; exec "$@"', "sh", *CKPTSCOPE]
        done = world.run([*capped, "show", RECORDING, "--json"])
        assert "Traceback" not in done.stderr and done.returncode in (0, 1), done.stderr
        done = world.run([*capped, "report", RECORDING, "-o", world.folder / "page.html"])
        assert done.returncode == 1 and "ran out of memory" in done.stderr, done.stderr
        world.run([*capped, "resume", "--pid", pid], check=True)


@pytest.mark.parametrize(
    "content", ['{"version": 2}', '{"version": 2, "bytes": {"a": "b"}}', "[", ""]
)
def test_a_broken_ledger_is_passed_over(world, content):
    world.set("capacity", 1 << 30)
    (target,) = start_several(world, 1)
    world.ckptscope("suspend", "--pid", target.pid)
    for path in (f"{runtime_folder()}/broken.claim", ledger._record_path(Client(target.pid))):
        Path(path).write_text(content)
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()
