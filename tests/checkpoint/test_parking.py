"""The client's side of the direct path: parking, refills, and what the checks count."""

import json
import threading

import pytest

from ckptscope import DriverError, Job, NoRoom, Process
from ckptscope.checkpoint.admission import hostroom
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.shim import store
from support.operating import GPU0, UTILITY, actions, pids, ps, states
from support.standin import MIB

pytestmark = pytest.mark.usefixtures("no_real_gpu")


@pytest.fixture
def target(world):
    world.set("capacity", 1 << 30)
    return world.start("run", "--direct", mib=16)


def refusal(world, *arguments):
    return world.ckptscope(*arguments, status=1).stderr


def test_parking_and_each_way_out_of_it(world, target):
    def park():
        assert "parked" in world.ckptscope("suspend", "--keep-context", "-p", target.pid).stdout

    park(), park()
    assert world.ckptscope("state", "--pid", target.pid).stdout == "parked\n"
    assert world.run([UTILITY, "--get-state", "--pid", target.pid]).stdout == "locked\n"
    assert actions(world, target) == ["lock"]
    row = json.loads(world.ckptscope("lock", "--pid", target.pid, "--json", status=1).stdout)
    assert (row["state"], row["code"]) == ("parked", "wrong_state")
    job, process = Job([target.pid]), Process(target.pid)
    for ways in ([job.resume], [process.toggle], [process.unlock], [job.suspend, job.resume]):
        job.suspend(keep_context=True)
        for way in ways:
            way()
        assert states(target) == ["running"] and target.intact()
    assert actions(world, target).count("checkpoint") == 1


def test_a_process_without_the_path_is_refused_before_anything_is_locked(world, target):
    plain = world.start("run", mib=1)
    said = refusal(world, "suspend", "--keep-context", *pids([target, plain]))
    assert f"keep the context of {plain.pid}" in said
    assert actions(world, target) == actions(world, plain) == []


def test_a_resume_needs_what_is_away(world, target):
    world.ckptscope("suspend", "--keep-context", "--pid", target.pid)
    world.set("capacity", 12 * MIB)
    for verb in ("resume", "unlock"):
        assert "it needs 16.0 MiB on GPU 0" in refusal(world, verb, "--pid", target.pid)
    world.ckptscope("suspend", "--force", "--pid", target.pid)
    (row,) = json.loads(ps(world, [target], "--json"))
    assert (row["state"], row["shim"], row["needed_bytes"] // MIB) == ("checkpointed", "direct", 20)
    assert "it needs" in refusal(world, "resume", "--pid", target.pid)
    world.set("capacity", 1 << 30)
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()


@pytest.mark.parametrize("keep_context", [True, False])
def test_a_refill_that_fails_can_be_tried_again(world, target, keep_context):
    job = Job([target.pid])
    job.suspend(keep_context=keep_context)
    world.set("capacity", 12 * MIB)
    with pytest.raises(NoRoom, match="data is safe"):
        job.resume(force=True)
    assert job.state() == "parked"
    threading.Timer(0.3, world.set, ["capacity", 1 << 30]).start()
    job.resume(wait=30)  # this process has no NVML, so only the shim can tell it to wait
    assert target.intact()


def test_a_failed_job_goes_back_to_how_it_was(world, target):
    other = world.start("run", "--direct", mib=4)
    job = Job([target.pid, other.pid])
    world.faults("fail-checkpoint", pid=other.pid)
    with pytest.raises(DriverError, match="as it was before"):
        job.suspend()
    assert job.state() == "running" and other.intact()
    job.suspend(keep_context=True)
    world.faults("fail-call-cuMemCreate;", pid=other.pid)
    with pytest.raises(DriverError, match="direct path"):
        job.resume()
    assert job.state() == "parked"
    world.faults(pid=other.pid)
    job.resume()
    assert target.intact() and other.intact()


def test_the_host_check_leaves_the_paths_own_memory_to_the_shim(world, target, monkeypatch):
    monkeypatch.setattr(hostroom, "rooms", lambda _: {"cgroup /pod": 20 * MIB})
    gpus = [nvml.Gpu(0, GPU0, "", 0, {target.pid: 20 * MIB}, None)]
    assert hostroom.check([Client(target.pid)], gpus) == {"cgroup /pod": 14 * MIB}
    gpus[0].used_by[target.pid] = 30 * MIB
    with pytest.raises(NoRoom):
        hostroom.check([Client(target.pid)], gpus)


@pytest.mark.parametrize("keep_context", [False, True])
def test_an_image_moves_to_a_store_also_once_it_is_suspended(world, target, disk, keep_context):
    suspend = ["suspend", "--pid", target.pid, *["--keep-context"] * keep_context]
    world.ckptscope(*suspend)
    plain = world.start(mib=1)
    assert str(plain.pid) in refusal(world, *suspend, "--pid", plain.pid, "--store", disk)
    assert states(plain) == ["running"] and not store.status(target.pid).image
    world.ckptscope(*suspend, "--store", disk)
    assert store.status(target.pid).image and any((disk / "chunks").iterdir())
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()
