"""`protocol`, against the stand-in driver and against one that speaks differently."""

import json
import sys

import pytest

from ckptscope.checkpoint.driver import protocol, verdicts
from ckptscope.cli.commands.protocol import _print_changes
from ckptscope.experiments.protocol import findings, forgetting
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind
from support import standin

CHANGED = [
    "-DOPCODES=OP_GET_STATE=11,OP_ACTION=7,OP_TOGGLE=4,OP_CONNECT=9,OP_HANDSHAKE=2",
    "-DCOMMAND_SIZE=3088",
    "-DATTACHED_IDS_SIZE=256",
]
UTILITY = """#!{python}
import ctypes, os, struct, sys, uuid
words = dict(zip(sys.argv[1:], sys.argv[2:]))
op = 1 if "--get-state" in words else 3 if "--toggle" in words else 2
action = ["lock", "checkpoint", "restore", "unlock"].index(words.get("--action", "lock"))
ids = words.get("--device-map", "").replace("GPU-", "").replace("=", " ").replace(",", " ").split()
message = struct.pack("<4I", op, action, int(words.get("--timeout", 0)), len(ids) // 2)
message += b"".join(uuid.UUID(each).bytes for each in ids)
import ckptscope.checkpoint.driver.pipe as pipe
with pipe.Connection(int(words["--pid"])) as connection:
    sys.exit(connection.ask(message.ljust(2064, bytes(1)))[0] != 0)
"""


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def known_protocol():
    return findings.load()["facts"]["protocol"]


def test_the_baseline_is_what_the_pipe_client_speaks():
    facts = known_protocol()
    assert {op: facts[f"opcode.{op.name.lower()}"] for op in protocol.Op} == {
        op: op.value for op in protocol.Op
    }
    assert [facts[f"action.{each.name.lower()}"] for each in protocol.Action] == [0, 1, 2, 3]
    assert facts["command.bytes"] == protocol.COMMAND_SIZE
    assert facts["connect.word"].to_bytes(facts["connect.bytes"], "little") == protocol.CONNECT
    offsets = ("opcode.offset", "action.offset", "timeout_ms.offset", "pairs.count_offset")
    assert [facts[name] for name in (*offsets, "pairs.offset")] == [0, 4, 8, 12, 16]


def test_the_baseline_follows_from_a_real_capture():
    real = CaptureFile(standin.ROOT / "notebooks/data/protocol/protocol.ckpt")
    assert findings.findings(real) == findings.load()
    assert forgetting.settings_left_out(real) == [
        "NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE",
        "NV83DE_CTRL_CMD_DEBUG_SET_EXCEPTION_MASK",
        "NVA06C_CTRL_CMD_SET_TIMESLICE",
    ]


def test_a_neighbours_wait_tells_of_preemption_only_beside_a_long_kernel():
    waits = [(0.0024, 0.5), (0.455, 0.5), (0.001, 0.01)]
    assert [forgetting.Wait(*each).was_preempted for each in waits] == [True, False, None]


def test_a_matching_driver_is_verified_and_remembered(world):
    target = world.start(mib=1)
    assert verdicts.speaks_protocol(target.pid) is None
    found = json.loads(world.ckptscope("protocol", "check", "--json").stdout)
    assert "protocol" not in {change["section"] for change in found["changes"]}
    assert found["forgotten"]["settings"] == [] and found["forgotten"]["after"]["long_kernel_s"] > 0
    assert found["fast_cycle"]["verified"] and found["fast_cycle"]["accelerated_bytes"] > 128 << 20
    assert verdicts.speaks_protocol(target.pid) is True
    world.faults("flip-a-bit")
    assert "THE DATA WAS WRONG" in world.ckptscope("protocol", "check", status=1).stdout
    assert verdicts.speaks_protocol(target.pid) is False


def test_a_changed_driver_shows_each_change_and_is_refused_the_pipe(world, tmp_path):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(world.ckptscope("protocol", "capture", "--json").stdout)
    world.env["LD_LIBRARY_PATH"] = str(standin.build(tmp_path, *CHANGED))
    shown = " ".join(world.ckptscope("protocol", "capture").stdout.split())
    checked = world.ckptscope("protocol", "check", "--baseline", baseline, "--json", status=1)
    found = json.loads(checked.stdout)
    changes = {
        change["name"]: (change["baseline"], change["found"])
        for change in found["changes"]
        if change["section"] != "copies"  # the shim cannot see this driver's phases
    }
    assert changes.pop("NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS") == (128, 256)
    assert "NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS 128 256" in shown
    assert changes == {
        "connect.word": (5, 9),
        "command.bytes": (2064, 3088),
        "opcode.handshake": (6, 2),
        "opcode.get_state": (1, 11),
        "opcode.action": (2, 7),
        "opcode.toggle": (3, 4),
        "pairs.room": (64, 96),
    }
    assert all(f"{name} {new} was {old}" in shown for name, (old, new) in changes.items())
    assert (found["use_pipe"], found["fast_cycle"]) == (False, None)
    # Its name says 580, which is trusted. Only the verdict sends this through the API.
    target = world.start(mib=1)
    assert verdicts.speaks_protocol(target.pid) is False
    assert world.ckptscope("state", "--pid", target.pid).stdout == "running\n"
    recorded = standin.ROOT / "notebooks/data/phases/cycle.ckpt"
    refused = world.ckptscope("replay", recorded, "--pid", target.pid, status=1)
    assert "not known to speak" in refused.stderr


def test_a_utility_shows_the_toggle_without_any_probing(world, tmp_path):
    (utility := tmp_path / "utility").write_text(UTILITY.format(python=sys.executable))
    utility.chmod(0o755)
    found = json.loads(
        world.ckptscope("protocol", "capture", "--utility", utility, "--json").stdout
    )
    assert found["client"] == "utility" and found["facts"]["protocol"] == known_protocol()
    utility.write_text("#!/usr/bin/python3\nfrom ckptscope.cli._main import main\n")
    refused = world.ckptscope("protocol", "capture", "--utility", utility, status=1)
    assert "own client" in refused.stderr


def test_a_failing_driver_gets_no_verdict(world, tmp_path):
    world.faults("fail-checkpoint")
    assert "failed in a checkpoint" in world.ckptscope("protocol", "check", status=1).stderr
    done = world.ckptscope("protocol", "check", "--baseline", __file__, status=1)
    assert "not a baseline" in done.stderr and not (tmp_path / "state").exists()


def test_facts_that_are_gone_count_among_those_compared(capsys):
    gone = [findings.Difference("calls", name, 1, 0) for name in ("a", "b")]
    _print_changes("calls", {"facts": {"calls": {"c": 1}}}, gone)
    assert "Calls per phase: 3 compared, 2 changed." in capsys.readouterr().out


def test_a_reply_that_is_not_recorded_yet_misleads_nobody(tmp_path):
    """The client has its answer before the shim records it, so a busy machine can lose the last."""
    real = CaptureFile(standin.ROOT / "notebooks/data/protocol/protocol.ckpt")
    last = real.meta["protocol"]["steps"][-1]
    records = [record for record in real.records() if record.start_ns <= last["end_ns"]]
    while records.pop().kind != Kind.WRITE:
        pass
    with writer.create(tmp_path / "c", real.meta) as cut:
        for record in records:
            cut.add(record)
    assert findings.findings(CaptureFile(tmp_path / "c"))["facts"]["protocol"] == known_protocol()


def test_libcuda_is_told_from_the_kernel_driver(world, tmp_path):
    world.set("version", "570.211.01")
    both = "libcuda 580.142 over kernel driver 570.211.01"
    assert both in world.ckptscope("protocol", "check").stdout
    (verdict,) = (tmp_path / "state").rglob("*.json")
    assert json.loads(verdict.read_text())["libcuda"] == "580.142"
    assert both in world.ckptscope("cycle", "--size", "4MiB", "-o", tmp_path / "c").stdout
    meta = CaptureFile(tmp_path / "c").meta
    assert (meta["libcuda"], meta["driver"]) == ("580.142", "570.211.01")
