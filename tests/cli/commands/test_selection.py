"""--cycle, --mode, --phase and --pid mean the same everywhere, and a job is one whole."""

import csv

import pytest

import ckptscope
from ckptscope.analysis.outline import Outline
from ckptscope.tracer.capture.reader import CaptureFile
from support import standin
from support.records import rank_cycle, timed_capture
from support.standin import CKPTSCOPE, DATA, MIB, TARGET

STALLED = DATA / "stalled.ckpt"
RANK = f"import os, runpy, sys; sys.argv += [os.environ['MIB']]; runpy.run_path({TARGET[1]!r})"


def record_job(libraries, folder, sizes, *options):
    """Returns the capture, each rank's pid by its size, and what `cycle` printed."""
    world = standin.World(libraries, folder)
    # Their command lines are the same, so only their sizes tell them apart.
    script = 'exec 3<&0; for mib in $SIZES; do MIB=$mib "$@" <&3 & done; wait'
    try:
        command = [*CKPTSCOPE, "run", "--", "sh", "-c", script, "sh", TARGET[0], "-c", RANK]
        launcher = world.popen(command, {"SIZES": " ".join(map(str, sizes))})
        pids = dict(zip(sizes, sorted(int(launcher.stdout.readline()) for _ in sizes), strict=True))
        done = world.ckptscope("cycle", "-p", launcher.pid, "--tree", "-o", folder / "c", *options)
        return folder / "c", pids, done.stdout
    finally:
        world.close()


@pytest.fixture(scope="module")
def job(standin_libraries, tmp_path_factory):
    options = "--compare", "--repeat", 1
    return record_job(standin_libraries, tmp_path_factory.mktemp("job"), (16, 96), *options)


def test_a_job_is_reported_as_a_whole_and_by_rank(job, run):
    path, pids, printed = job
    assert "Checkpoint + restore of 120.6 MiB in 2 processes took" in printed
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    for who, size in ((pids[16], 20.3), (pids[96], 100.3), ("the job", 120.6)):
        assert any(line.startswith(f"stock {who} {size} MiB") for line in lines)
    (found,) = run("report", path, "--json")
    assert [mode["runs"] for mode in found["modes"].values()] == [1, 1, 1]
    for cycle in found["cycles"]:
        assert cycle["pids"] == sorted(pids.values())
        for name, whole in cycle["phases"].items():
            ranks = [rank["phases"][name] for rank in cycle["ranks"]]
            times = [rank["duration_ns"] for rank in ranks]
            assert (
                max(times) <= whole["duration_ns"] == sum(whole["parts_ns"].values()) <= sum(times)
            )
            assert whole["copied_bytes"] == sum(rank["copied_bytes"] for rank in ranks)
    (alone,) = ckptscope.report(path, pid=pids[96], mode="fast").captures[0].cycles
    assert (alone.cycle, alone.pids, alone.size_bytes // MIB) == (2, [pids[96]], 100)


def test_diff_pairs_ranks_like_with_like(job, standin_libraries, tmp_path, run):
    other, theirs, _ = record_job(standin_libraries, tmp_path, (96, 16))
    path, ours, _ = job
    found = run("diff", path, other, "--cycle", 1, "--json")
    pairs = {(phase["a"]["pid"], phase["b"]["pid"]) for phase in found["phases"]}
    assert pairs == {(ours[mib], theirs[mib]) for mib in (16, 96)} and found["same"]
    one = ckptscope.diff(path, other, cycle=1, pid=ours[96])
    assert {(phase.a.pid, phase.b.pid) for phase in one.phases} == {(ours[96], theirs[96])}
    assert not ckptscope.diff(path, cycle=1, pid=ours.values()).same


@pytest.mark.parametrize(
    ("flags", "query"),
    [
        ("--cycle 2", "cycle == 2"),
        ("--mode kept,stock --phase restore", "cycle != 2 and phase == 'restore'"),
        ("--phase restore:2 --pid {}", "cycle == 2 and phase == 'restore' and pid == {}"),
        ("--cycle 1-2 --cycle 3 --mode fast --pid {}", "mode == 'fast' and pid == {}"),
    ],
)
def test_every_command_selects_the_same_calls(job, run, tmp_path, flags, query):
    path, pid = job[0], job[1][96]
    flags, query, capture = flags.format(pid).split(), query.format(pid), ckptscope.open(path)
    wanted, phases = (
        t[t.eval(query, engine="python").fillna(False)] for t in (capture.calls, capture.phases)
    )
    ioctls = wanted[wanted.call == "ioctl"]
    assert 0 < len(ioctls) < len(wanted) < len(capture.calls)

    assert len(run("show", path, *flags).splitlines()) == len(wanted)
    assert (
        sum(bar["total_ns"] for bar in run("hist", path, *flags, "--json"))
        == ioctls.duration_ns.sum()
    )
    run("export", path, *flags, "-o", tmp_path / "c.csv")
    with (tmp_path / "c.csv").open() as file:
        assert [int(row["start_ns"]) for row in csv.DictReader(file)] == wanted.start_ns.tolist()
    run("export", path, *flags, "-o", tmp_path / "c.jsonl")
    run("import", tmp_path / "c.jsonl", "-o", tmp_path / "c.ckpt")
    assert ckptscope.open(tmp_path / "c.ckpt").phases.start_ns.tolist() == phases.start_ns.tolist()
    compared = run("diff", path, path, *flags, "--json")["phases"]
    assert sorted(one["a"]["duration_ns"] for one in compared) == sorted(phases.duration_ns)
    cycles = run("report", path, *flags, "--json")[0]["cycles"]
    assert sum(p["ioctls"] for cycle in cycles for p in cycle["phases"].values()) == len(ioctls)
    made = [c for c in run("objects", path, *flags, "--changes", "--json") if c["change"] == "made"]
    assert len(made) == (ioctls.escape == "NV_ESC_RM_ALLOC").sum()
    assert {c["cycle"] for c in made} == set(ioctls.cycle)


def test_the_tables_have_the_columns(job):
    capture = ckptscope.open(job[0])
    for table in (capture.calls, capture.phases, capture.objects, capture.hist(split=True)):
        assert set(table.pid) == set(job[1].values()) and "restore" in set(table.phase)
        pairs = table[["cycle", "mode"]].dropna().itertuples(index=False, name=None)
        assert set(pairs) == {(1, "stock"), (2, "fast"), (3, "kept")}
    split = capture.hist(split=True)
    assert split[split.cycle == 2].total_ns.sum() == capture.hist(cycle=2).total_ns.sum()


def test_show_takes_the_second_restore_as_objects_does(run):
    lines = run("show", STALLED, "--phase", "restore:2", "--name", "UVM_REGISTER_GPU").splitlines()
    assert len(lines) == 1 and "<95.1 ms>" in lines[0]
    by_cycle = run("objects", STALLED, "--cycle", 2, "--json")
    assert by_cycle == run("objects", STALLED, "--phase", "restore:2", "--json")
    assert {one["freed_cycle"] for one in by_cycle} == {3}


@pytest.mark.parametrize("command", ["show", "hist", "objects", "report", "explain"])
def test_what_the_capture_lacks_is_refused_with_what_it_has(job, run, command):
    for flags, message in {
        "--cycle 4": "no cycle 4. It has: 1 to 3.",
        "--mode direct": "no direct cycle. It has: stock, fast, kept.",
        "--pid 1": f"no pid 1. It has: {min(job[1].values())}",
        "--phase restore:4": "restore (3)",
    }.items():
        assert run(command, job[0], *flags.split(), status=1) == "" and message in run.errors
    for flags in ("--mode quick", "--cycle 3-1", "--cycle x", "--phase restore:x"):
        run(command, job[0], *flags.split(), status=2)


def test_a_misspelt_phase_or_an_empty_selection_is_no_empty_export(run, tmp_path):
    output = tmp_path / "calls.csv"
    run("export", STALLED, "--phase", "lock", "-o", output)
    before = output.read_bytes()
    for flags in ("--phase park", "--cycle 1 --mode fast", "--phase restor"):
        run("export", STALLED, *flags.split(), "-o", output, status=1)
        assert output.read_bytes() == before
    for command in (["hist"], ["report"], ["explain"], ["diff", STALLED]):
        run(*command, STALLED, "--phase", "restore,chekpoint", status=1)
        assert "has no phase chekpoint. It has: lock (9), checkpoint (9)" in run.errors


def test_processes_that_take_turns_are_no_job(tmp_path):
    def ranks(*groups):
        outline = Outline(CaptureFile(timed_capture(tmp_path / "c", *groups)))
        return [list(cycle.ranks) for cycle in outline.cycles]

    assert ranks(rank_cycle(2, 1, 1), rank_cycle(1, 12, 1), rank_cycle(1, 100, 1)) == [[1, 2], [1]]
    assert ranks(rank_cycle(1, 1, 1), rank_cycle(2, 50, 1)) == [[1], [2]]
    slow = rank_cycle(2, 30, 1, apart_ms=200)  # is still away when the other leaves again
    assert ranks(rank_cycle(1, 1, 1), slow, rank_cycle(1, 300, 1))[0] == [1]
