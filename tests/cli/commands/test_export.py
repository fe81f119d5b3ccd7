import csv
import json
import os
import shutil
import struct
import subprocess
import sys
import uuid
from pathlib import Path

import pandas as pd
import pytest

import ckptscope
from ckptscope.analysis.calls import calls
from ckptscope.checkpoint.driver.protocol import Action, Op, command
from ckptscope.checkpoint.host import procfs
from ckptscope.decoders.render import trimmed
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind, Record
from support.recorded import record
from support.records import asked, capture_of, escape, made
from support.standin import CKPTSCOPE, DATA, wait_for

BUNDLED_UUID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")


@pytest.fixture
def exported(run, tmp_path):
    def export(capture, format, *options):
        run("export", capture, "--format", format, "-o", tmp_path / format, *options)
        return tmp_path / format

    return export


@pytest.fixture
def scrubbed(exported, run, tmp_path):
    """The raw bytes and the text of a scrubbed export, and the capture that it imports as."""

    def scrub(capture):
        lines = exported(capture, "jsonl", "--scrub")
        run("import", lines, "-o", tmp_path / "back")
        parts = (
            data for r in CaptureFile(tmp_path / "back").records() for data in r.parts.values()
        )
        return b"".join(parts) + lines.read_bytes(), ckptscope.open(tmp_path / "back")

    return scrub


def test_csv_parquet_and_dataframes_are_one_table(real, exported, run):
    capture = ckptscope.open(real / "small")
    parquet = pd.read_parquet(exported(real / "small", "parquet"))
    with exported(real / "small", "csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(parquet) == list(capture.calls) == list(rows[0])
    for column in ("name", "phase", "start_ns", "ret"):
        assert parquet[column].tolist() == capture.calls[column].tolist()
        assert [row[column] for row in rows] == list(map(str, capture.calls[column]))
    assert [json.loads(row["params"] or "null") for row in rows] == capture.calls["params"].tolist()

    ioctls = capture.calls[capture.calls["call"] == "ioctl"]
    by_hand = ioctls.groupby(["phase", "name"])["duration_ns"].sum().to_dict()
    assert capture.hist().set_index(["phase", "name"])["total_ns"].to_dict() == by_hand
    objects = run("objects", real / "small", "--all", "--json")
    assert capture.objects["class"].tolist() == [one["class"] for one in objects]
    assert capture.objects["freed_ns"].max() == max(one["freed_ns"] or 0 for one in objects)
    assert "nearest" in capture.warnings[0]


def test_jsonl_round_trips(real, exported, run, tmp_path):
    run("import", exported(real / "small", "jsonl"), "-o", tmp_path / "back")
    assert list(CaptureFile(tmp_path / "back").records()) == list(
        CaptureFile(real / "small").records()
    )


def test_perfetto_has_each_call_inside_its_phase(real, exported):
    events = json.loads(exported(real / "small", "perfetto").read_text())["traceEvents"]
    phases = {event["name"]: event for event in events if event.get("cat") == "phase"}
    ioctls = [event for event in events if event.get("cat") == "ioctl"]
    assert len(ioctls) == ckptscope.open(real / "small").hist()["count"].sum()
    restore = phases["restore"]
    inside = [e for e in ioctls if restore["ts"] <= e["ts"] <= restore["ts"] + restore["dur"]]
    assert len(inside) > 400 and inside == [e for e in ioctls if e["args"]["phase"] == "restore"]


def test_an_empty_capture_gives_empty_tables(tmp_path, exported):
    capture = ckptscope.open(capture_of(tmp_path / "c", []).path)
    assert capture.calls.empty and capture.objects.empty and capture.phases.empty
    assert list(pd.read_parquet(exported(tmp_path / "c", "parquet"))) == list(capture.calls)
    assert json.loads(exported(tmp_path / "c", "perfetto").read_text())["traceEvents"] == []


def test_text_stays_text(tmp_path, exported):
    paths = ["=1+1", " @x", "-2", "a\r\nb\x1b", "\udcff"]
    capture_of(tmp_path / "c", [Record(Kind.MMAP, path=path, ret=-1) for path in paths])
    with exported(tmp_path / "c", "csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == ["'=1+1", "' @x", "'-2", "a\\r\\nb\\x1b", "\\udcff"]
    assert rows[0]["ret"] == "-1"
    assert pd.read_parquet(exported(tmp_path / "c", "parquet"))["path"].tolist()[:4] == paths[:4]


def test_the_input_is_never_overwritten_and_the_format_must_be_known(real, run, tmp_path):
    run("export", real / "small", "--format", "csv", "-o", real / "small", status=1)
    run("export", real / "small", "-o", tmp_path / "calls.txt", status=2)
    run("export", real / "small", "-o", tmp_path / "calls.csv")
    assert (tmp_path / "calls.csv").read_text().count("\n") == 1 + 1386


def test_scrubbing_a_real_capture_removes_the_uuid_and_keeps_its_meaning(real, scrubbed):
    raw = b"".join(data for r in CaptureFile(real / "small").records() for data in r.parts.values())
    assert BUNDLED_UUID.bytes in raw
    everything, after = scrubbed(real / "small")
    assert BUNDLED_UUID.bytes not in everything and str(BUNDLED_UUID).encode() not in everything
    before = ckptscope.open(real / "small")
    columns = ["name", "phase", "status", "bytes", "duration_ns", "undecoded"]
    assert after.calls[columns].equals(before.calls[columns])
    assert after.objects.equals(before.objects)
    registered = after.calls[after.calls["name"] == "UVM_REGISTER_GPU"]["args"]
    assert {args["gpu_uuid"]["uuid"] for args in registered} == {str(uuid.UUID(int=1))}


def test_scrubbing_reaches_pipes_text_uuids_padding_and_unknown_bytes(tmp_path, scrubbed):
    old, new, as_text = (uuid.UUID(f"{n}" * 8 + "0123456789abcdef12345678") for n in (1, 2, 3))
    moving = command(Op.ACTION, Action.RESTORE, pairs=[(old.bytes, new.bytes)])
    gid = struct.pack("<3I256s", 0, 0, 41, f"GPU-{as_text}\0SECRET".encode())
    records = [
        escape(0x2A, struct.pack("<4IQII", 1, 2, number, 0, 8, len(params), 0), params)
        for number, params in {0x2080014A: gid, 0x20808159: b"SECRET", 0x202: b"SECRET"}.items()
    ]
    records += [
        asked(None, data=moving[:-6] + b"SECRET"),
        asked(None, data=b"SECRET"),
        made(1, 2, 3, 0x2080, old.bytes[:4], path="/home/SECRET/nvidiactl"),
        escape(0x2B, struct.pack("<4IQQ3I4s", 1, 2, 3, 0x41, 0, 0, 0, 0, 0, b"SECR")),
        Record(Kind.MMAP, path="/home/SECRET/weights", parts={77: b"SECRET"}),
    ]
    meta = {"about": "SECRET", "mine": "SECRET", "gpu": f"H100 (GPU-{old})", "ended": "SECRET"}
    everything, after = scrubbed(capture_of(tmp_path / "c", records, **meta).path)
    assert b"SECR" not in everything
    for one in (old, new, as_text):
        assert one.bytes not in everything and str(one).encode() not in everything
    numbered = [str(uuid.UUID(int=n)) for n in (1, 2, 3)]
    assert after.calls["params"][0]["data"] == f"GPU-{numbered[0]}"
    assert after.calls["args"][3]["device_map"] == [{"old": numbered[1], "new": numbered[2]}]
    assert after.calls["name"].tolist() == ckptscope.open(tmp_path / "c").calls["name"].tolist()


def test_scrubbing_a_recording_removes_margins_commands_and_modules(world, scrubbed, exported):
    code = (
        "for number in 0x2080, 0xfeed: alloc(number, at(b'\\1\\0\\0\\0SECRET'))\n"
        "ioctl(34, at(bytes(24) + b'SECRET'), uvm=True); ioctl(999, at(b'SECRET'), uvm=True)\n"
        "control(0x201, at(os.fsencode(sys.executable).ljust(128)[:128]), 128)\n"
        "escape(211, struct.pack('IIP', 0x29, 16, at(struct.pack('4I', 1, 2, 3, 0))))"
    )
    capture, _ = record(world, code, "--stacks")
    everything, after = scrubbed(capture.path)
    everything += exported(capture.path, "perfetto", "--scrub").read_bytes()
    for private in ("SECRET", "libc.so", sys.executable[:20], str(world.folder)):
        assert private.encode() not in everything
    assert after.calls["name"].tolist() == ckptscope.open(capture.path).calls["name"].tolist()
    assert after.calls["params"][4] == {"subDeviceId": 1}
    assert after.calls["args"].iloc[-1]["hObjectOld"] == 3


def test_pandas_loads_only_when_a_capture_is_opened():
    code = "import sys, ckptscope; print('numpy' in sys.modules, ckptscope.open.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False open\n"


def test_a_capture_cut_short_still_says_so_after_a_round_trip(real, exported, run, tmp_path):
    whole = (real / "small").read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    run("import", exported(tmp_path / "cut", "jsonl"), "-o", tmp_path / "again")
    assert CaptureFile(tmp_path / "again").warnings == [
        "The recording was cut short: it comes from a file that was cut short."
    ]


def test_an_output_never_replaces_a_file_of_another_kind(real, run, tmp_path):
    other = Path(shutil.copy(real / "8gib", tmp_path / "a.ckpt"))
    run("report", "-o", other, real / "small", status=1)
    assert "it is a capture, not a web page" in run.errors
    for format in ("csv", "parquet", "jsonl", "perfetto"):
        run("export", real / "small", "--format", format, "-o", other, status=1)
        for _ in range(2):  # but its own kind, whatever its name
            run(
                "export",
                real / "small",
                "--phase",
                "lock",
                "--format",
                format,
                "-o",
                tmp_path / format,
            )
    assert other.read_bytes() == (real / "8gib").read_bytes()


def test_standard_output_is_appended_to(real, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as appended:
        command = [*CKPTSCOPE, "export", real / "small", "--format", "csv", "-o", "/dev/stdout"]
        subprocess.run(command, stdout=appended, check=True)
    assert log.read_text().startswith("earlier\ncall,phase,")


def test_a_signal_leaves_no_file_behind(tmp_path):
    command = [*CKPTSCOPE, "export", DATA / "stalled.ckpt", "--scrub", "-o", tmp_path / "c.csv"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as child:

        def writing():
            links = procfs.descriptors(child.pid).values()
            return sum(link.startswith(f"{tmp_path}/") for link in links) >= 2

        wait_for(writing)
        child.terminate()
    assert child.returncode and not os.listdir(tmp_path)


def test_calls_that_are_decoded_once_are_as_if_each_had_been():
    path = DATA / "stalled.ckpt"
    table = ckptscope.open(path).calls
    for row, call in zip(table.itertuples(), calls(CaptureFile(path)), strict=True):
        assert (row.name, row.phase, row.start_ns) == (call.name, call.phase, call.record.start_ns)
        assert row.args == (call.args and trimmed(call.args.plain(call.args.value)))
