"""The guard, as clients meet it that make no check of their own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope.checkpoint.driver.protocol import Action, Op
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.checkpoint.shim.status import GUARD_REFUSED
from support.guard import c_api, guard_of, open_devices, restore, send, toggle
from support.operating import GPU0, GPU1, actions
from support.standin import MIB

REFUSED = (GUARD_REFUSED, "checkpointed")
RESTORED = (0, "locked")
MARGIN = 32 * MIB


def checkpointed(world, **options):
    target = world.start("run", **options)
    assert toggle(target) == (0, "checkpointed")
    return target


def resumes_intact(target):
    return toggle(target) == (0, "running") and target.intact()


def test_the_c_api_is_refused_until_there_is_room(world):
    target, call = world.start("run"), c_api(world)
    assert call(target, "Lock", "Checkpoint") == [0, 0]
    held, spare = guard_of(target).needs[GPU0]
    assert 20 * MIB < held < 21 * MIB and spare == 81920 * MIB
    enough = -(-(held + MARGIN) // 1024) * 1024
    for free in (0, held - 1, enough - 1024):
        world.set("free", free)
        assert call(target, "Restore") == [GUARD_REFUSED]
        assert guard_of(target).shortfall == (GPU0, held + MARGIN, free // 1024 * 1024)
    assert toggle(target) == REFUSED
    assert "restore" not in actions(world, target) and not open_devices(target)

    world.set("free", enough)
    assert call(target, "Restore", "Unlock") == [0, 0] and target.intact()
    guard = guard_of(target)
    assert (guard.verdict, guard.refusals, guard.needs, guard.ruined) == ("admitted", 4, {}, False)


def test_the_need_is_that_of_the_latest_checkpoint(world):
    target = checkpointed(world)
    assert resumes_intact(target)
    target.ask("allocate(64 << 20)")
    toggle(target)
    world.set("free", 70 * MIB)
    assert toggle(target) == REFUSED
    assert send(target, Op.ACTION, Action.CHECKPOINT) == (401, "checkpointed")
    assert toggle(target) == REFUSED


def test_what_is_allocated_between_the_survey_and_a_toggles_lock_counts(world):
    target = world.start("run")
    world.faults("hold-lock")
    with ThreadPoolExecutor() as pool:
        toggled = pool.submit(toggle, target)
        world.holding()
        target.ask("allocate(100 << 20)")
        world.faults()
        assert toggled.result() == (0, "checkpointed")
    world.set("free", 100 * MIB)
    assert toggle(target) == REFUSED


def test_a_process_with_little_to_spare_is_not_stranded(world):
    target = world.start("run")
    world.set("capacity", 24 * MIB)
    toggle(target)
    assert guard_of(target).needs[GPU0].free_bytes < 4 * MIB
    assert resumes_intact(target)


def test_an_empty_card_is_enough_for_a_process_that_could_fill_it(world):
    target = checkpointed(world)
    world.set("capacity", 24 * MIB)
    assert toggle(target) == REFUSED
    world.faults("alone")
    assert resumes_intact(target)


def test_a_device_map_decides_which_gpu_must_have_room(world):
    world.set("gpus", 2)
    world.set("capacity", 100 * MIB)
    target, first = checkpointed(world, mib=30), checkpointed(world, mib=50)
    assert resumes_intact(first)
    assert restore(target) == restore(target, (GPU1, GPU1), (GPU0, GPU0)) == REFUSED
    assert restore(target, (GPU1, GPU0), (GPU0, GPU1)) == RESTORED

    assert send(target, Op.ACTION, Action.CHECKPOINT) == (0, "checkpointed")
    assert [*guard_of(target).needs] == [GPU1]
    assert restore(target, (GPU1, GPU0), (GPU0, GPU1)) == REFUSED
    assert guard_of(target).shortfall.uuid == GPU0
    assert restore(target, (GPU1, GPU1[:-2] + "00")) == (1, "checkpointed")  # the driver's answer
    assert "cannot be found" in guard_of(target).why_not
    assert resumes_intact(target)


def test_on_another_machine_it_is_refused_if_no_gpu_has_room(world):
    target = checkpointed(world)
    world.faults("other-machine")
    world.set("free", 10 * MIB)
    for count in (1, 2):
        world.set("gpus", count)
        assert restore(target) == REFUSED
    world.set("free", 100 * MIB)
    assert resumes_intact(target) and guard_of(target).verdict == "unchecked"


@pytest.mark.parametrize(
    "faults", ["deny-gpu-1", "sleeping-gpu-1", "rm-fails-20801301;", "rm-fails-20801303;"]
)
def test_it_guards_in_spite_of(world, faults):
    world.set("gpus", 2)
    world.faults(faults)
    target = checkpointed(world)
    world.set("free", 10 * MIB)
    assert restore(target) == REFUSED and guard_of(target).why_not is None


@pytest.mark.parametrize("faults", ["host-pids", "rm-fails-2080018e;"])
def test_the_image_stands_in_for_a_need_that_the_module_does_not_give(world, faults):
    world.faults(faults)
    target = checkpointed(world)
    guard = guard_of(target)
    assert guard.estimated and 20 * MIB < guard.needs[GPU0].held_bytes < 21 * MIB
    world.set("free", 10 * MIB)
    assert restore(target) == REFUSED


def test_where_it_cannot_tell_it_stands_aside_and_says_why(world):
    target = world.start("run", mib=1)
    reasons = {
        "no-rm": "/dev/nvidiactl cannot be opened: errno 2",
        "rm-fails-41;": "allocating NV01_ROOT_CLIENT failed with status 86",
        "rm-fails-80;": "allocating NV01_DEVICE_0 failed with status 86",
        "rm-fails-2080;": "allocating NV20_SUBDEVICE_0 failed with status 86",
        "rm-fails-201;": "NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS failed with status 86",
        "rm-fails-205;": "NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2 failed with status 86",
        "rm-fails-2080014a;": "NV2080_CTRL_CMD_GPU_GET_GID_INFO failed with status 86",
        "rm-fails-20801301; rm-fails-20801303;": "NV2080_CTRL_CMD_FB_GET_INFO failed with",
        "numa-gpu": "NUMA node",
    }
    for faults, reason in reasons.items():
        for at_checkpoint, at_restore in ((faults, ""), ("", faults)):
            world.faults(at_checkpoint)
            assert toggle(target) == (0, "checkpointed") and not open_devices(target)
            world.faults(at_restore)
            assert toggle(target) == (0, "running") and len(open_devices(target)) == 2
            guard = guard_of(target)
            assert guard.verdict == "unchecked" and reason in guard.why_not
    assert target.intact()


def test_a_sleeping_gpu_is_not_woken(world):
    target = checkpointed(world)
    world.faults("sleeping-gpu-0")
    assert resumes_intact(target) and "empty" in guard_of(target).why_not


def test_force_passes_one_restore(world):
    target = checkpointed(world)
    world.set("free", 30 * MIB)  # enough for the stand-in, but not with the margin
    guard_of(target, orders.FORCE_RESTORE)
    assert resumes_intact(target) and guard_of(target).verdict == "forced"
    world.set("free", 100 * MIB)
    toggle(target)
    world.set("free", 30 * MIB)
    assert restore(target) == REFUSED


@pytest.mark.parametrize("switched_off", [False, True])
def test_ruin_is_remembered_and_never_looks_like_a_refusal(world, switched_off):
    target = checkpointed(world, env={"CKPTSCOPE_GUARD": "0"} if switched_off else {})
    world.faults("fail-restore")
    assert restore(target) == (304, "checkpointed") and not guard_of(target).ruined
    world.faults()
    world.set("free", 0)
    assert guard_of(target, *[] if switched_off else [orders.FORCE_RESTORE]).on != switched_off
    assert [restore(target)[0] for _ in range(2)] == [2, 304]
    assert guard_of(target).ruined


def test_a_survey_shows_every_gpu_that_the_process_may_open(world):
    world.set("gpus", 3)
    world.set("free", 500 * MIB)
    world.faults("deny-gpu-2")
    target = world.start("run")
    survey = guard_of(target, orders.SURVEY_GPUS).survey
    assert survey.keys() == {GPU0, GPU1} and survey[GPU1] == (0, 500 * MIB)
    assert survey[GPU0].held_bytes > 20 * MIB and not guard_of(target).survey


@pytest.mark.parametrize("faults", ["", "host-pids"])
@pytest.mark.parametrize("parked_first", [False, True])
def test_what_the_direct_path_moved_must_fit_too(world, parked_first, faults):
    world.faults(faults)
    target = world.start("run", mib=64, env={"CKPTSCOPE_DIRECT": "1"})
    send(target, Op.ACTION, Action.LOCK)
    if parked_first:
        assert channel.ask(target.pid, orders.PARK).direct.parked
    assert send(target, Op.ACTION, Action.CHECKPOINT) == (0, "checkpointed")
    shim = channel.ask(target.pid)
    assert shim.staging_bytes < 16 * MIB
    assert 68 * MIB < shim.guard.needs[GPU0].held_bytes < 80 * MIB
    world.set("free", 60 * MIB)
    assert restore(target) == REFUSED
    world.set("free", 120 * MIB)
    assert resumes_intact(target)
