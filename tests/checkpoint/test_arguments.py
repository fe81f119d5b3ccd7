"""A wrong argument is refused before any step, and an odd one that makes sense is taken."""

import math
import sys

import pytest

from ckptscope import Busy, Job, Process, UsageError, launch
from ckptscope.checkpoint.coordination import hold
from ckptscope.checkpoint.shim.options import Options
from support.operating import GPU0, actions, settled_states

pytestmark = pytest.mark.usefixtures("no_real_gpu")


def test_what_makes_no_sense_is_refused_before_any_step(world):
    target = world.start("run", mib=1)
    job, process = Job([target.pid]), Process(target.pid)
    wrong = {
        Job: [target.pid, str(target.pid), b"12"],
        job.suspend: ["5", math.nan, math.inf, -1],
        job.resume: [5, [(GPU0, GPU0)], {0: 1}],
        lambda wait: job.suspended(wait=wait).__enter__(): [None, "3", math.nan],
        lambda wait: process.toggle(wait=wait): [None],
        lambda cancel: job.suspend(cancel=cancel): [True],
        lambda store: job.suspend(store=store): ["", "a\0b", 5],
        lambda store: launch(["true"], store=store): ["", 5],
        lambda spill: process.boost(spill=spill, max_ram="1GiB"): [""],
        lambda threads: process.boost(threads=threads): [True, 1.5, 1 << 32],
    }
    for call, values in wrong.items():
        for value in values:
            with pytest.raises(UsageError):
                call(value)
    for words in (["suspend", "-p", target.pid, "--store", ""], ["run", "--store", "", "true"]):
        world.ckptscope(*words, status=2, cwd=world.folder)
    assert process.state() == "running" and actions(world, target) == []


def test_odd_values_that_make_sense_are_taken(world):
    with Job([world.start(mib=1).pid]).suspended(2.5 * 10_000, wait=-100):
        pass
    settings = Options(keep=2, skip_zeros=None).settings()
    assert (settings["CKPTSCOPE_KEEP"], settings["CKPTSCOPE_SKIP_ZEROS"]) == ("1", "0")


def test_a_guardian_understands_arguments_of_the_callers_own_types(world):
    target = world.start(mib=1)
    code = f"""
import enum, ckptscope, numpy
pipe, no = enum.StrEnum("Backend", "PIPE").PIPE, numpy.bool_(False)
job = ckptscope.Job([{target.pid}], backend=pipe, sequential=numpy.bool_(True))
job.suspend(force=no, keep_context=no)
job.resume(force=no)
"""
    world.faults("hold-allocation")
    client = world.popen([sys.executable, "-c", code])
    world.holding()
    client.kill()
    world.faults()
    assert settled_states(target) == ["running"]


def test_a_lock_without_a_timeout_does_not_wait_for_another_client_for_ever(world, monkeypatch):
    target = world.start(mib=1)
    monkeypatch.setattr(hold, "PATIENCE_S", 0)
    (other := hold.Hold.open(target.pid)).take(bool)
    with pytest.raises(Busy):
        Process(target.pid).lock()
    other.let_go()


def test_a_runtime_folder_that_is_named_is_made_or_refused_and_never_replaced(world, tmp_path):
    target = world.start(mib=1)
    (file := tmp_path / "file").touch()
    named = {"CKPTSCOPE_RUNTIME_DIR": str(file)}
    refusal = world.ckptscope("suspend", "--pid", target.pid, env=named, status=2).stderr
    assert "CKPTSCOPE_RUNTIME_DIR" in refusal and Process(target.pid).state() == "running"
    named = {"CKPTSCOPE_RUNTIME_DIR": str(tmp_path / "not" / "there")}
    world.ckptscope("suspend", "--pid", target.pid, env=named)
    assert [*tmp_path.glob(f"not/there/ckptscope-*/*-{target.pid}-*.record")]
