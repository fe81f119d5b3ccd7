"""Whole jobs: the order of steps, rollback, signals, and finishing what was half done."""

import json
import os
import pty
import signal
import subprocess

import pytest

from ckptscope import DriverError, Error, Job, Process
from support.operating import actions, pids, start_several, states
from support.standin import CKPTSCOPE, TARGET, wait_for

SIZE = 3


pytestmark = pytest.mark.usefixtures("no_real_gpu")


def job_of(targets, **options):
    return Job([target.pid for target in targets], **options)


def reported(job):
    return [member["state"] for member in job.report]


def test_a_tree_suspends_and_resumes(world):
    script = 'for i in 1 2; do (sleep 99 | "$@"; true) & done; wait'
    launcher = world.popen(["sh", "-c", script, "sh", *TARGET, 4])
    children = sorted(int(launcher.stdout.readline()) for _ in range(2))
    tree = ("--tree", "--pid", launcher.pid, "--pid", children[0])
    report = json.loads(world.ckptscope("suspend", *tree, "--json").stdout)
    rows = sorted((row["pid"], row["state"], row["error"], row["code"]) for row in report)
    assert rows == [(pid, "checkpointed", None, None) for pid in children]
    for row in report:
        assert [*row["steps"]] == ["lock", "checkpoint"]
        assert 0 < sum(row["steps"].values()) < row["seconds"]
    assert world.ckptscope("resume", *tree).stdout.count("running") == 2
    idle = world.popen(["cat"])
    assert "not a CUDA" in world.ckptscope("suspend", "--tree", "-p", idle.pid, status=1).stderr


@pytest.mark.parametrize("sequential", [False, True])
def test_all_lock_at_once_and_before_any_checkpoint(world, sequential):
    targets = start_several(world, SIZE)
    options = [*pids(targets), *["--sequential"] * sequential]
    for command, steps in (("suspend", ("lock", "checkpoint")), ("resume", ("restore", "unlock"))):
        world.faults(*(f"hold-{step}" for step in steps))
        client = world.popen([*CKPTSCOPE, command, *options])
        for index, step in enumerate(steps):
            together = 1 if sequential and "lock" not in step else SIZE
            assert len({world.holding() for _ in range(together)}) == together
            last = [actions(world, target)[-1] for target in targets]
            assert last.count(step) == together and not set(last) & set(steps[index + 1 :])
            world.faults(*(f"hold-{later}" for later in steps[index + 1 :]))
        assert client.wait(20) == 0
    assert all(target.intact() for target in targets)


@pytest.mark.parametrize("sequential", [False, True])
def test_a_failure_at_each_step_for_each_member_leaves_nobody_locked(world, sequential):
    targets = start_several(world, SIZE)
    job = job_of(targets, sequential=sequential)
    for index, victim in enumerate(targets):
        for fault in ("fail-lock", "long-kernel", "fail-checkpoint"):
            world.faults(fault, pid=victim.pid)
            with pytest.raises(DriverError, match=f"{victim.pid}(.|\n)*as it was before"):
                job.suspend(200 if fault == "long-kernel" else 10_000)
            assert states(*targets) == reported(job) == ["running"] * SIZE
            assert [bool(m["error"]) for m in job.report] == [i == index for i in range(SIZE)]
        world.faults("fail-restore", pid=victim.pid)
        job.suspend()
        with pytest.raises(DriverError):
            job.resume()
        assert states(*targets) == reported(job) == ["checkpointed"] * SIZE
        world.faults("flaky-unlock", pid=victim.pid)
        job.resume()
        assert states(*targets) == reported(job) == ["running"] * SIZE
    assert all(target.intact() for target in targets)


@pytest.mark.parametrize("step", ["lock", "checkpoint", "restore", "unlock"])
def test_a_death_at_each_step_for_each_member_leaves_nobody_locked(world, step):
    *victims, one, other = start_several(world, SIZE + 2)
    for index, victim in enumerate(victims):
        members = [one, other]
        members.insert(index, victim)
        job = job_of(members)
        world.faults(f"die-{step}", pid=victim.pid)
        with pytest.raises(Error, match="died"), job.suspended():
            pass
        assert reported(job)[index] == "exited"
        assert states(one, other) == ["running"] * 2
    assert one.intact() and other.intact()


def test_a_failure_during_the_rollback_is_reported_and_frees_the_rest(world):
    failing, stuck, unwilling, fine = targets = start_several(world, 4)
    world.faults("fail-checkpoint", pid=failing.pid)
    world.faults("fail-restore", pid=stuck.pid)
    world.faults("fail-unlock", pid=unwilling.pid)
    done = world.ckptscope("suspend", *pids(targets), status=1)
    assert f"{stuck.pid} is checkpointed, {unwilling.pid} is locked" in done.stderr
    assert states(failing, fine) == ["running"] * 2


def test_a_resume_that_cannot_go_back_lets_the_restored_run(world):
    lost, other = targets = start_several(world, 2)
    job_of(targets).suspend()
    world.faults("fail-restore", pid=lost.pid)
    world.faults("fail-checkpoint", pid=other.pid)
    with pytest.raises(DriverError, match=f"{other.pid} is running"):
        job_of(targets).resume()
    assert other.intact()


@pytest.mark.parametrize(
    ("step", "number"),
    [
        ("lock", signal.SIGINT),
        ("checkpoint", signal.SIGTERM),
        ("restore", signal.SIGHUP),
        ("unlock", signal.SIGINT),
    ],
)
def test_a_signal_at_each_step_ends_with_all_running(world, step, number):
    targets = start_several(world, 2)
    command = "suspend" if step in ("lock", "checkpoint") else "resume"
    if command == "resume":
        job_of(targets).suspend()
    world.faults(f"hold-{step}", pid=targets[1].pid)
    client = world.popen([*CKPTSCOPE, command, *pids(targets)])
    world.holding()
    client.send_signal(number)
    if step == "lock":  # it does not wait for a kernel
        client.wait(20)
    world.faults(pid=targets[1].pid)
    assert client.wait(20) == 130 and client.stdout.read().count("running") == 2
    wait_for(lambda: states(*targets) == ["running"] * 2)
    assert all(target.intact() for target in targets)


def test_a_lock_that_outlasts_the_deadline_does_not_hold_up_the_others(world):
    slow, other = targets = start_several(world, 2)
    world.faults("hold-lock", pid=slow.pid)
    assert "undone" in world.ckptscope("suspend", *pids(targets), "-t", 300, status=1).stderr
    assert other.intact()
    world.faults(pid=slow.pid)
    wait_for(lambda: actions(world, slow) == ["lock", "unlock"])


def test_a_member_that_is_stopped_while_locked_is_unlocked_when_it_continues(world):
    stopped, slow = targets = start_several(world, 2)
    world.faults("hold-lock", pid=slow.pid)
    client = world.popen([*CKPTSCOPE, "suspend", *pids(targets)], stderr=subprocess.PIPE)
    world.holding()
    wait_for(lambda: states(stopped) == ["locked"])
    os.kill(stopped.pid, signal.SIGSTOP)
    os.waitpid(stopped.pid, os.WUNTRACED)
    world.faults(pid=slow.pid)
    assert client.wait(20) == 1 and "as soon as it answers" in client.stderr.read()
    os.kill(stopped.pid, signal.SIGCONT)
    assert stopped.intact() and slow.intact()


@pytest.mark.parametrize(("verb", "end"), [("suspend", "checkpointed"), ("resume", "running")])
def test_running_it_again_finishes_a_half_done_job(world, verb, end):
    targets = start_several(world, SIZE)
    Process(targets[1].pid).lock()
    Process(targets[2].pid).toggle()
    for _ in range(2):
        getattr(job_of(targets), verb)()
        assert states(*targets) == [end] * SIZE


def test_the_context_manager_resumes_after_an_exception(world):
    targets, told = start_several(world, 2), []
    job = job_of(targets, progress=lambda *news: told.append(news))
    with pytest.raises(KeyError), job.suspended():
        assert states(*targets) == ["checkpointed"] * 2
        raise KeyError
    assert all(target.intact() for target in targets)
    assert ("checkpoint", 2, 2) in told


def test_a_long_phase_shows_a_bar_on_a_terminal(world):
    targets, (screen, terminal) = start_several(world, 2), pty.openpty()
    world.faults("hold-checkpoint", pid=targets[0].pid)
    command = [*CKPTSCOPE, "suspend", *pids(targets)]
    client = world.popen(command, env={"TERM": "xterm"}, stderr=terminal, stdin=subprocess.DEVNULL)
    os.close(terminal)
    shown = b""
    while b"checkpoint, 1 of 2 done" not in shown:
        shown += os.read(screen, 4096)
    world.faults(pid=targets[0].pid)
    assert client.wait(20) == 0 and "\x1b" not in client.stdout.read()
    os.close(screen)
