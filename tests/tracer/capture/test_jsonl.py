import gzip
import json
import lzma
import random
from pathlib import Path

import pytest

from ckptscope.cli._main import main
from ckptscope.errors import Error
from ckptscope.tracer.capture import lines, sorter, writer
from ckptscope.tracer.capture.jsonl import export_jsonl, import_jsonl
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Record, Tag

DATA = Path(__file__).parents[2] / "data"
HEADER = '{"call":"header","format":2,"driver":"580.142"}\n'
READ = '{"call":"read","start_ns":5,"end_ns":6,"tid":1,"fd":4,"path":"p","ret":1,"data":"af"}\n'


@pytest.fixture
def imported(tmp_path):
    def run(content):
        source = tmp_path / "input"
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        import_jsonl(source, tmp_path / "out.ckpt")
        return CaptureFile(tmp_path / "out.ckpt")

    return run


@pytest.mark.parametrize("name", ["small.jsonl.xz", "8gib.jsonl.xz"])
def test_real_recordings_round_trip(imported, name):
    packed = (DATA / name).read_bytes()
    original = list(map(json.loads, lzma.decompress(packed).splitlines()))
    original[0]["format"] = 2
    assert list(map(json.loads, export_jsonl(imported(packed)))) == original


def test_our_own_captures_round_trip(imported, tmp_path):
    meta = {"driver": "590.48.01", "command": ["a", "é"], "clean": False, "future": {"x": 1.5}}
    parts = {Tag.ARG_IN: b"a", Tag.POINTED_IN | 8 << 8: b"b", Tag.POINTED_OUT: b"", 99: b"c"}
    records = [
        Record(Kind.IOCTL, Flag.UNFINISHED, 7, 8, 1, 2, path="/\udcff", request=34, parts=parts),
        Record(Kind.MMAP, Flag.STAGING, 7, 8, 3, 4, ret=-1, errno=12, map_flags=0x22),
        Record(Kind.COPY, Flag.TO_STAGING, 7, 8, 5, 6, ret=4, addr=1 << 63, length=9, offset=3),
        Record(77, start_ns=7, end_ns=7, parts={Tag.DATA: b"d"}),
    ]
    with writer.create(tmp_path / "own.ckpt", meta) as capture:
        for record in records:
            capture.add(record)
    again = imported("".join(export_jsonl(CaptureFile(tmp_path / "own.ckpt"))))
    assert (again.meta, list(again.records())) == (meta, records)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode("utf-8-sig")),
        lambda text: lzma.compress(text.encode()),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n \r\n"),
        lambda text: text.replace("af", "AF").rstrip(),
    ],
)
def test_however_it_was_saved(imported, save):
    assert "".join(export_jsonl(imported(save(HEADER + READ)))) == HEADER + READ


def test_numbers_that_c_prints_either_way(imported):
    times = {"start_ns": 1, "end_ns": 2}
    failed_map = {"call": "mmap", **times, "length": 1, "ret": (1 << 64) - 1}
    widened = {"call": "ioctl", **times, "path": "p", "request": 0xFFFFFFFFC020462A}
    first, second = imported(f"{json.dumps(failed_map)}\n{json.dumps(widened)}").records()
    assert (first.ret, second.request) == (-1, 0xC020462A)


def test_disorder_is_sorted_even_past_what_memory_holds(imported, monkeypatch):
    monkeypatch.setattr(sorter, "CHUNK_BYTES", 20_000)
    starts = [*range(100), *random.Random(1).choices(range(100), k=400)]
    calls = [
        {**json.loads(READ), "start_ns": s, "end_ns": 999, "tid": i} for i, s in enumerate(starts)
    ]
    rows = imported("\n".join(map(json.dumps, calls))).rows()
    assert rows[["start_ns", "tid"]].tolist() == sorted((s, i) for i, s in enumerate(starts))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (READ[:30], "is not JSON"),
        ("1", "is not a JSON object"),
        ("[", "begins a JSON array"),
        ('{"call":"phase","name":"","start_ns":1,"end_ns":2}', 'empty "name"'),
        pytest.param('{"a":' * 100_000, "is nested too deeply", id="deep"),
        pytest.param('{"a":[' + "0," * 600_000 + "0]}", "has more than 500000 values", id="wide"),
        (READ.replace("read", "open"), "has 'open' for \"call\""),
        (READ.replace('"af"', '"a"'), "takes bytes in hex"),
        (READ.replace(":5", ":5.5"), "takes a whole number"),
        (READ.replace(":5", ":7"), "before its"),
        (READ.replace(":5", ":NaN"), "JSON does not allow"),
        (READ.replace("end_ns", "end"), 'has no "end_ns"'),
        (READ.replace('"fd"', '"tid"'), "same key twice"),
        ('{"call":"header","format":3}', "has format 3"),
        ('{"call":"header","format":2,"driver":580.1}', 'wrong kind of value for "driver"'),
        ('{"call":"header","format":2,"driver":"590"}', "another driver"),
    ],
)
def test_a_bad_line_is_named_and_the_output_kept(imported, tmp_path, line, problem):
    (tmp_path / "out.ckpt").write_text("precious")
    with pytest.raises(Error, match=f"line 3 .*{problem}"):
        imported(HEADER + "\n" + line)
    assert (tmp_path / "out.ckpt").read_text() == "precious"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n", "it is empty"),
        (b"CKPTSCOP\1\0\0\0", "already a capture"),
        (lzma.compress(READ.encode())[:-9], "cut short"),
        (gzip.compress(b" " * (lines.MAX_LINE + 1), 1), "line 1 is longer than 32 MiB"),
    ],
    ids=["empty", "capture", "cut", "long"],
)
def test_a_bad_file_is_refused(imported, content, problem):
    with pytest.raises(Error, match=problem):
        imported(content)


def test_the_command_names_ignored_keys_and_spares_its_input(tmp_path, capsys):
    source = tmp_path / "calls.jsonl"
    source.write_text(READ.replace('"fd"', '"fb"'))
    assert main(["import", str(source), "-o", str(tmp_path / "out")]) == 0
    assert "Ignored unknown keys: 'fb'" in capsys.readouterr().err
    assert main(["import", str(source), "-o", str(source)]) == 1
    assert "also the input" in capsys.readouterr().err
