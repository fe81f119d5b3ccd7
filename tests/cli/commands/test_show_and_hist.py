import json
import os
import pty
import subprocess
import sys
from collections import Counter

import pytest

from ckptscope.analysis.calls import calls
from ckptscope.analysis.histograms import histogram
from ckptscope.checkpoint.driver.protocol import REPLY, Op, command
from ckptscope.cli._main import main
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Record, Tag


@pytest.fixture
def hist(real, capsys):
    def run(*options):
        assert main(["hist", str(real / "small"), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def show(real, capsys):
    def run(*options, capture="small"):
        assert main(["show", str(real / capture), "--json", *options]) == 0
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run


def test_ioctls_by_phase(hist):
    counts = Counter()
    for bar in hist("--by", "escape"):
        assert list(bar) == ["phase", "name", "count", "total_ns"]
        assert bar["name"].startswith(("NV_ESC_", "UVM_"))
        counts[bar["phase"]] += bar["count"]
    assert counts == {"checkpoint": 188, "restore": 470, "running": 474}


@pytest.mark.parametrize(("by", "escape"), [("class", "ALLOC"), ("control", "CONTROL")])
def test_controls_and_classes_add_up_to_their_escape(hist, by, escape):
    whole = [bar for bar in hist("--by", "escape") if bar["name"] == f"NV_ESC_RM_{escape}"]
    parts = hist("--by", by)
    for key in ("count", "total_ns"):
        assert sum(bar[key] for bar in parts) == sum(bar[key] for bar in whole) > 0
    assert not [bar for bar in parts if "unknown" in bar["name"]]


def test_hist_from_rows_equals_show_from_bytes(hist, show, real):
    times = Counter()
    for call in show():
        if call["call"] == "ioctl":
            times[call["phase"], call["name"]] += call["duration_ns"]
    assert times == {(bar["phase"], bar["name"]): bar["total_ns"] for bar in hist()}
    assert histogram(CaptureFile(real / "small")).to_dict("records") == hist()


@pytest.mark.parametrize("capture", ["small", "8gib"])
def test_only_controls_without_a_public_definition_are_undecoded(show, capture):
    left = sorted(call["name"] for call in show("--undecoded", capture=capture))
    numbers = ["20808159", "20808162", "20809038", "20810108"]
    assert left == [f"control 0x{number} (no public definition)" for number in numbers]


def test_values_that_the_recording_is_known_to_hold(show):
    (name,) = show("--name", "*GPU_GET_NAME_STRING")[:1]
    assert name["params"]["gpuNameString"] == {"ascii": "NVIDIA H200"}
    assert name["changed"] == {"params.gpuNameString.ascii": ""}
    assert name["status"] == "NV_OK"
    uuid = show("--name", "uvm_register_gpu")[0]["args"]["gpu_uuid"]["uuid"]
    assert uuid == show("--name", "*GET_GID_INFO")[0]["params"]["data"]
    assert show("--name", "NV_ESC_RM_FREE")[0]["params"] is None
    memory = show("--name", "NV01_MEMORY_LOCAL_USER", "--phase", "restore", capture="8gib")
    assert [call["params"]["size"] for call in memory].count(1 << 30) == 8


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--phase lock,checkpoint", lambda c: c["phase"] in ("lock", "checkpoint")),
        ("--name mmap --name write", lambda c: c["call"] in ("mmap", "write")),
        ("--name NV_ESC_RM_ALLOC", lambda c: c.get("escape") == "NV_ESC_RM_ALLOC"),
        (
            "--status nv_ok --min-duration 1.5ms",
            lambda c: c.get("status") == "NV_OK" and c["duration_ns"] >= 1.5e6,
        ),
    ],
)
def test_a_filter_picks_lines_and_changes_none(show, options, wanted):
    assert show(*options.split()) == list(filter(wanted, show())) != []


def test_failed_means_a_bad_status_or_a_bad_result(tmp_path, show):
    with writer.create(tmp_path / "c", {}) as capture:
        for tid, (ret, status) in enumerate([(0, 0), (0, 0x51), (-1, 0)]):
            parts = {Tag.ARG_OUT: bytes(12) + status.to_bytes(4, "little")}
            free = {"path": "/dev/nvidiactl", "request": 0xC0104629, "parts": parts}
            capture.add(Record(Kind.IOCTL, tid=tid, ret=ret, **free))
    for status, tids in (("failed", [1, 2]), ("NV_ERR_NO_MEMORY", [1]), ("NV_OK", [0])):
        assert [c["tid"] for c in show("--status", status, capture=tmp_path / "c")] == tids


def test_a_toggle_is_named_by_a_reply_many_blocks_later(tmp_path):
    with writer.create(tmp_path / "c", {}) as capture:
        capture.add(Record(Kind.READ, ret=2064, parts={Tag.DATA: command(Op.TOGGLE)}))
        for time in range(1, 1000):
            capture.add(Record(Kind.MUNMAP, start_ns=time, end_ns=time))
        capture.add(
            Record(
                Kind.WRITE, start_ns=1000, end_ns=1000, ret=8, parts={Tag.DATA: REPLY.pack(0, 2)}
            )
        )
        capture.add(Record(Kind.MUNMAP, start_ns=1001, end_ns=1001))
    phases = [call.phase for call in calls(CaptureFile(tmp_path / "c"))]
    assert phases == ["checkpoint"] * 1001 + ["running"]


def test_a_lost_argument_is_not_counted_as_class_zero(tmp_path):
    with writer.create(tmp_path / "c", {}) as capture:
        capture.add(Record(Kind.IOCTL, Flag.UNREADABLE, path="/dev/nvidiactl", request=0xC030462B))
    assert list(histogram(CaptureFile(tmp_path / "c"))["name"]) == ["NV_ESC_RM_ALLOC"]
    assert histogram(CaptureFile(tmp_path / "c"), "class").empty


@pytest.mark.parametrize("name", ["hist", "show"])
def test_a_cut_capture_and_a_near_table_are_announced(real, tmp_path, capsys, name):
    whole = (real / "small").read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    assert main([name, str(tmp_path / "cut")]) == 0
    out, err = capsys.readouterr()
    assert "NV01_DEVICE_0" in out and "\x1b" not in out
    assert err.count("was cut short") == 1 and "using the nearest, 580.142" in err


def test_wrong_filters(real, capsys):
    assert main(["show", str(real / "small"), "--status", "fine"]) == 2
    assert main(["show", str(real / "small"), "--name", "nothing"]) == 0
    assert "No call matches" in capsys.readouterr().err
    assert main(["show", str(real / "small"), "--min-duration", "5"]) == 2


def test_a_closed_pipe_is_quiet(real):
    show = [sys.executable, "-m", "ckptscope", "show", real / "small"]
    with subprocess.Popen(show, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert b"NV_ESC_SYS_PARAMS" in child.stdout.readline()
        child.stdout.close()
        assert len(child.stderr.readlines()) == 1  # the notice about the table
    assert child.returncode == 0


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(real, no_color, coloured):
    ours, theirs = pty.openpty()
    show = [sys.executable, "-m", "ckptscope", "show", real / "small", "--name", "lock"]
    subprocess.run(show, stdout=theirs, env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"})
    os.close(theirs)
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured
    os.close(ours)
