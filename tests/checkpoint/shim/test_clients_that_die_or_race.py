"""Settings and recordings that a client borrowed are put back, whatever becomes of it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from support.standin import CKPTSCOPE, TARGET, Target, wait_for


def status(world, pid, *options):
    return json.loads(world.ckptscope("status", "--pid", pid, "--json", *options).stdout)


def start_tracing(world, pid, output):
    tracer = world.popen([*CKPTSCOPE, "trace", "-p", pid, "-o", output], stderr=subprocess.PIPE)
    assert "Recording process" in tracer.stderr.readline()
    return tracer


def test_a_killed_trace_ends_its_recording(world, tmp_path):
    target = world.start("run", mib=1)
    tracer = start_tracing(world, target.pid, tmp_path / "t.ckpt")
    folder = status(world, target.pid)["recording"]
    assert f"recorded into {folder}" in world.ckptscope("status", "-p", target.pid).stdout
    os.killpg(tracer.pid, signal.SIGKILL)
    wait_for(lambda: not channel.ask(target.pid).record_folder)
    assert status(world, target.pid)["recording"] is None
    world.ckptscope("import", folder, "-o", tmp_path / "t.ckpt")


def test_a_recording_that_nobody_will_collect_is_ended_by_the_next_trace(world, tmp_path):
    target = world.start("run", mib=1)
    tracer = start_tracing(world, target.pid, tmp_path / "t.ckpt")
    for pid in (*procfs.descendants(tracer.pid), tracer.pid):  # as when its container is killed
        os.kill(pid, signal.SIGKILL)
    tracer.wait()
    assert Path(status(world, target.pid)["recording"]).parent == tmp_path
    tracer = start_tracing(world, target.pid, tmp_path / "next.ckpt")
    tracer.send_signal(signal.SIGINT)
    assert tracer.wait(30) == 0 and status(world, target.pid)["recording"] is None


def test_a_killed_cycle_puts_the_accelerator_back(world, tmp_path):
    target = world.start("run", "--keep", mib=4)
    world.faults("hold-restore", pid=target.pid)
    cycling = world.popen([*CKPTSCOPE, "cycle", "-p", target.pid], {"TMPDIR": str(tmp_path)})
    world.holding()
    os.killpg(cycling.pid, signal.SIGKILL)
    during = status(world, target.pid)
    assert during["busy"] and during["shim"] and during["state"] in ("restoring", "busy")
    world.faults(pid=target.pid)
    wait_for(lambda: not channel.ask(target.pid).record_folder)
    shim = channel.ask(target.pid)
    assert shim.fast and shim.keep


@pytest.mark.skipif(os.geteuid() != 0, reason="attaching needs ptrace")
def test_boosts_at_once_leave_the_target_alive(world):
    for _ in range(2):
        target = world.start(mib=1)
        boosts = [world.popen([*CKPTSCOPE, "boost", "--pid", target.pid]) for _ in range(3)]
        assert [boost.wait(60) for boost in boosts] == [0, 0, 0]
        assert channel.ask(target.pid).fast and target.intact()


def test_status_of_a_tree_shows_each_member_and_its_guard(world):
    launcher = world.popen(
        [*CKPTSCOPE, "run", "--", "sh", "-c", 'exec 3<&0; "$@" <&3 & "$@"; wait', "sh", *TARGET, 4]
    )
    first, second = sorted(Target(launcher).pid for _ in range(2))
    world.ckptscope("suspend", "--pid", first)
    rows = {row["pid"]: row for row in status(world, launcher.pid, "--tree")}
    assert (rows[first]["state"], rows[second]["state"]) == ("checkpointed", "running")
    assert rows[first]["guard"]["on"] and rows[first]["guard"]["needs"]
    assert not rows[second]["guard"]["needs"]
    shown = world.ckptscope("status", "--pid", launcher.pid, "--tree").stdout
    assert shown.count("cannot fit is on") == 2 and shown.count("A restore needs") == 1
