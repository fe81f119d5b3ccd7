"""The store's C by itself, under the sanitizers, with a fault at each of its steps."""

import os
import random
import shutil
import signal
import subprocess
import zlib
from pathlib import Path

import pytest

from ckptscope import Store
from support.snapshots import chunk_names, files_in
from support.standin import ROOT, compile_c

SHIMS, HERE = ROOT / "shims", Path(__file__).parent
PARTS = [*SHIMS.glob("store/*.c"), SHIMS / "storing/staged.c"]
ENV = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


@pytest.fixture(scope="module")
def harness(tmp_path_factory, asan_runtime):
    folder = tmp_path_factory.mktemp("harness")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{SHIMS}", "-O1"]
    base = compile_c(folder / "base.o", *flags, "-r", "-nostdlib", *SHIMS.glob("base/*.c"))
    watched = ["-include", HERE / "faults.h", HERE / "harness.c", *PARTS]
    program = compile_c(folder / "harness", *flags, base, *watched)

    def run(*arguments, status=0, **options):
        command = [program, *map(str, arguments)]
        done = subprocess.run(command, env=ENV, capture_output=True, timeout=100, **options)
        assert done.returncode == status, done.stderr.decode()
        return done.stdout.decode()

    return run


def test_the_checksum_is_zlibs_at_every_length_and_alignment(harness):
    data = random.Random(1).randbytes(4000)
    expected = [zlib.crc32(data[:length]) for length in range(0, len(data) + 1, 7)]
    assert [*map(int, harness("crc", input=data).split())] == expected


def test_each_file_is_synced_before_it_is_named_and_all_before_memory_goes(harness, disk):
    harness("cycle", disk, 1, 0, 0, "none")
    trail = harness("cycle", disk, 1, 1, 0, "none").split()[0]
    # After the folders and the lock: a chunk, its folder, the manifest, and its folder.
    assert trail.endswith("owwsn" + "d" + "owwwsn" + "d")


@pytest.mark.parametrize(("how", "is_new"), [("kill", True), ("kill", False), ("full", False)])
def test_a_fault_at_any_step_loses_nothing(harness, disk, how, is_new):
    earlier, store = disk / "earlier", disk / "store"
    harness("cycle", earlier, 1, 2, 0, "none")

    def cycle(step, **options):
        shutil.rmtree(store, ignore_errors=True)
        if not is_new:
            shutil.copytree(earlier, store, copy_function=os.link)
        return harness("cycle", store, 2, 2, step, how, **options)

    steps = len(cycle(0).split()[0])
    assert steps > 15
    for step in range(1, steps + 1):
        if how == "kill":
            cycle(step, status=-signal.SIGKILL)
        else:  # the harness has seen that the buffer is intact
            assert "stored" not in cycle(step) or step == 1
            assert not files_in(store / "drafts")
        if (store / "chunks").exists():
            assert Store(store).verify() == []
        if not is_new:
            Store(store).remove()
            assert {*chunk_names(earlier)} <= {*chunk_names(store)}
            assert not files_in(store / "drafts")
        else:  # what is left of a new store must not stand in the next writer's way
            assert harness("cycle", store, 2, 1, 0, "none").endswith("stored\n")


def test_ten_times_the_chunks_take_at_most_ten_times_the_calls(harness, disk):
    few, many = (int(harness("cycle", disk / str(n), 1, n, 0, "none").split()[1]) for n in (4, 40))
    assert 3 * few < many <= 10 * few


def test_the_reader_takes_no_damaged_chunk_and_stays_in_bounds(harness, disk):
    rounds = 3000
    assert rounds / 10 < int(harness("fuzz", disk, rounds)) < rounds / 2
