"""What a program that embeds Process and Job can count on."""

import importlib
import json
import logging
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ckptscope import Cancelled, DriverError, Error, Job, NoRoom, Process, Refused, State
from ckptscope.checkpoint.admission import gpuroom
from ckptscope.checkpoint.driver import results
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.errors import Overdue
from ckptscope.checkpoint.host import nvml
from support.operating import GPU0, actions, settled_states, start_several, states
from support.standin import MIB, ROOT

pytestmark = pytest.mark.usefixtures("no_real_gpu")


def job_of(targets):
    return Job([target.pid for target in targets])


def test_a_state_is_its_string():
    for state in (*State, State("unknown(9)")):
        word = str(state)
        assert (state, f"{state}", repr(state), hash(state)) == (word, word, repr(word), hash(word))
        assert json.dumps(state) == f'"{word}"' and pickle.loads(pickle.dumps(state)) == word
    with pytest.raises(ValueError, match="asleep"):
        State("asleep")


def kinds_of(error):
    return [error, *(kind for child in error.__subclasses__() for kind in kinds_of(child))]


def test_every_error_pickles_with_its_code():
    for path in (*ROOT.glob("checkpoint/**/*.py"), *ROOT.glob("snapshots/*.py")):
        if "Error" in path.read_text():
            importlib.import_module(
                ".".join(("ckptscope", *path.relative_to(ROOT).with_suffix("").parts))
            )
    made = [
        results.explain(7, Action.LOCK, 600, State.RUNNING),
        Overdue(7, True),
        results.ruined(7),
    ]
    for kind in kinds_of(Error):
        made.append(error := kind.__new__(kind))
        Error.__init__(error, "why", options=["wait"], pids=[7])
    for error in made:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
        assert copy.code == error.code and copy.code.isidentifier()
    assert (made[0].code, made[0].result, made[0].state) == ("timeout", 600, "running")


def test_no_message_names_a_flag():
    errors = [results.explain(7, a, n, s) for a in Action for n in results.MEANINGS for s in State]
    errors += [
        f(7, s)
        for f in (results.no_image, lambda p, s: results.not_running(p, "x", s))
        for s in State
    ]
    gpu = nvml.Gpu(0, GPU0, "", 0, {}, None)
    errors += [Overdue(7, True), gpuroom.shortfall({GPU0: gpuroom.Demand([7], 1, 0, 0)}, [gpu], {})]
    assert not [str(error) for error in errors if "--" in str(error)]


def test_results_have_durations_and_steps_are_logged(world, caplog):
    targets = start_several(world, 2, mib=1)
    job = job_of(targets)
    with caplog.at_level(logging.DEBUG, "ckptscope"):
        result = job.suspend()
    assert job.result == result == pickle.loads(pickle.dumps(result))
    assert (result.operation, [*result.steps]) == ("suspend", ["wait", "lock", "checkpoint"])
    assert 0 < sum(result.steps.values()) < result.seconds
    for member, target in zip(result.members, targets, strict=True):
        assert member[:4] == (target.pid, State.CHECKPOINTED, None, None)
        assert 0 < member.steps["checkpoint"] <= result.steps["checkpoint"]
        assert f"checkpoint of {target.pid}" in caplog.text
    assert job.report == [{"pid": t.pid, "state": "checkpointed", "error": None} for t in targets]
    assert [r.levelname for r in caplog.records if "The suspend took" in r.message] == ["INFO"]
    process = Process(targets[0].pid)
    assert [*process.restore().members[0].steps] == ["restore"] and job.state() is State.MIXED
    with pytest.raises(DriverError) as caught:
        process.lock()
    assert caught.value.code == process.result.members[0].code == "wrong_state"


def test_several_hosts_lock_before_any_checkpoints_and_can_roll_back(world):
    targets = start_several(world, 2, mib=1)
    here, there = job_of(targets[:1]), job_of(targets[1:])
    world.faults("long-kernel", pid=targets[1].pid)
    here.lock()
    with pytest.raises(DriverError) as caught:
        there.lock(20)
    assert (caught.value.code, here.state(), there.state()) == ("timeout", "locked", "running")
    here.unlock()
    world.faults(pid=targets[1].pid)
    for step in (Job.lock, Job.suspend):
        step(here), step(there)
    with pytest.raises(Refused, match="resume it"):
        here.unlock()
    assert actions(world, targets[0]) == ["lock", "unlock", "lock", "checkpoint"]


def test_a_locked_block_ends_running_unless_it_suspended(world):
    job = job_of(targets := start_several(world, 2, mib=1))
    with job.locked():
        assert job.state() == "locked"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(KeyError), job.locked():
        job.suspend()
        raise KeyError
    assert states(*targets) == ["running"] * 2 and targets[0].intact()
    with job.locked():
        job.suspend()
    assert job.state() == "checkpointed"


@pytest.mark.parametrize("step", ["lock", "checkpoint"])
def test_another_thread_cancels_a_suspend(world, step):
    job, cancel = job_of(targets := start_several(world, 2)), threading.Event()
    world.faults(f"hold-{step}", pid=targets[0].pid)
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(job.suspend, 0, cancel=cancel)
        world.holding()
        cancel.set()
        if step == "lock":  # it does not wait for a kernel
            outcome.exception(30)
        world.faults(pid=targets[0].pid)
        assert isinstance(outcome.exception(30), Cancelled)
    assert {row.get("code") for row in job.report} - {None} == {"cancelled"}
    assert settled_states(*targets) == ["running"] * 2


def test_a_cancelled_wait_for_another_client_is_not_called_busy(world):
    job, cancel = job_of([target := world.start(mib=1)]), threading.Event()
    cancel.set()
    with job_of([target]).locked(), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(job.resume, cancel=cancel).exception(30), Cancelled)
    assert job.report[0]["code"] == "cancelled"


def test_another_thread_cancels_a_wait_for_room(world, monkeypatch):
    job, cancel = job_of([target := world.start(mib=1)]), threading.Event()
    job.suspend()
    monkeypatch.setattr(nvml, "gpus", lambda: [nvml.Gpu(0, GPU0, "", MIB, {}, None)])
    with pytest.raises(NoRoom):
        job.resume()
    threading.Timer(0.2, cancel.set).start()
    with pytest.raises(Cancelled):
        job.resume(wait=float("inf"), cancel=cancel)
    assert "restore" not in actions(world, target)


@pytest.mark.parametrize("exits", [False, True])
def test_a_programs_own_signal_stays_its_own(world, exits):
    target, heard = world.start(mib=4), threading.Event()

    def handler(*_):
        heard.set()
        if exits:
            raise SystemExit

    def interrupt():
        world.holding()
        os.kill(os.getpid(), signal.SIGHUP)
        heard.wait(30)  # at once, and not when the suspend is over
        world.faults()
        return heard.is_set()

    world.faults("hold-checkpoint")
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with ThreadPoolExecutor(1) as pool, suppress(SystemExit):
            was_heard = pool.submit(interrupt)
            job_of([target]).suspend()
    finally:
        assert signal.signal(signal.SIGHUP, before) is handler
    assert was_heard.result() and states(target) == ["running" if exits else "checkpointed"]


def test_the_accelerator_through_a_process(world):
    process = Process(world.start("run", mib=4).pid)
    assert process.boost(keep=True).enabled
    process.prepare("32MiB")
    assert process.status().kept_bytes >= 32 * MIB
    process.prepare(release=True)
    assert process.status().kept_bytes == 0


@pytest.mark.parametrize("backend", ["pipe", "api"])
@pytest.mark.parametrize("setting", ["atexit.register(cycle)", "Thread.start = refuse; cycle()"])
def test_a_job_needs_no_new_thread_and_works_while_python_exits(world, backend, setting):
    code = f"""
import atexit, ckptscope
from threading import Thread
def refuse(_):
    raise RuntimeError("can't start new thread")
def cycle():
    job = ckptscope.Job([{world.start(mib=1).pid}], backend="{backend}")
    with job.suspended():
        print(job.state())
    print(job.state())
{setting}
"""
    done = world.run([sys.executable, "-c", code])
    assert done.stdout.split() == ["checkpointed", "running"], done.stderr
