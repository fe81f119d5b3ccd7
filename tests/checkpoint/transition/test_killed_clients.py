"""What a client began is finished or undone, whenever it dies or runs short."""

import itertools
import json
import os
import signal
import sys

import pytest

from ckptscope import Job, Process
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.host.folders import runtime_folder
from ckptscope.checkpoint.transition.stepper import Stepper
from support.clients import Clients
from support.operating import actions, pids, settled_states, start_several, states
from support.standin import CKPTSCOPE, MIB, wait_for

pytestmark = pytest.mark.usefixtures("no_real_gpu")


def kill_group(client):
    os.killpg(client.pid, signal.SIGKILL)
    client.wait()


@pytest.mark.parametrize(("verb", "other"), [("suspend", "resume"), ("resume", "suspend")])
def test_a_kill_at_each_pipe_message_ends_running_or_checkpointed(world, verb, other):
    world.set("capacity", 1 << 30)
    target, clients, ends = world.start(mib=1), Clients(world), set()
    for message in itertools.count():
        assert clients.run(other, "--pid", target.pid).status == 0
        if not clients.run(verb, "--pid", target.pid, at_message=message).was_killed:
            break
        ends.update(settled_states(target))
        assert ends <= {"running", "checkpointed"}, message
        if states(target) == ["checkpointed"]:
            assert ledger.recall(Client(target.pid))["held"], message
    assert message > 30 and len(ends) == 2
    assert clients.run("resume", "--pid", target.pid).status == 0 and target.intact()


@pytest.mark.parametrize(
    ("command", "step", "end"),
    [
        (["suspend", "--sequential"], "lock", "running"),
        (["suspend", "--sequential"], "checkpoint", "checkpointed"),
        (["suspend", "--backend", "api"], "checkpoint", "checkpointed"),
        (["resume", "--sequential"], "restore", "running"),
    ],
)
def test_a_job_is_not_left_half_way(world, command, step, end):
    slow, _ = targets = start_several(world, 2)
    if command[0] == "resume":
        Job([target.pid for target in targets]).suspend()
    world.faults(f"hold-{step}", pid=slow.pid)
    client = world.popen([*CKPTSCOPE, *command, *pids(targets)])
    world.holding()
    kill_group(client)
    if step == "lock":  # a lock that never lands must not keep the others locked
        assert settled_states(targets[1]) == ["running"]
    world.faults(pid=slow.pid)
    assert settled_states(*targets) == [end] * 2


@pytest.mark.parametrize(
    ("verb", "step", "end"),
    [("lock", "lock", "locked"), ("toggle", "lock", "running"), ("watch", "checkpoint", "running")],
)
def test_a_lone_lock_stays_and_other_commands_locks_do_not(world, verb, step, end):
    target = world.start(mib=4)
    world.faults(f"hold-{step}")
    client = world.popen([*CKPTSCOPE, verb, "--pid", target.pid])
    world.holding()
    kill_group(client)
    world.faults()
    assert settled_states(target) == states(target) == [end]


def test_a_kill_inside_a_locked_block_rolls_back_the_suspend_in_it(world):
    target = world.start(mib=4)
    world.faults("hold-checkpoint")
    code = f"import ckptscope\nwith (job := ckptscope.Job([{target.pid}])).locked(): job.suspend()"
    client = world.popen([sys.executable, "-c", code])
    world.holding()
    kill_group(client)
    world.faults()
    assert settled_states(target) == ["running"] and target.intact()
    assert actions(world, target) == ["lock", "checkpoint", "restore", "unlock"]


@pytest.mark.parametrize("guardian_too", [False, True])
def test_a_claim_lasts_as_long_as_its_restore(world, guardian_too):
    world.set("capacity", 1 << 30)
    first, second = targets = start_several(world, 2)
    world.ckptscope("suspend", *pids(targets))
    world.set("capacity", 45 * MIB)
    world.faults("hold-allocation", pid=first.pid)
    client = world.popen([*CKPTSCOPE, "resume", "--pid", first.pid])
    world.holding()
    for guardian in procfs.descendants(client.pid) * guardian_too:
        os.kill(guardian, signal.SIGKILL)
    kill_group(client)
    for claim in (entry for entry in os.scandir(runtime_folder()) if ".claim" in entry.name):
        os.utime(claim, (0, 0))  # as if it had lasted for years
    other = world.popen([*CKPTSCOPE, "resume", "--pid", second.pid, "--json"])
    asked = len(world.commands(second.pid))
    wait_for(lambda: len(world.commands(second.pid)) > asked + 8)  # it waits for the claim
    world.faults(pid=first.pid)
    assert json.loads(other.communicate()[0])[0]["code"] == "no_room"
    assert settled_states(*targets) == ["locked" if guardian_too else "running", "checkpointed"]
    Job([first.pid]).resume()
    with ledger.claims() as claimed:
        assert first.intact() and not claimed


def test_too_few_descriptors_leave_nobody_locked(world):
    targets, clients = start_several(world, 12, mib=1), Clients(world)
    code = """
import resource
from ckptscope.cli._main import main
resource.setrlimit(resource.RLIMIT_NOFILE, ({0}, {0}))
os._exit(main({1}))
"""
    suspend = ["suspend", *map(str, pids(targets)), "--json"]
    for limit in range(16, 27):
        done = clients.run(code="import os" + code.format(limit, suspend))
        assert done.status in (0, 1) and "exited" not in done.out, done.out
        assert settled_states(*targets) == ["running" if done.status else "checkpointed"] * 12
        assert clients.run("resume", *pids(targets)).status == 0
    assert done.status == 0 and all(target.intact() for target in targets)


OLD_SYSTEM = """
from ckptscope.checkpoint.coordination import guardian
guardian._SHELL, spawn = "/no/shell", os.posix_spawn
del os.memfd_create
def without_sessions(*arguments, setsid=False, **options):
    if setsid:
        raise NotImplementedError
    return spawn(*arguments, **options)
os.posix_spawn = without_sessions
"""


def test_a_guardian_needs_no_shell_and_no_new_libc(world):
    target = world.start(mib=1)
    code = f"with ckptscope.Job([{target.pid}]).locked(): os.killpg(0, 9)"
    assert Clients(world).run(code=f"import os{OLD_SYSTEM}{code}").was_killed
    assert settled_states(target) == ["running"] and actions(world, target) == ["lock", "unlock"]


def test_an_undo_that_is_itself_interrupted_is_left_to_the_guardian(world, monkeypatch):
    target = world.start(mib=1)

    def interrupt(*_):
        raise SystemExit

    monkeypatch.setattr(Stepper, "undo", interrupt)
    with pytest.raises(SystemExit), Job([target.pid]).locked():
        raise KeyError
    assert settled_states(target) == ["running"]


def test_no_guardian_is_left_after_a_calm_operation(world):
    target, before = world.start(mib=1), set(procfs.descendants(os.getpid()))
    assert [Process(target.pid).toggle() for _ in range(2)] == ["checkpointed", "running"]
    assert set(procfs.descendants(os.getpid())) <= before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("when", ["in the block", "on the way there"])
def test_a_job_runs_again_if_its_client_dies_while_it_is_suspended(world, number, when):
    targets = start_several(world, 2)
    block = (
        f"with ckptscope.Job({[t.pid for t in targets]}).suspended(): print(flush=True); input()"
    )
    if when != "in the block":
        world.faults("hold-checkpoint", pid=targets[0].pid)
    client = world.popen([sys.executable, "-c", f"import ckptscope\n{block}"])
    assert client.stdout.readline() if when == "in the block" else world.holding()
    client.send_signal(number)
    world.faults(pid=targets[0].pid)
    assert client.wait() == -number
    wait_for(lambda: actions(world, targets[0])[-1] == "unlock")
    assert settled_states(*targets) == ["running"] * 2 and all(t.intact() for t in targets)
