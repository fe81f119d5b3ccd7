"""`explain` on a real capture, and with each cause injected in the stand-in."""

import json
import os
import threading
from pathlib import Path

import pytest

import ckptscope
from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.explain.costs import costs_of
from ckptscope.decoders.names import Namer
from ckptscope.nvheaders import tables
from ckptscope.tracer import host
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Record
from support.records import direct_order, rank_cycle, replied, timed_capture
from support.standin import DATA, ROOT, compile_c

STALLED = DATA / "stalled.ckpt"


def kinds(causes):
    return [cause.kind for cause in causes]


def test_the_slow_restore_had_stalls_and_no_other_cycle_stands_out():
    every = ckptscope.explain(STALLED)
    assert [one.cycle for one in every if one.stands_out] == [6]
    (cause,) = every[5].causes
    assert (cause.kind, cause.phase, every[5].siblings) == ("stalls", "restore", [3, 9])
    assert 80e6 < cause.lost_ns <= (543.3 - 453.7) * 1e6 + 1e5
    assert "542 of 4381 chunks" in cause.evidence and "from 15 to 3 threads" in cause.evidence
    assert ckptscope.explain(STALLED, cycle=6) == [every[5]]


def test_a_numbered_phase_has_the_siblings_of_its_cycle(world):
    (by_number,) = ckptscope.explain(STALLED, phase="restore:6")
    assert [by_number] == ckptscope.explain(STALLED, cycle=6, phase="restore")
    printed = world.ckptscope("explain", STALLED, "--phase", "restore:6").stdout
    assert printed.startswith("Cycle 6 (kept) took 543.3 ms in its restore, against 453.7 ms for")


def failing(records, result):
    """The records, but that the last reply has this result."""
    last = records[-1]
    who = {"pid": last.pid, "tid": last.tid, "start_ns": last.start_ns, "end_ns": last.end_ns}
    return [*records[:-1], replied(result, 1, **who)]


def test_cycles_that_went_another_way_are_no_siblings_and_failures_are_placed(world, tmp_path):
    whole = [rank_cycle(1, 1 + 1000 * n, 64, (1, 100, 10, 1), apart_ms=200) for n in range(5)]
    early = failing(rank_cycle(1, 5001, 64, (1, 2, 10, 1))[:5], 304)
    whole[2] += direct_order(1, 2100, state=1)  # parked first
    whole[3] = failing(whole[3][:8], 2)
    path = timed_capture(tmp_path / "c", *whole, early)
    assert [one.siblings for one in ckptscope.explain(path)] == [[2, 5], [1, 5], [], [], [1, 2], []]
    done = world.ckptscope("explain", path)
    assert "A restore failed with result 2 (CUDA_ERROR_OUT_OF_MEMORY) in cycle 4." in done.stderr
    assert "Cycle 4 (incomplete) took 111.0 ms in its lock, checkpoint and restore." in done.stdout
    assert (
        "Cycles 4 and 6 did not complete.\nNothing stands out in cycles 1, 2 and 5." in done.stdout
    )


def test_a_file_cut_before_its_first_cycle_is_called_that(tmp_path):
    (tmp_path / "c").write_bytes(STALLED.read_bytes()[:20])
    with pytest.raises(ckptscope.Error, match="was cut short before its first cycle"):
        ckptscope.explain(tmp_path / "c")


def test_what_a_mode_always_loses_is_against_the_link():
    stock, fast, kept = ckptscope.explain(STALLED, cycle=(7, 8, 9))
    assert kinds(stock.causes) == ["page_faults", "stock_path"]
    assert stock.causes[0].lost_ns == pytest.approx((2713.3 + 333.9) * 1e6, rel=1e-3)
    assert kinds(fast.causes) == ["page_faults"] and not kept.causes
    assert {cause.against for cause in stock.causes + fast.causes} == {"link"}


def test_the_costs_of_a_phase_add_up_to_it():
    for path in (STALLED, ROOT / "notebooks/data/protocol/protocol.ckpt"):
        namer = Namer(tables.select(None), (capture := CaptureFile(path)).paths)
        for cycle in Comparison(capture).cycles:
            for name, phase in cycle.phases.items():
                costs = costs_of(phase, namer, name == "lock").ns
                assert sum(costs.values()) == phase.phase.duration_ns and min(costs.values()) >= 0


def test_a_rank_loses_the_job_only_the_time_for_which_it_is_waited_for(tmp_path):
    def job(start_ms, small_ms):
        small = rank_cycle(1, start_ms, 16, (1, small_ms, 10, 1), apart_ms=1000)
        return small + rank_cycle(2, start_ms, 96, (1, 300, 10, 1), apart_ms=1000)

    times = (50, 50, 50, 250, 900)
    path = timed_capture(tmp_path / "c", *(job(1 + 5000 * n, ms) for n, ms in enumerate(times)))
    hidden, felt = ckptscope.explain(path, cycle=(4, 5))
    assert not hidden.stands_out
    assert [(cause.pid, round(cause.lost_ns / 1e6)) for cause in felt.stands_out] == [(1, 600)]
    (alone,) = ckptscope.explain(path, cycle=4, pid=1)
    assert round(alone.stands_out[0].lost_ns / 1e6) == 200


def test_a_stock_rank_of_an_accelerated_job_is_not_told_to_get_more_cores(tmp_path):
    stock = rank_cycle(2, 1, 96, (1, 300, 10, 1), apart_ms=1000)
    copy = {"length": 96 << 20, "ret": 1, "start_ns": 1_001_000_001, "end_ns": 1_300_000_000}
    stock[3] = Record(Kind.COPY, pid=2, tid=2, **copy)
    fast = rank_cycle(1, 1, 16, apart_ms=1000, flags=Flag.ACCELERATED)
    (one,) = ckptscope.explain(timed_capture(tmp_path / "c", stock, fast))
    assert (one.mode, one.causes[0].kind, one.causes[0].pid) == ("fast", "stock_path", 2)


@pytest.fixture(scope="module")
def hinder(tmp_path_factory):
    flags = ["-shared", "-fPIC", "-fno-builtin", "-U_FORTIFY_SOURCE", f"-I{ROOT / 'tests/standin'}"]
    source = Path(__file__).with_name("hinder.c")
    return compile_c(tmp_path_factory.mktemp("hinder") / "hinder.so", *flags, source)


@pytest.fixture
def hindered(world, hinder):
    world.env["LD_PRELOAD"] = f"{hinder} {world.env['LD_PRELOAD']}"
    return world


def cycle(target):
    process = ckptscope.Process(target.pid)
    process.lock()
    process.checkpoint(force=True)
    process.restore(force=True)
    process.unlock()


INJECTED = {"slow-faults": "page_faults", "stall": "stalls", "slow-call": "slow_call"}


def test_each_injected_cause_ranks_first_among_its_siblings(hindered, tmp_path):
    target = hindered.start("trace", "-o", tmp_path / "c", mib=32)
    for fault in ("", "", "", *INJECTED, "long-kernel"):
        hindered.faults(fault)
        if fault == "long-kernel":
            threading.Timer(0.7, hindered.faults).start()
        cycle(target)
    assert target.intact() and target.finish() == 0
    every = ckptscope.explain(tmp_path / "c")
    firsts = [one.causes[0] for one in every[3:]]
    assert kinds(firsts) == [*INJECTED.values(), "long_kernel"]
    assert all(cause.against == "siblings" and cause.lost_ns > 2e8 for cause in firsts)
    assert "NV01_MEMORY_SYSTEM took" in firsts[2].evidence
    assert all(cause.lost_ns < 2e8 for one in every[:3] for cause in one.stands_out)


@pytest.mark.parametrize("fault", INJECTED)
def test_each_injected_cause_ranks_first_in_a_lone_cycle(hindered, tmp_path, fault):
    hindered.faults(fault)
    hindered.ckptscope("cycle", "--size", "32MiB", "-o", tmp_path / "c")
    (one,) = json.loads(hindered.ckptscope("explain", tmp_path / "c", "--json").stdout)
    assert one["causes"][0]["kind"] == INJECTED[fault] and one["stands_out"]


def test_too_few_cores(hindered, tmp_path):
    env = {"HINDER_CORES": "1", "CKPTSCOPE_COPY": "portable"}
    target = hindered.start("run", mib=8, env=env)
    for task in os.listdir(f"/proc/{target.pid}/task"):
        os.sched_setaffinity(int(task), [min(os.sched_getaffinity(0))])
    hindered.ckptscope("cycle", "--pid", target.pid, "--fast", "-o", tmp_path / "c")
    first = ckptscope.explain(tmp_path / "c")[0].causes[0]
    assert first.kind == "few_cores" and "could use 1 core." in first.evidence


def test_no_huge_pages(hindered, tmp_path):
    """These faults are real and cannot be enlarged, so a busy machine may outweigh them."""
    if host.describe().get("huge_pages", "never") == "never":
        pytest.skip("needs transparent huge pages")
    hindered.faults("lose-huge-pages")

    def first_cause():
        hindered.ckptscope(
            "cycle", "--size", "128MiB", "--fast", "--repeat", 4, "-o", tmp_path / "c"
        )
        quiet, *_, last = ckptscope.explain(tmp_path / "c")
        assert "no_huge_pages" not in kinds(quiet.causes) and "page_faults" not in kinds(
            last.causes
        )
        return kinds(last.causes[:1])

    assert any(first_cause() == ["no_huge_pages"] for _ in range(10))


def test_a_fall_back_to_the_stock_path(world, tmp_path):
    world.faults("plain-map")
    world.ckptscope("cycle", "--size", "64MiB", "--fast", "-o", tmp_path / "c")
    first = ckptscope.explain(tmp_path / "c")[0].causes[0]
    assert first.kind == "fallback" and "no staging buffer that we recognise" in first.evidence
    assert first.lost_ns > 0
