"""An error's class and its code agree, and the manual lists every code."""

import re
import resource
from importlib import import_module

import pytest

import ckptscope
from ckptscope.checkpoint.host import procfs
from support.direct import Program
from support.standin import MIB, ROOT

GENERAL = {"error", "refused", "unreachable", "driver", "criu"}  # a more exact kind overrides these


def classes(base=ckptscope.Error):
    for folder in ("checkpoint", "snapshots", "store"):
        if (ROOT / folder / "errors.py").exists():
            import_module(f"ckptscope.{folder}.errors")
    return {base}.union(*map(classes, base.__subclasses__()))


def test_one_class_has_each_code_and_all_below_it_keep_that_code():
    owners = [kind for kind in classes() if "code" in vars(kind)]
    assert len({kind.code for kind in owners}) == len(owners)
    for owner in owners:
        assert owner.code in GENERAL or {kind.code for kind in classes(owner)} == {owner.code}


def test_the_manual_lists_every_code():
    table = (ROOT / "docs/operating.md").read_text().partition("| Code |")[2].partition("\n\n")[0]
    assert {kind.code for kind in classes()} <= {*re.findall(r"`(\w+)`", table)}


@pytest.mark.parametrize("keep_context", [False, True])
def test_short_host_memory_on_the_direct_path_is_no_room(world, no_real_gpu, keep_context):
    program = Program(world)
    program("allocate(128, 'random')")
    limit = procfs.memory_bytes(program.pid, "VmSize") + 64 * MIB
    resource.prlimit(program.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    with pytest.raises(ckptscope.NoRoom, match="host memory") as caught:
        ckptscope.Job([program.pid]).suspend(keep_context=keep_context)
    assert caught.value.code == "no_room" and ckptscope.Process(program.pid).state() == "running"
