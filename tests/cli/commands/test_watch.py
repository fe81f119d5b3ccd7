import json

import pytest

from ckptscope.checkpoint.host.outside_view import OutsideView, largest_new_mapping
from support.standin import MIB


@pytest.mark.parametrize(("under", "bounds"), [([], "estimate"), (["run"], "shim")])
def test_a_checkpoint_trades_the_devices_for_a_staging_mapping(world, under, bounds):
    target = world.start(*under, mib=16)
    world.set("used", f"{target.pid} {20 * MIB}")
    found = json.loads(world.ckptscope("watch", "--pid", target.pid, "--json").stdout)
    phases = {each["phase"]: each for each in found["phases"]}
    assert list(phases) == ["running", "lock", "checkpoint", "restore", "unlock"]
    assert [each["nvidia_descriptors"] for each in phases.values()] == [2, 2, 0, 2, 2]
    assert phases["checkpoint"]["anonymous_bytes"] > phases["lock"]["anonymous_bytes"] + 19 * MIB
    assert (phases["running"]["in_nvml"], phases["running"]["gpu_bytes"]) == (True, 20 * MIB)
    assert found["staging"]["bounds"] == bounds and 20 * MIB < found["staging"]["bytes"] < 21 * MIB
    assert target.intact()


def test_the_table_and_a_failed_checkpoint_both_leave_it_running(world):
    target = world.start(mib=1)
    world.faults("no-nvml")
    shown = world.ckptscope("watch", "--pid", target.pid).stdout
    assert "after checkpoint" in shown and "no NVML" in shown and "staging mapping was 0x" in shown
    world.faults("fail-checkpoint")
    world.ckptscope("watch", "--pid", target.pid, status=1)
    assert target.intact()
    world.ckptscope("lock", "--pid", target.pid)
    assert "must be running" in world.ckptscope("watch", "--pid", target.pid, status=1).stderr


def test_a_new_mapping_is_told_from_the_neighbours_it_merged_with():
    def seen(*spans):
        return OutsideView([], list(spans), {}, 0, [], None, None)

    assert largest_new_mapping(seen((0, 90), (95, 99)), seen((0, 99), (200, 202))) == (90, 95)
    assert largest_new_mapping(seen((0, 90)), seen((10, 20))) is None
