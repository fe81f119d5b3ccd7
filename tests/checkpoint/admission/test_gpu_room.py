"""No path reaches a restore that would run out of GPU memory, and none strands a process."""

import shutil
import signal
import sys

import pytest

from ckptscope import Busy, Process
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import procfs
from support import guard
from support.operating import (
    GPU0,
    GPU1,
    UTILITY,
    actions,
    needs_namespaces,
    pids,
    settled_states,
    start_several,
    states,
)
from support.standin import CKPTSCOPE, MIB, TARGET, Target, wait_for


def suspended(world, count=1, capacity=1 << 30):
    world.set("capacity", capacity)
    targets = start_several(world, count)
    world.ckptscope("suspend", *pids(targets))
    return targets


def held(target):
    return sum(ledger.recall(Client(target.pid))["held"].values())


def refusal(world, *arguments):
    return world.ckptscope(*arguments, status=1).stderr


def asked(world, target, times=3):
    """Wait until a client has asked for the state a few more times, as it does while it waits."""
    before = len(world.commands(target.pid))
    wait_for(lambda: len(world.commands(target.pid)) > before + 2 * times)


def test_every_path_refuses_and_the_process_survives(world):
    (target,) = suspended(world)
    world.set("capacity", 5 * MIB)
    paths = [
        *([*CKPTSCOPE, command] for command in ("restore", "toggle", "resume")),
        [*CKPTSCOPE, "restore", "--backend", "api", "--wait", "0.2"],
        [UTILITY, "--action", "restore"],
        [UTILITY, "--toggle"],
    ]
    for path in paths:
        done = world.run([*path, "--pid", target.pid])
        assert done.returncode == 1
        assert f"{target.pid}: it needs 40.3 MiB on GPU 0 and 5.0 MiB is free." in done.stderr[:127]
    assert "restore" not in actions(world, target)
    waiter = world.popen([*CKPTSCOPE, "toggle", "--wait", "--pid", target.pid])
    asked(world, target)
    world.set("capacity", 1 << 30)
    assert waiter.wait(20) == 0 and target.intact()


def test_force_risks_the_process_and_the_ruin_is_explained(world):
    (target,) = suspended(world)
    world.set("capacity", MIB)
    assert "OUT_OF_MEMORY" in refusal(world, "restore", "--pid", target.pid, "--force")
    world.set("capacity", 1 << 30)
    assert "an earlier restore failed" in refusal(world, "restore", "--pid", target.pid)


@pytest.mark.parametrize("under", [(), ("run",)])
def test_somebody_elses_checkpoint_is_estimated_even_if_we_have_an_old_record(world, under):
    world.set("capacity", 1 << 30)
    target = world.start(*under, mib=4)
    world.ckptscope("toggle", "--pid", target.pid)
    theirs = f"cuda.cuCheckpointProcess%s({target.pid}, None)"
    script = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); assert not (%s)"
    for steps in (("Restore", "Unlock"), ("Lock", "Checkpoint")):
        world.run(
            [sys.executable, "-c", script % " or ".join(theirs % s for s in steps)], check=True
        )
        if "Unlock" in steps:
            target.ask("allocate(64 << 20)")
    world.set("capacity", 60 * MIB)
    known = "needs 104" if under else "needs an estimated"  # the shim saw that checkpoint
    assert known in refusal(world, "restore", "--pid", target.pid)


@pytest.mark.parametrize("count", [1, 3])
def test_processes_that_filled_the_card_are_not_stranded(world, count):
    targets = suspended(world, count)
    world.ckptscope("resume", *pids(targets))
    world.set("capacity", count * int((world.folder / f"tenant.{targets[0].pid}").read_text()[2:]))
    assert "room to work in" in refusal(world, "suspend", *pids(targets))
    assert states(*targets) == ["running"] * count
    assert "room to work in" in world.ckptscope("doctor", *pids(targets[:1]), status=1).stdout
    world.ckptscope("suspend", "--force", *pids(targets))
    world.ckptscope("resume", *pids(targets))
    assert all(target.intact() for target in targets)


def test_an_estimate_does_not_strand_a_process_on_an_empty_card(world):
    (target,) = suspended(world)
    world.set("capacity", held(target))
    ledger.forget(Client(target.pid))
    assert "estimated" in refusal(world, "toggle", "--pid", target.pid)
    world.faults("alone")
    world.ckptscope("toggle", "--pid", target.pid)
    assert target.intact()


def test_a_job_is_judged_by_its_sum(world):
    targets = suspended(world, 2)
    world.set("capacity", 50 * MIB)
    assert "they need 80.7 MiB" in refusal(world, "resume", *pids(targets))
    assert [actions(world, target) for target in targets] == [["lock", "checkpoint"]] * 2


def test_two_restores_do_not_count_the_same_memory(world):
    first, second = suspended(world, 2)
    world.set("capacity", 45 * MIB)
    world.faults("hold-allocation", pid=first.pid)
    world.popen([*CKPTSCOPE, "restore", "--pid", first.pid])
    world.holding()
    other = world.popen([*CKPTSCOPE, "restore", "--pid", second.pid])
    asked(world, second)
    world.faults(pid=first.pid)
    assert other.wait(20) == 1
    assert settled_states(first, second) == ["locked", "checkpointed"]


def test_ctrl_c_ends_a_wait_and_changes_nothing(world):
    (target,) = suspended(world)
    world.set("capacity", MIB)
    for command in ("restore", "resume"):
        waiter = world.popen([*CKPTSCOPE, command, "--wait", "--pid", target.pid])
        asked(world, target)
        waiter.send_signal(signal.SIGINT)
        assert waiter.wait(20) == 130
    assert "restore" not in actions(world, target)


def test_a_map_onto_another_gpu_is_validated_and_charged_there(world):
    world.set("gpus", 2)
    (target,) = suspended(world)
    restore = ("restore", "--pid", target.pid, "--device-map")
    assert "not on this machine" in refusal(world, *restore, f"{GPU0}=GPU-{'1' * 32}")
    assert f"leaves out {GPU0}" in refusal(world, *restore, f"{GPU1}={GPU1}")
    assert "every GPU" in refusal(world, *restore, f"{GPU1}={GPU1}", "--force")
    for bad in ("0=1", GPU0, f"{GPU0}={GPU1},{GPU1}={GPU1}"):
        world.ckptscope(*restore, bad, status=2)
    swap = f"{GPU0}={GPU1},{GPU1}={GPU0}"
    world.faults("mixed-gpus")
    assert "same kind" in refusal(world, *restore, swap)
    world.faults()
    world.set(f"tenant.{world.popen(['cat']).pid}", f"1 {1020 * MIB}")
    assert "on GPU 1 and 4.0 MiB is free" in refusal(world, *restore, swap)
    world.set("capacity", 2 << 30)
    world.ckptscope(*restore, swap)
    Process(target.pid).unlock()
    assert (world.folder / f"tenant.{target.pid}").read_text()[0] == "1" and target.intact()


@pytest.mark.parametrize("hint", ["record", "host-pids", "CUDA_VISIBLE_DEVICES", None])
def test_a_full_neighbour_matters_only_if_we_cannot_tell_the_gpu(world, hint):
    world.set("gpus", 2)
    world.set("capacity", 1 << 30)
    world.faults(hint or "")
    target = world.start(mib=4, env={hint or "UNUSED": "0"})
    world.set(f"tenant.{world.popen(['cat']).pid}", f"1 {1 << 30}")
    world.ckptscope("toggle", "--pid", target.pid)
    if hint not in ("record", "host-pids"):
        ledger.forget(Client(target.pid))
    world.ckptscope("toggle", "--pid", target.pid, status=0 if hint else 1)
    assert states(target) == ["running" if hint else "checkpointed"]


def test_a_checkpoint_with_no_staging_buffer_is_still_guarded(world):
    world.faults("no-staging")
    world.set("capacity", 1 << 30)
    target = world.start("run", mib=64)
    world.ckptscope("toggle", "--pid", target.pid)
    world.set("capacity", 60 * MIB)
    assert "needs 100.3 MiB" in refusal(world, "toggle", "--pid", target.pid)
    world.set("capacity", 1 << 30)
    world.ckptscope("toggle", "--pid", target.pid)
    assert target.intact()


def test_a_check_that_cannot_be_made_does_not_block(world):
    world.faults("no-nvml")
    (target,) = suspended(world)
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()


SWAP = f"{GPU0}={GPU1},{GPU1}={GPU0}"


def move_to_gpu_1(world, target):
    world.set("gpus", 2)
    world.set("capacity", 1 << 30)
    world.ckptscope("suspend", "--pid", target.pid)
    world.ckptscope("resume", "--pid", target.pid, "--device-map", SWAP)


def test_a_process_from_another_machine_is_charged_to_the_gpus_here(world):
    move_to_gpu_1(world, target := world.start("run", mib=4))
    assert guard.c_api(world)(target, "Lock", "Checkpoint") == [0, 0]
    world.set("gpus", 1)
    world.set("capacity", MIB)
    said = refusal(world, "resume", "--pid", target.pid)
    assert "on GPU 0 and 1.0 MiB is free" in said and "--device-map" in said
    world.set("capacity", 1 << 30)
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()


def test_a_gpu_that_is_gone_needs_a_map(world):
    move_to_gpu_1(world, target := world.start(mib=4))
    world.ckptscope("suspend", "--pid", target.pid)
    world.set("gpus", 1)
    said = refusal(world, "resume", "--pid", target.pid)
    assert f"was on {GPU1}" in said and "--device-map" in said
    world.ckptscope("resume", "--pid", target.pid, "--device-map", f"{GPU1}={GPU0}")
    assert target.intact()


@pytest.mark.parametrize(
    "sign",
    [
        "shim",
        "variable",
        pytest.param("device file", marks=needs_namespaces),
        pytest.param("none", marks=needs_namespaces),
    ],
)
def test_a_containers_gpu_0_may_be_the_nodes_gpu_1(world, sign):
    env = {
        "CUDA_VISIBLE_DEVICES": "0",
        **({"NVIDIA_VISIBLE_DEVICES": GPU1} if sign == "variable" else {}),
    }
    if sign in ("shim", "variable"):
        target = world.start(*["run"] * (sign == "shim"), mib=4, env=env)
    else:
        files = "/dev/nvidia41" if sign == "device file" else ""
        script = f'mount -t tmpfs none /dev && mkdir /dev/other {files} && exec "$@"'
        env["NVIDIA_VISIBLE_DEVICES"] = "all"
        target = Target(
            world.popen(["unshare", "--mount", "sh", "-c", script, "sh", *TARGET, 4], env)
        )
    move_to_gpu_1(world, target)
    assert guard.c_api(world)(target, "Lock", "Checkpoint") == [0, 0]
    hog = f"tenant.{world.popen(['cat']).pid}"
    world.set(hog, f"1 {1 << 30}")
    assert "on GPU 1 and 0 B is free" in refusal(world, "resume", "--pid", target.pid)
    world.set(hog, f"0 {1 << 30}")  # which matters only if we cannot tell
    world.ckptscope("resume", "--pid", target.pid, status=int(sign == "none"))


def test_a_map_is_refused_below_driver_580(world, standin_libraries, tmp_path):
    shutil.copy(standin_libraries / "libcuda.so.1", tmp_path / "libcuda.so.570.211.01")
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.570.211.01")
    target = world.start(mib=4, env={"LD_LIBRARY_PATH": str(tmp_path)})
    world.ckptscope("suspend", "--pid", target.pid)
    for force in ((), ("--force",)):
        said = refusal(world, "resume", "--pid", target.pid, "-d", f"{GPU0}={GPU0}", *force)
        assert "needs driver 580 or later" in said
    assert "restore" not in actions(world, target)


def test_without_persistence_mode_somebody_has_called_cuinit(world):
    (target,) = suspended(world)
    world.faults("no-persistence")
    assert guard.restore(target) == (3, "checkpointed")
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()


def test_the_guards_refusal_is_no_ruin_and_can_be_waited_out(world):
    world.set("capacity", 1 << 30)
    target = world.start("run", mib=4)
    world.ckptscope("suspend", "--pid", target.pid)
    world.set("capacity", MIB)
    world.faults("no-nvml")  # so only the shim can tell
    said = world.ckptscope("resume", "--pid", target.pid, "--json", status=1)
    assert '"no_room"' in said.stdout and f"on {GPU0} and 1.0 MiB is free" in said.stderr
    waiter = world.popen([*CKPTSCOPE, "resume", "--wait", "--pid", target.pid])
    wait_for(lambda: guard.guard_of(target).refusals > 2)
    world.set("capacity", 1 << 30)
    assert waiter.wait(30) == 0 and target.intact()


def test_the_name_of_a_mapped_file_does_not_strand_a_process(world):
    target, path = world.start(mib=1), world.folder / "a\rb\fc\u2028d"
    path.write_bytes(b"x")
    target.ask(f"len(kept := __import__('mmap').mmap(os.open({str(path)!a}, os.O_RDWR), 0))")
    assert str(path) in [mapping.path for mapping in procfs.mappings(target.pid)]
    for verb in ("suspend", "doctor", "resume"):
        world.ckptscope(verb, "--pid", target.pid)
    assert target.intact()


def test_a_client_that_is_stopped_in_its_check_keeps_nobody_locked(world, monkeypatch):
    target = world.start(mib=1)
    with ledger.claims():
        client = world.popen([*CKPTSCOPE, "suspend", "--pid", target.pid])
        wait_for(lambda: states(target) == ["locked"])
        client.terminate()
        assert client.wait(60) == 130 and settled_states(target) == ["running"]
        monkeypatch.setattr(ledger, "_TURN_PATIENCE_S", 0)
        with pytest.raises(Busy, match="check for room"):
            Process(target.pid).toggle()
    assert states(target) == ["running"]
