"""What the readers make of the direct path's rows."""

import json

import pytest

import ckptscope
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Record, Step
from support import standin
from support.records import direct_order, rank_cycle, timed_capture
from support.standin import DATA, MIB, ROOT


@pytest.fixture(scope="module")
def compared(standin_libraries, tmp_path_factory):
    world = standin.World(standin_libraries, tmp_path_factory.mktemp("direct"))
    flags = "--size 32MiB --zeros 50 --compare --repeat 1 -o".split()  # noqa: SIM905
    return world.folder / "c", world.ckptscope("cycle", *flags, world.folder / "c").stdout


def test_the_rows_agree_with_what_the_shim_counted(compared, run):
    path, printed = compared
    assert "Direct, kept copy: the largest part is" in printed
    cycles, notes = run("report", path, "--json")[0]["cycles"], CaptureFile(path).meta["cycles"]
    assert [cycle["mode"] for cycle in cycles] == ["stock", "fast", "kept", "direct", "direct-kept"]
    assert len({cycle["size_bytes"] // (2 * MIB) for cycle in cycles}) == 1
    for cycle, note in zip(cycles[3:], notes[3:], strict=True):
        for name, counted in note["direct"].items():
            phase = cycle["phases"][name]
            assert sum(phase["parts_ns"].values()) == phase["duration_ns"]
            assert min(phase["parts_ns"][part] for part in ("digest", "transfer", "remap")) > 0
            keys = ("total_bytes", "moved_bytes", "zero_bytes", "unchanged_bytes")
            assert list(phase["direct"].values()) == [counted[key] for key in keys]


def test_steps_are_shown_exported_and_imported_as_format_2(compared, run, tmp_path):
    path = compared[0]
    lines = run("show", path, "--mode", "direct", "--name", "direct_*").splitlines()
    names = [line.split()[3].partition("(")[0].removeprefix("direct_") for line in lines]
    assert names == ["digest", "transfer", "unmap", "transfer", "map", "verify"]
    run("export", path, "--scrub", "-o", tmp_path / "c.jsonl")
    run("import", tmp_path / "c.jsonl", "-o", tmp_path / "back")
    assert json.loads((tmp_path / "c.jsonl").read_text().partition("\n")[0])["format"] == 2
    assert [CaptureFile(p).version for p in (tmp_path / "back", DATA / "stalled.ckpt")] == [2, 1]
    assert run("report", tmp_path / "back", "--json") == run("report", path, "--json")
    assert not ckptscope.diff(path, mode=("fast", "direct")).same
    ckptscope.report(path, output=tmp_path / "page.html")
    assert "skips what is zero or unchanged" in (tmp_path / "page.html").read_text()


def test_copying_ahead_and_parking_are_phases(world, run, tmp_path):
    target = world.start("trace", "--direct", "-o", tmp_path / "c", mib=8)
    process = ckptscope.Process(target.pid)
    channel.ask(target.pid, orders.COPY_AHEAD)
    ckptscope.Job([target.pid]).suspend(keep_context=True)
    ckptscope.Job([target.pid]).resume()
    assert process.state() == "running" and target.intact() and target.finish() == 0
    phases = ckptscope.open(tmp_path / "c").phases
    assert phases.name.tolist()[:3] == ["prepare", "lock", "park"]
    assert set(phases.cycle) == {1} and set(phases["mode"]) == {"parked"}
    assert "direct_unmap" in run("show", tmp_path / "c", "--phase", "park")
    assert "Park + restore of 8.0 MiB took" in run("report", tmp_path / "c")
    assert ckptscope.explain(tmp_path / "c")[0].total_ns == phases.duration_ns[1:].sum()


@pytest.mark.parametrize("path", ["--direct", "--fast"])
def test_a_stores_work_is_a_part_of_its_own(world, run, tmp_path, disk, path):
    target = world.start("trace", path, "-o", tmp_path / "c", mib=8)
    job = ckptscope.Job([target.pid])
    for store in (disk, None):
        job.suspend(store=store)
        job.resume()
    assert target.intact() and target.finish() == 0
    stored, plain = (
        cycle["phases"] for cycle in run("report", tmp_path / "c", "--json")[0]["cycles"]
    )
    for name in ("checkpoint", "restore"):
        parts = stored[name]["parts_ns"]
        assert parts["store"] > 0 and sum(parts.values()) == stored[name]["duration_ns"]
        assert "store" not in plain[name]["parts_ns"]
        assert bool(stored[name]["direct"]) == (path == "--direct")
    run("export", tmp_path / "c", "-o", tmp_path / "c.jsonl")
    run("import", tmp_path / "c.jsonl", "-o", tmp_path / "back")
    assert run("report", tmp_path / "back", "--json") == run("report", tmp_path / "c", "--json")


def test_a_slow_store_is_blamed_for_its_transfers_and_its_syncing(tmp_path):
    records = rank_cycle(1, 0.001, 1, (1, 900, 10, 1), apart_ms=1000)
    step = {"pid": 1, "tid": 1, "flags": Flag.STORE, "length": 1 << 30}
    records[3:4] = [
        Record(Kind.STEP, request=kind, start_ns=a * 10**6, end_ns=b * 10**6, offset=moved, **step)
        for kind, a, b, moved in [
            (Step.TRANSFER, 1001, 1601, 1 << 30),
            (Step.STORE, 1601, 1881, 0),
            (Step.UNMAP, 1881, 1882, 0),
        ]
    ]
    (cause,) = ckptscope.explain(timed_capture(tmp_path / "c", records))[0].causes
    assert (cause.kind, cause.lost_ns) == ("store", 880 * 10**6)
    assert "600.0 ms was the transfer of 1.0 GiB" in cause.evidence


def test_copying_ahead_begins_no_cycle(tmp_path):
    ahead = [direct_order(1, start_ms, state=0) for start_ms in (1, 2, 900)]
    path = timed_capture(tmp_path / "c", *ahead, rank_cycle(2, 100, 1), rank_cycle(1, 500, 1))
    assert [(one.cycle, one.pids) for one in ckptscope.explain(path)] == [(1, [2]), (2, [1])]
    phases = ckptscope.open(path).phases
    assert phases[phases.name == "prepare"].cycle.fillna(0).tolist() == [0, 2, 0]


def test_a_park_that_got_no_reply_is_still_a_park(tmp_path):
    path = timed_capture(tmp_path / "c", rank_cycle(1, 1, 1)[:2], direct_order(1, 10))
    phases = ckptscope.open(path).phases
    assert (phases.name.tolist(), phases.cycle.tolist()) == (["lock", "park"], [1, 1])


def test_a_jobs_rate_is_over_the_time_for_which_any_rank_was_transferring(run, tmp_path):
    def rank(pid, phase_ms, first_ms, last_ms):
        records = rank_cycle(pid, 0.001, 1, (1, phase_ms, 10, 1), apart_ms=1000)
        began, ended = ((1001 + ms) * 10**6 for ms in (first_ms, last_ms))
        step = {"pid": pid, "tid": pid, "length": 1 << 30, "offset": 1 << 30, "end_ns": ended}
        records[3:4] = [
            Record(Kind.STEP, request=Step.TRANSFER, start_ns=began, **step),
            Record(Kind.STEP, request=Step.UNMAP, start_ns=ended, **step),
        ]
        return records

    path = timed_capture(tmp_path / "c", rank(1, 600, 0, 500), rank(2, 700, 100, 110))
    assert "2.0 GiB (100%) 0 B 4.0 GiB/s" in " ".join(run("report", path).split())


def test_real_direct_cycles_are_told_apart_and_are_quiet():
    path = ROOT / "notebooks/data/libcuda/590.ckpt"
    found = ckptscope.report(path)
    assert found.headline.endswith("548.0 ms direct with a kept copy (5.5 times as fast).")
    asked = [note["mode"] for note in CaptureFile(path).meta["cycles"]]
    assert [cycle.mode for cycle in found.captures[0].cycles] == asked
    every = ckptscope.explain(path)
    assert not any(one.stands_out for one in every) and not every[14].causes
    assert [cause.kind for cause in every[13].causes] == ["page_faults"]
