"""A checkpoint that would bring the OOM killer is refused."""

import os
import resource
from types import SimpleNamespace

import pytest

from ckptscope import NoRoom, Process
from ckptscope.checkpoint.admission import hostroom
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import cgroups, nvml, procfs
from ckptscope.checkpoint.shim import preload
from support.operating import GPU0, UTILITY, actions, states
from support.standin import CKPTSCOPE, MIB

V2 = {"memory.max": 1000, "memory.current": 700, "memory.stat": "active_file 40\ninactive_file 60"}
V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 700,
    "memory.stat": "active_file 1\ntotal_inactive_file 100",
}


def test_the_commands_refuse_and_unlock_again(world):
    target = world.start(mib=4)
    world.set("used", f"{target.pid} {1 << 50}")
    for command in ("toggle", "suspend"):
        message = world.ckptscope(command, "--pid", target.pid, status=1).stderr
        assert "takes 1024.0 TiB of host memory" in message
    assert actions(world, target) == ["lock", "unlock"] * 2
    toggle = [UTILITY, "--toggle", "--pid", target.pid]
    assert "CKPTSCOPE_FORCE=1" in world.run(toggle).stderr
    world.run(toggle, env={"CKPTSCOPE_FORCE": "1"}, check=True)
    assert states(target) == ["checkpointed"]


@pytest.mark.parametrize(
    ("files", "swap", "room"),
    [
        (V2, 0, 400),
        (V1, 0, 400),
        (V2 | {"memory.max": "max"}, 0, None),
        (V2 | {"memory.swap.max": 0}, 500, 400),
        (V2 | {"memory.swap.max": "max"}, 500, 900),
        (V1 | {"memory.memsw.limit_in_bytes": 1100}, 500, 500),
    ],
)
def test_room_in_a_cgroup(tmp_path, files, swap, room):
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    assert cgroups.memory_room(tmp_path, swap) == room


def test_every_ancestor_of_the_targets_cgroup_counts(monkeypatch):
    monkeypatch.setattr(procfs, "read", lambda _: "4:memory:/a\n3:cpu:/b\n0::/c/d\n0::/../e\n")
    found = [folder.removeprefix(cgroups.MOUNT) for folder in cgroups.folders(1, "memory")]
    assert found == ["/memory/a", "/memory", "/c/d", "/c", ""]


@pytest.fixture
def judge(monkeypatch):
    """Checks processes of 200 MiB each against a limit that they share."""

    def check(targets, room=150 * MIB, **options):
        monkeypatch.setattr(hostroom, "rooms", lambda _: {"cgroup /pod": room})
        gpus = [nvml.Gpu(0, GPU0, "", 0, {target.pid: 200 * MIB for target in targets}, None)]
        return hostroom.check([Client(target.pid) for target in targets], gpus, **options)

    return check


def with_shim(world, **settings):
    """A locked process whose shim was set up by variables, which nobody has checked."""
    env = {f"CKPTSCOPE_{name.upper()}": str(value) for name, value in settings.items()}
    preloads = f"{preload.library()} {world.env['LD_PRELOAD']}"
    target = world.start(mib=1, env={"LD_PRELOAD": preloads, "CKPTSCOPE_FAST": "1", **env})
    Process(target.pid).lock()
    return target


def test_members_and_other_checkpoints_share_a_limit(world, judge):
    one, other = world.start(mib=1), world.start(mib=1)
    taken = judge([one], 300 * MIB)
    with pytest.raises(NoRoom, match=r"420\.0 MiB .* cgroup /pod has 300\.0 MiB left"):
        judge([one, other], 300 * MIB)
    with pytest.raises(NoRoom, match=r"210\.0 MiB promised to other checkpoints"):
        judge([other], 300 * MIB, claimed=taken)


def test_a_checkpoint_claims_its_host_memory_while_it_lasts(world):
    world.set("capacity", 1 << 30)
    target = world.start(mib=4)
    world.faults("hold-checkpoint")
    client = world.popen([*CKPTSCOPE, "suspend", "--pid", target.pid])
    world.holding()
    with ledger.claims() as claimed:
        assert claimed[hostroom.MACHINE] // MIB == 18
    world.faults()
    assert client.wait(30) == 0
    with ledger.claims() as claimed:
        assert not claimed


def test_a_prepared_buffer_is_not_counted_twice(world, judge):
    """Its pages are lazily freed, so the kernel reports them as available already."""
    target = world.start("run", mib=1)
    Process(target.pid).prepare(96 * MIB)
    assert procfs.numbers(f"/proc/{target.pid}/smaps_rollup")["LazyFree"] > 0
    with pytest.raises(NoRoom):
        judge([target])


def test_skipped_zeros_make_the_size_unknown(world, judge):
    assert not judge([with_shim(world, skip_zeros=1)])
    with pytest.raises(NoRoom):
        judge([with_shim(world, skip_zeros=1, fast=0)])


@pytest.mark.parametrize("reserve", [True, False], ids=["the shim reserves", "we only look"])
def test_a_spill_counts_only_if_it_can_be_made(world, judge, disk, reserve):
    spilling = with_shim(world, spill=disk, max_ram=64 * MIB)
    assert judge([spilling], reserve=reserve)["cgroup /pod"] == 64 * MIB
    limited = with_shim(world, spill=disk, max_ram=64 * MIB)
    resource.prlimit(limited.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    others = (
        with_shim(world, spill=at, max_ram=64 * MIB) for at in ("/dev/shm", "/proc", disk / "no")
    )
    for target in (limited, *others):
        with pytest.raises(NoRoom, match=f"{target.pid} cannot spill"):
            judge([target], reserve=reserve)


def test_two_members_do_not_count_on_the_same_disk_space(world, judge, disk, monkeypatch):
    """This is for a shim that cannot reserve. The guard's tests have one that can."""
    targets = [with_shim(world, spill=disk, max_ram=64 * MIB) for _ in range(2)]
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=300, f_frsize=MIB))
    judge(targets[:1])
    with pytest.raises(NoRoom, match=f"{targets[1].pid} cannot spill: the disk"):
        judge(targets)
