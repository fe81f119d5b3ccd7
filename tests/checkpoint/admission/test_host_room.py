"""A checkpoint that would bring the OOM killer is refused."""

import pytest

from ckptscope.checkpoint.host import cgroups, procfs
from support.operating import UTILITY, actions, states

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
