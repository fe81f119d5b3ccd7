import json
import signal
import struct
import subprocess

import pytest

from ckptscope.checkpoint.driver.pipe import Connection
from ckptscope.checkpoint.driver.protocol import Action, Op, command
from support.records import direct_order, rank_cycle, timed_capture
from support.standin import CKPTSCOPE, DATA, MIB

OURS = bytes.fromhex("00112233445566778899aabbccddeeff")


@pytest.fixture
def record(world, tmp_path):
    def recorded(*messages):
        target = world.start("trace", "-o", capture := tmp_path / "recorded.ckpt", mib=2)
        with Connection(target.pid) as connection:
            for message in messages:
                connection.ask(message)
        target.finish()
        return capture

    return recorded


def actions(world, pid):
    """Action, timeout and number of pairs, as they reached the driver."""
    heads = (struct.unpack_from("<4I", message) for message in world.commands(pid))
    return [head[1:] for head in heads if head[0] == Op.ACTION]


def test_the_commands_go_out_again_and_extra_calls_are_reported(world, record):
    capture = record(
        command(Op.ACTION, Action.UNLOCK),
        command(Op.ACTION, Action.LOCK, 4321),
        command(Op.ACTION, Action.CHECKPOINT),
        command(Op.ACTION, Action.RESTORE, 0, [(OURS, OURS)]),
        command(Op.ACTION, Action.UNLOCK),
    )
    target = world.start("run", mib=2)
    target.ask("allocate(1 << 20)")
    done = world.ckptscope("replay", capture, "--pid", target.pid, "--json")
    assert actions(world, target.pid) == [(0, 4321, 0), (1, 0, 0), (2, 0, 1), (3, 0, 0)]
    assert "left out" in done.stderr and target.intact()
    found = json.loads(done.stdout)
    assert {(c["phase"], c["name"], c["replayed"] - c["recorded"]) for c in found["calls"]} == {
        ("checkpoint", "NV_ESC_RM_FREE", 1),
        ("checkpoint", "UVM_FREE", 1),
        ("restore", "NV01_MEMORY_LOCAL_USER", 1),
    }
    then, now = (found["phases"][1][side] for side in ("recorded", "replayed"))
    assert (then["mode"], now["mode"], now["bytes"] - then["bytes"]) == ("stock", "fast", 1 << 20)
    assert then["share_of_link"] is None and now["share_of_link"] > 0


def test_the_direct_paths_bytes_count_and_what_it_alone_does_is_named(world, tmp_path):
    capture = timed_capture(tmp_path / "c", direct_order(1, 1, state=0), rank_cycle(1, 10, 20))
    target = world.start("run", "--direct", mib=16)
    done = world.ckptscope("replay", capture, "--pid", target.pid, "--json")
    assert all(
        each["replayed"]["bytes"] > 20 * MIB for each in json.loads(done.stdout)["phases"][1:3]
    )
    assert "copying ahead are not replayed" in done.stderr and "as failed" not in done.stderr


def test_a_recording_that_ends_checkpointed_leaves_the_process_running(world, record):
    capture, target = record(command(Op.TOGGLE)), world.start("run", mib=2)
    done = world.ckptscope("replay", capture, "--pid", target.pid)
    assert [action for action, *_ in actions(world, target.pid)] == [0, 1, 2, 3]
    assert "ends checkpointed" in done.stderr and "as often as in the recording" in done.stdout
    assert target.intact()


def test_ctrl_c_and_a_failure_both_leave_the_process_running(world, tmp_path):
    world.ckptscope("import", DATA / "small.jsonl.xz", "-o", capture := tmp_path / "real.ckpt")
    target = world.start("run", mib=8)
    world.faults("hold-checkpoint")
    replay = [*CKPTSCOPE, "replay", capture, "--pid", target.pid]
    replaying = world.popen(replay, stderr=subprocess.DEVNULL)
    world.holding()
    replaying.send_signal(signal.SIGINT)
    world.faults()
    assert replaying.wait() == 130 and target.intact()
    world.faults("fail-checkpoint")
    assert world.run(replay).returncode == 1 and target.intact()


def test_a_capture_with_no_commands_is_refused(world, record):
    assert "holds no lock" in world.ckptscope("replay", record(), "--pid", 1, status=1).stderr
