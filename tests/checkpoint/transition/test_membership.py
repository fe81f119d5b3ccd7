"""Jobs whose members come, die, or were moved by a resume that failed."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope import Job, NoProcess, Refused, State
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim.preload import library
from support.operating import GPU0, GPU1, actions, pids, start_several, states
from support.standin import CKPTSCOPE, wait_for
from support.trees import Launcher

pytestmark = pytest.mark.usefixtures("no_real_gpu")


def test_members_are_found_at_each_suspend_and_a_death_is_reported(world):
    tree = Launcher(world, 2)
    job = Job([tree.pid], tree=True)
    tree.kill()
    tree.add()
    job.suspend()
    assert job.states() == dict.fromkeys(tree.workers, "checkpointed") and job.pids == tree.workers
    dead = tree.kill()
    with pytest.raises(NoProcess, match=str(dead)):
        job.resume()
    rows = [(row["pid"], row["state"], row.get("code")) for row in job.report]
    assert rows == [(dead, "exited", "not_found"), (tree.workers[0], "running", None)]
    with job.suspended():
        assert job.state() is State.CHECKPOINTED


@pytest.mark.parametrize("as_tree", [True, False])
def test_the_command_reports_a_death_and_resumes_the_rest(world, as_tree):
    tree = Launcher(world, 2)
    named = [word for pid in tree.workers for word in ("--pid", pid)]
    job = ["--tree", "--pid", tree.pid] if as_tree else named
    world.ckptscope("suspend", *job)
    dead = tree.kill()
    rows = json.loads(world.ckptscope("resume", *job, "--json", status=1).stdout)
    found = {row["pid"]: (row["state"], row["code"]) for row in rows}
    assert found == {dead: ("exited", "not_found"), tree.workers[0]: ("running", None)}
    world.ckptscope("resume", *job, status=0 if as_tree else 1)


def test_a_cycle_leaves_the_survivor_of_a_death_running(world):
    world.env["LD_PRELOAD"] = f"{library()} {world.env['LD_PRELOAD']}"
    tree = Launcher(world, 2)
    world.faults("die-restore", pid=tree.workers[0])
    errors = world.ckptscope("cycle", "--tree", "--pid", tree.pid, status=1).stderr
    assert f"Process {tree.workers[0]} died" in errors
    assert Client(tree.workers[1]).state() == "running"


@pytest.mark.parametrize(
    ("first", "again", "gpu"),
    [
        (f"{GPU0}={GPU1}", f"{GPU0}={GPU1}", "1"),
        (f"{GPU0}={GPU1},{GPU1}={GPU0}", f"{GPU0}={GPU1},{GPU1}={GPU0}", "1"),
        (f"{GPU0}={GPU1}", None, "0"),
    ],
    ids=["the same map", "the same swap", "no map"],
)
def test_a_failed_move_does_not_split_the_job(world, first, again, gpu):
    world.set("gpus", 2)
    world.set("capacity", 1 << 30)
    moved, failing = targets = start_several(world, 2)
    world.ckptscope("suspend", *pids(targets))
    world.faults("fail-restore", pid=failing.pid)
    for _ in range(2):
        world.ckptscope("resume", *pids(targets), "--sequential", "-d", first, status=1)
    assert actions(world, moved)[2:] == ["restore", "checkpoint"] * 2
    world.faults(pid=failing.pid)
    world.ckptscope("resume", *pids(targets), *["-d", again] * bool(again))
    assert [(world.folder / f"tenant.{t.pid}").read_text()[0] for t in targets] == [gpu] * 2
    assert moved.intact() and failing.intact()


def test_the_members_of_a_job_file_are_copied_one_at_a_time(world):
    targets = [world.start(mib=4, env={"CUDA_CHECKPOINT_JOB_FILE": "/a/job"}) for _ in range(2)]
    for verb, step in (("suspend", "checkpoint"), ("resume", "restore")):
        world.faults(f"hold-{step}")
        client = world.popen([*CKPTSCOPE, verb, *pids(targets)])
        assert world.holding() == targets[0].pid
        assert states(*targets) == [
            f"{step.rstrip('e')}ing",
            "locked" if verb == "suspend" else "checkpointed",
        ]
        world.faults()
        assert client.wait(30) == 0


def test_a_death_during_the_wait_for_room_does_not_keep_the_others_away(world):
    dead, other = targets = start_several(world, 2, mib=1)
    world.ckptscope("suspend", *pids(targets))
    world.set("free", 1)
    before = len(world.commands(other.pid))
    waiter = world.popen([*CKPTSCOPE, "resume", "--wait", "--json", *pids(targets)])
    wait_for(lambda: len(world.commands(other.pid)) > before + 6)
    dead.popen.kill(), dead.popen.wait()
    world.set("free", 1 << 30)
    rows = [(row["state"], row["code"]) for row in json.load(waiter.stdout)]
    assert rows == [("exited", "not_found"), ("running", None)] and waiter.wait() == 1
    assert other.intact()


def test_a_member_whose_memory_is_still_being_freed_is_dead(world, monkeypatch):
    dying, other = start_several(world, 2, mib=1)
    job, read = Job([dying.pid, other.pid]), procfs.read
    job.suspend()
    dying.popen.kill()
    wait_for(lambda: procfs.stat(dying.pid).state == "Z" and len(procfs.threads(dying.pid)) == 1)
    monkeypatch.setattr(procfs, "read", lambda path: read(path).replace(") Z ", ") R "))
    with pytest.raises(NoProcess):
        job.resume()
    assert job.states() == {dying.pid: "exited", other.pid: "running"}


def while_held(world, tree, fault, verb):
    """Run the command, and add a worker while the first one is held up."""
    world.faults(fault, pid=tree.workers[0])
    client = world.popen([*CKPTSCOPE, verb, "--tree", "--pid", tree.pid, "--json"])
    world.holding()
    tree.add()
    return client


def test_a_member_that_comes_during_a_suspend_is_suspended_too(world):
    tree = Launcher(world, 1)
    client = while_held(world, tree, "hold-checkpoint", "suspend")
    world.faults(pid=tree.workers[0])
    rows = {row["pid"]: row["state"] for row in json.load(client.stdout)}
    assert rows == dict.fromkeys(tree.workers, "checkpointed") and client.wait() == 0


def test_if_that_member_cannot_be_suspended_none_is(world):
    tree = Launcher(world, 1)
    client = while_held(world, tree, "hold-checkpoint", "suspend")
    world.faults("fail-checkpoint", pid=tree.workers[1])
    world.faults(pid=tree.workers[0])
    assert client.wait(30) == 1 and Job(tree.workers).state() == "running"


def test_a_lock_does_not_succeed_without_a_member_that_came_meanwhile(world):
    tree = Launcher(world, 1)
    world.faults("hold-lock", pid=tree.workers[0])
    locking = ThreadPoolExecutor().submit(Job([tree.pid], tree=True).lock)
    world.holding()
    tree.add()
    world.faults(pid=tree.workers[0])
    with pytest.raises(Refused, match=f"{tree.workers[1]} of the tree began"):
        locking.result()
    assert Job(tree.workers).state() == "running"


def test_a_member_that_left_the_tree_while_suspended_is_resumed(world):
    tree = Launcher(world, 2)
    world.ckptscope("suspend", "--tree", "--pid", tree.pid)
    os.kill(procfs.stat(tree.workers[0]).parent, signal.SIGKILL)
    wait_for(lambda: tree.workers[0] not in procfs.descendants(tree.pid))
    world.ckptscope("resume", "--tree", "--pid", tree.pid)
    assert Job(tree.workers).state() == "running"
