"""One client at a time, whoever it is, and nobody else's steps undone."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope import Busy, DriverError, Job, Process
from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.transition.observer import Observer
from ckptscope.checkpoint.transition.runner import Transition
from support import races
from support.clients import Clients
from support.operating import UTILITY, actions, needs_namespaces, pids, start_several, states
from support.standin import CKPTSCOPE

pytestmark = pytest.mark.usefixtures("no_real_gpu")


def test_two_of_the_same_command_both_succeed_and_take_each_step_once(world):
    targets, clients = start_several(world, 3, mib=1), [Clients(world), Clients(world)]
    orders = (pids(targets), pids(targets[::-1]))  # in which a naive lock would deadlock
    with ThreadPoolExecutor(2) as pool:
        for verb, goal in (("suspend", "checkpointed"), ("resume", "running")) * 8:
            both = [
                pool.submit(c.run, verb, *o, "--json") for c, o in zip(clients, orders, strict=True)
            ]
            for done in (each.result() for each in both):
                assert (done.status, [row["state"] for row in done.json]) == (0, [goal] * 3)
            assert states(*targets) == [goal] * 3
    for target in targets:
        assert actions(world, target) == ["lock", "checkpoint", "restore", "unlock"] * 8
        assert target.intact()


def test_rounds_of_racing_and_killed_clients(world):
    targets = [world.start(mib=2), world.start("run", "--keep", "--direct", mib=2)]
    races.play(world, targets, rounds=10, seconds=100)


def test_others_wait_up_to_their_deadline(world):
    target = world.start(mib=1)
    with holding([target.pid]):
        done = world.ckptscope("suspend", "-p", target.pid, "--timeout", 50, "--json", status=1)
        assert [row["code"] for row in json.loads(done.stdout)] == ["busy"]
        assert "--timeout" in done.stderr and states(target) == ["running"]
        with ThreadPoolExecutor(1) as pool, pytest.raises(Busy):
            pool.submit(Process(target.pid).lock, 50).result()
        Job([target.pid]).suspend()  # this thread has it already
    assert actions(world, target) == ["lock", "checkpoint"]


@needs_namespaces
def test_the_hold_binds_another_user_in_another_container(world):
    target = world.start(mib=1)
    if os.geteuid():
        pytest.skip("needs root, to be another user")
    stranger = 'mount -t tmpfs none /dev/shm; mount -t proc none /proc; exec setpriv $0 "$@"'
    rights = "+sys_ptrace,+dac_override"
    becoming = f"--reuid=65534 --inh-caps={rights} --ambient-caps={rights}"
    command = ["unshare", "--mount", "sh", "-c", stranger, becoming, *CKPTSCOPE]
    command += ["lock", "--pid", target.pid, "--json"]
    env = {"CKPTSCOPE_RUNTIME_DIR": "/dev/shm"}
    with holding([target.pid]):
        assert json.loads(world.run([*command, "--timeout", 50], env).stdout)["code"] == "busy"
    assert json.loads(world.run(command, env).stdout)["state"] == "locked"


def test_a_child_inherits_the_hold_and_its_steps_are_undone_as_ours(world):
    target = world.start(mib=1)
    lock = [*CKPTSCOPE, "lock", "--pid", str(target.pid), "--timeout", "50"]
    with pytest.raises(KeyError), Transition([Client(target.pid)], "dump") as run:
        child = run.delegate()
        child["env"] = inherited = world.env | {"CKPTSCOPE_HOLD": child["env"]["CKPTSCOPE_HOLD"]}
        subprocess.run([UTILITY, "--toggle", "--pid", str(target.pid)], check=True, **child)
        assert "is held by another" in world.run(lock).stderr
        raise KeyError
    assert actions(world, target) == ["lock", "checkpoint", "restore", "unlock"]
    with holding([target.pid]):  # a token is good only for the hold that it came from
        assert "is held by another" in world.run(lock, inherited).stderr


def test_a_forked_child_does_not_keep_the_hold(world):
    target = world.start(mib=1)
    code = f"""
import os, sys, ckptscope
with ckptscope.Job([{target.pid}]).locked():
    if os.fork():
        os._exit(0)
    sys.stdin.read()
    os._exit(0)
"""
    assert world.popen([sys.executable, "-c", code]).wait(30) == 0
    with holding([target.pid], timeout_s=30):
        assert states(target) == ["running"]


def test_a_foreign_lock_is_not_undone(world):
    theirs, ours = targets = start_several(world, 2, mib=1)
    with pytest.raises(DriverError), Transition([Client(t.pid) for t in targets], "lock") as run:
        Client(theirs.pid).lock(0)  # as NVIDIA's clients do, without the hold
        run.lock(run.members)
    assert states(theirs, ours) == ["locked", "running"]


def test_a_foreign_checkpoint_is_not_undone(world):
    theirs, ours = targets = start_several(world, 2, mib=1)

    class Meddler(Observer):
        def step_ended(self, step, seconds):
            Client(theirs.pid).act(Action.CHECKPOINT)
            raise KeyError

    clients = [Client(target.pid) for target in targets]
    with pytest.raises(KeyError), Transition(clients, "lock", observer=Meddler()) as run:
        run.lock(run.members)
    assert states(theirs, ours) == ["checkpointed", "running"]


def test_threads_of_one_program_take_turns(world):
    target, start = world.start(mib=1), threading.Barrier(4)

    def toggle(_):
        start.wait()
        return Process(target.pid).toggle()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(toggle, range(4))) == ["checkpointed"] * 2 + ["running"] * 2
    assert target.intact()
