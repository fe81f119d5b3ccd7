"""Seeded mutations of a real capture. FUZZ_ROUNDS and FUZZ_SEED make this a long run."""

import copy
import io
import json
import os
import random
import sys
from pathlib import Path

import pytest

import ckptscope
from ckptscope.analysis.calls import Filter, calls
from ckptscope.analysis.export.formats import FORMATS
from ckptscope.analysis.histograms import bars
from ckptscope.cli._main import main
from ckptscope.decoders.names import GROUPINGS
from ckptscope.decoders.render import Formatter
from ckptscope.decoders.stream import Decoder
from ckptscope.errors import Error
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture import frames, writer
from ckptscope.tracer.capture.jsonl import export_jsonl, import_jsonl
from ckptscope.tracer.capture.jsonl_records import from_record, to_record
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind, Tag

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
EDGES = [0, 1, 2, 3, 5, 8, 211, 2064, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
ODD_VALUES = [
    None,
    True,
    -1,
    1.5,
    "",
    "zz",
    "\ud800",
    [],
    {},
    {"1": "00"},
    1 << 62,
    1 << 64,
    *EDGES,
]


@pytest.fixture
def rng():
    return random.Random(int(os.environ.get("FUZZ_SEED", "1")))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "small.ckpt"
    import_jsonl(Path(__file__).parent.parent / "data/small.jsonl.xz", path)
    return list(CaptureFile(path).records())


def excerpt(rng, records, path):
    talk = [r for r in records if r.kind in (Kind.READ, Kind.WRITE, Kind.PHASE)]
    with writer.create(path, {"driver": "580.178.04", "dropped": 1}) as capture:
        for record in sorted(
            rng.sample(records, 12) + rng.sample(talk, 8), key=lambda r: r.start_ns
        ):
            capture.add(record)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([48, 1 << 30])) + 1)
        how = rng.randrange(8)
        if how < 3:
            data[at : at + 1] = rng.randbytes(1)
        elif how < 6:
            data[at & ~3 : (at & ~3) + 4] = rng.choice(EDGES).to_bytes(4, "little")
        elif how == 6:
            del data[at : at + rng.choice([1, 8, 104, 1 << 30])]
        else:
            data[at:at] = rng.randbytes(rng.choice([1, 8, 104]))
    return bytes(data)


def check_printing(formatter, call):
    assert formatter.line(call).isprintable()
    assert json.loads(json.dumps(call.as_json(), allow_nan=False))["duration_ns"] >= 0


def read_everything(rng, path):
    """The number of calls, or None if the file is refused as a whole."""
    try:
        capture = CaptureFile(path)
    except Error:
        return None
    counted = sum(bar.calls for bar in bars(capture, rng.choice(GROUPINGS)))
    assert counted <= len(capture.rows())
    formatter = Formatter(tables.select(capture.meta.get("driver")))
    shown = list(calls(capture))
    for call in shown:
        check_printing(formatter, call)
    assert len(list(calls(capture, Filter(["restore"], ["NV*"], ["failed"], 5)))) <= len(shown)
    assert len(list(export_jsonl(capture))) == len(shown) + 1
    return len(shown)


def test_damaged_captures(rng, records, tmp_path):
    path, outcomes = tmp_path / "fuzz.ckpt", set()
    tags = (frames.META, frames.PATHS, frames.ROWS, frames.PARTS)
    for _ in range(ROUNDS):
        excerpt(rng, records, path)
        whole = path.read_bytes()
        if rng.random() < 0.2:
            path.write_bytes(mutated(rng, whole))
        else:  # behind the checksums, which would otherwise stop nearly everything
            with path.open("wb") as file:
                frames.write_start(file)
                for tag, body in frames.read_frames(io.BytesIO(whole), tags):
                    frames.write_frame(
                        file, tag, mutated(rng, body) if rng.random() < 0.3 else body
                    )
                frames.write_frame(file, frames.END, b"")
        outcomes.add(read_everything(rng, path))
    assert {None, 0, 20} <= outcomes


def test_damaged_calls_in_objects_diff_and_exports(rng, records, tmp_path):
    path, other, accepted = tmp_path / "fuzz.ckpt", tmp_path / "other.ckpt", 0
    module = {"path": sys.executable, "base": 0, "start": 0, "end": 1 << 63, "build_id": "00"}
    processes = [{"pid": 0, "command": ["fuzz"], "modules": [module]}]
    excerpt(rng, records, other)
    for _ in range(ROUNDS // 2):
        picked = sorted(copy.deepcopy(rng.sample(records, 30)), key=lambda r: r.start_ns)
        with writer.create(path, {"processes": processes}) as output:
            for record in picked:
                tag = rng.choice([*record.parts, *record.parts, *Tag, 7 | 8 << 8])
                record.parts[tag] = mutated(rng, record.parts.get(tag, bytes(48)))
                record.flags = rng.choice([0, 0, rng.randrange(256)])
                record.length = rng.choice([record.length, 0, (1 << 64) - 1])
                output.add(record)
        for words in (
            ["objects", path, rng.choice(["--all", "--changes", "--json"])],
            ["diff", path, other, rng.choice(["-v", "--json"])],
            ["show", path, "--disassemble"],
            ["export", path, "-o", tmp_path / (kind := rng.choice([*FORMATS])), "--format", kind],
            ["export", path, "-o", tmp_path / "out.jsonl", "--scrub"],
        ):
            assert main(list(map(str, words))) == 0
        assert import_jsonl(tmp_path / "out.jsonl", tmp_path / "back").calls == len(picked)
        capture = ckptscope.open(path)
        assert len(capture.calls) == len(picked)
        accepted += len(capture.objects)
    assert accepted


def test_damaged_json_lines(rng, records, tmp_path):
    source, path, accepted = tmp_path / "fuzz.jsonl", tmp_path / "fuzz.ckpt", 0
    keys = ["call", "kind", "parts", "pointed_in", "call_flags", "pid", "format", "cycles", "clean"]
    for _ in range(ROUNDS * 2):
        lines = [{"call": "header", "driver": "590"}, *map(from_record, rng.sample(records, 4))]
        if by_value := rng.random() < 0.7:
            line = rng.choice(lines)
            line[rng.choice([*line, *keys])] = rng.choice(ODD_VALUES)
        text = "\n".join(map(json.dumps, lines)).encode()
        source.write_bytes(text if by_value else mutated(rng, text))
        try:
            imported = import_jsonl(source, path)
        except Error as error:
            assert "line " in str(error) or "empty" in str(error)
        else:
            assert read_everything(rng, path) == imported.calls
            accepted += 1
    assert 0 < accepted < ROUNDS * 2


def test_damaged_records_decode_and_round_trip(rng, records):
    loaded = [tables.load(version) for version in tables.available()]
    setups = [(t, Decoder(t), Formatter(t, verbose=t is loaded[0])) for t in loaded]
    for _ in range(ROUNDS * 10):
        table, decoder, formatter = rng.choice(setups)
        record = copy.deepcopy(rng.choice(records))
        how = rng.randrange(6)
        if how == 0:
            record.kind, record.flags = rng.randrange(10), rng.randrange(512)
            record.path = record.path or "x"
        elif how == 1:
            record.request = (
                record.request & ~0xFF | rng.choice([*table.escapes, *table.uvm]) & 0xFF
            )
        elif how == 2 and record.request & 0xFF == 0x2A:
            number = rng.choice([*rng.choice([table.controls, table.embedded])])
            size = min(table.sizeof(table.controls[number].type) or 0, 1 << 14)
            record.parts[2] = (
                record.parts[2][:8] + number.to_bytes(4, "little") + record.parts[2][12:]
            )
            record.parts[3], record.parts[4] = rng.randbytes(size), rng.randbytes(size)
        for _ in range(rng.randrange(3)):
            tag = rng.choice([1, 2, 3, 4, 5, 99, 6 | 8 << 8, 7 | 8 << 8, 7 | 16 << 8])
            record.parts[tag] = mutated(rng, record.parts.get(tag, bytes(16)))
        check_printing(formatter, decoder.decode(record))
        assert to_record(json.loads(json.dumps(from_record(record))), set()) == record


def test_damaged_cycles_are_explained_and_reported(rng, tmp_path, capsys):
    source = CaptureFile(Path(__file__).parents[2] / "notebooks/data/libcuda/590.ckpt")
    every = [
        r
        for r in source.records()
        if r.kind not in (Kind.COPY, Kind.IOCTL, Kind.MMAP, Kind.MUNMAP)
        or r.flags & 16
        or rng.random() < 0.01
    ]
    path, explained = tmp_path / "fuzz.ckpt", 0
    for round_number in range(ROUNDS // 8):
        first = rng.randrange(len(every))
        with writer.create(path, rng.choice([source.meta, {}])) as output:
            for record in map(copy.copy, every[first : first + 700]):
                if rng.random() < 0.04:
                    name = rng.choice(["length", "offset", "addr", "pid", "ret", "request"])
                    huge = [(1 << 64) - 1] * (name in ("length", "offset", "addr"))
                    setattr(record, name, rng.choice([*EDGES, *huge]))
                if rng.random() < 0.02:
                    record.end_ns = record.start_ns + rng.choice([0, 10**9, 1 << 60])
                if rng.random() < 0.97:
                    output.add(record)
        page = ["-o", tmp_path / "page.html"] * (round_number % 8 == 0)
        status = main(["explain", str(path), *rng.choice([[], ["--json"], ["--cycle", "1"]])])
        explained += status == 0
        for words in (
            ["report", path, path, *page],
            ["report", path, "--json"],
            ["diff", path, path],
        ):
            assert main(list(map(str, words))) == 0
        assert "Traceback" not in capsys.readouterr().err
    assert explained
