"""A snapshot is tried before it is kept, and nothing that happens beside it spoils it."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import ckptscope
from ckptscope import Busy, Refused, Store
from ckptscope.checkpoint.host import killing, procfs
from ckptscope.snapshots import saving, scratch
from ckptscope.snapshots.criu import program
from ckptscope.store import record
from ckptscope.tracer.capture.reader import CaptureFile
from support.snapshots import Server, Tied, chunk_names, get, harmed, needs_criu
from support.standin import CKPTSCOPE, wait_for

pytestmark = needs_criu


@pytest.mark.parametrize("flags", [["--stop"], []], ids=["stop", "go on"])
def test_what_cannot_start_is_not_kept_and_its_program_goes_on(world, snapshot, disk, flags):
    server = Tied(world, "under_a_lost_name", disk / "first")
    failure = snapshot("save", "a", "-p", server.pid, *flags, status=1)
    assert failure["code"] == "criu" and "would not start" in failure["error"]
    assert get(server.port) == "intact"
    assert snapshot("list") == {"snapshots": [], "pins": []} and not chunk_names(snapshot.path)


def test_a_trial_that_would_not_fit_in_memory_is_not_made(world, snapshot, monkeypatch):
    server, store = Server(world, "--direct"), Store(snapshot.path)
    rooms = type("Rooms", (), {"rooms": lambda _: {"host": 1 << 20}})
    monkeypatch.setattr(saving, "hostroom", rooms)
    with pytest.raises(Refused, match="no room in RAM"):
        store.save("a", server.pid, stop=True)
    assert "not tried out" in store.save("a", server.pid).notes[0]
    assert get(server.port) == server.answer


def test_a_snapshot_that_goes_while_it_is_read_is_not_called_damaged(world, snapshot, disk):
    server = Server(world, "--direct")
    snapshot("save", "a", "-p", server.pid)
    place = snapshot.path / "snapshots" / "a"
    shutil.copytree(place, disk / "kept")

    def racing(at, replaces):
        shutil.copytree(disk / "kept", place, dirs_exist_ok=True)
        left = [at]

        def progress(step, *_):
            if step in left and left.pop():
                shutil.rmtree(place)
                if replaces:
                    shutil.copytree(disk / "kept", place)

        return Store(snapshot.path, progress=progress)

    for step in ("Checking the snapshot", "Restoring the processes"):
        with pytest.raises(Busy, match="replaced or removed"):
            racing(step, False).start("a", ports={server.port: 0}, log=snapshot.log)
    for replaces in (False, True):
        assert racing("Checking a", replaces).verify() == []


def test_a_killed_start_leaves_no_temporary_folder(world, snapshot, disk, monkeypatch):
    server = Server(world, "--direct")
    snapshot("save", "a", "-p", server.pid, "--stop")
    (temporary := disk / "tmp").mkdir()
    world.env["TMPDIR"] = str(temporary)
    world.faults("hold-restore")
    words = ["snapshot", "start", "a", "--store", snapshot.path, "--log", snapshot.log]
    starting = world.popen([*CKPTSCOPE, *words])
    world.holding()
    assert any(temporary.iterdir())
    starting.kill()
    world.faults()
    wait_for(lambda: not any(temporary.iterdir()))

    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with scratch.folder() as in_use:
        (temporary / "ckptscope-work-of-a-machine-that-lost-power").mkdir()
        snapshot("rm")
        assert [*temporary.iterdir()] == [in_use]


def test_list_says_which_snapshots_can_start_here(world, snapshot):
    snapshot("save", "a", "-p", Server(world, "--direct").pid)
    place = snapshot.path / "snapshots"
    found = record.read(shutil.copytree(place / "a", place / "b"))
    other_gpu = found.machine._replace(gpus=[found.machine.gpus[0]._replace(name="H900")])
    (place / "b" / "record").write_bytes(record.encode(found._replace(machine=other_gpu)))
    a, b = snapshot("list")["snapshots"]
    assert a["mismatch"] is None and "H900" in b["mismatch"]
    world.set("version", "595.71.05")
    shown = world.ckptscope("snapshot", "list", "--store", snapshot.path)
    assert shown.stdout.count(" no ") == 2 and "this machine has 595.71.05" in shown.stderr


def test_a_mapped_file_with_its_old_size_and_time_is_still_read(world, snapshot, disk):
    library = Path(shutil.copy(world.env["LD_PRELOAD"], disk))
    server = Server(world, "--direct", env={"LD_PRELOAD": str(library)})
    snapshot("save", "a", "-p", server.pid, "--stop")
    server.popen.wait(30)
    before = library.stat()
    with harmed(library, "flipped"):
        os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert f"{library} has changed" in snapshot.start("a", status=1)["error"]


def test_a_replica_is_traced_on_our_clock(world, snapshot, disk):
    server = Server(world, "--direct")
    snapshot("save", "a", "-p", server.pid, "--stop")
    server.popen.wait(30)
    pid, began_ns = snapshot.start("a")["pid"], time.monotonic_ns()
    with ckptscope.tracing(pid, disk / "replica.ckpt") as trace:
        before_ns = time.monotonic_ns()
        world.ckptscope("suspend", "-p", pid)
        after_ns = time.monotonic_ns()
    starts = [call.start_ns for call in CaptureFile(trace.path).records()]
    assert began_ns < min(starts) and any(before_ns < start < after_ns for start in starts)
    assert max(starts) < time.monotonic_ns()


@pytest.mark.parametrize("flags", [[], ["--direct"]], ids=["staging", "direct"])
def test_a_plain_dump_of_a_stored_process_keeps_its_chunks(world, snapshot, disk, flags):
    server = Server(world, *flags, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    (dump := disk / "dump").mkdir()
    criu = ["--no-default-config", "--manage-cgroups=ignore", "--tcp-close", "-D", dump, "-L", dump]
    for is_dumped in (False, True):
        world.ckptscope("suspend", "-p", server.pid, "--store", snapshot.path)
        snapshot("save", "a", "-p", server.pid)  # whose own dump needs no pin
        if is_dumped:
            subprocess.run([program.find(), "dump", *criu, "-R", "-t", str(server.pid)], check=True)
        world.ckptscope("resume", "-p", server.pid)
        snapshot("rm", "a", "--exited")
        assert [pin["state"] for pin in snapshot("list")["pins"]] == ["dumped"] * is_dumped
        assert bool(chunk_names(snapshot.path)) == is_dumped
        assert "witness" not in str(procfs.descriptors(server.pid))
    server.popen.kill()
    server.popen.wait()
    if subprocess.run([program.find(), "restore", *criu, "-d"]).returncode:
        pytest.skip("another process took its pid")
    try:
        world.ckptscope("resume", "-p", server.pid)
        assert get(server.port) == server.answer
    finally:
        killing.kill_trees([server.pid])
