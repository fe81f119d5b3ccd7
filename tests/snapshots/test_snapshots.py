"""`snapshot` with a real CRIU and the real shim, against the stand-in driver."""

import itertools
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ckptscope
from ckptscope import Store
from ckptscope.checkpoint.driver.service import service_thread
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import preload
from ckptscope.snapshots.criu import program
from ckptscope.store import record
from support import freezer, guides
from support.direct import Program
from support.snapshots import SERVER, Server, chunk_names, files_in, get, harmed, needs_criu
from support.standin import CKPTSCOPE, ROOT, TARGET, wait_for

NOBODY = 65534
HERE = Path(__file__).parent
GPU_0, GPU_1 = (f"GPU-00112233-4455-6677-8899-aabbccddee{end}" for end in ("ff", "fe"))


def copies_of(server):
    """Return the living processes that have the server's command line."""
    wanted = [*SERVER, str(server.port)]
    return [pid for pid in procfs.numbered("/proc") if procfs.command_line(pid) == wanted]


@pytest.fixture
def saved(world, snapshot):
    """A server that has been saved as "a", and is gone."""
    server = Server(world, "--direct")
    snapshot("save", "a", "-p", server.pid, "--stop")
    assert server.popen.wait(30) == -signal.SIGKILL and Store(snapshot.path).pins() == []
    return server


@needs_criu
@pytest.mark.parametrize("flags", [[], ["--direct"]], ids=["staging", "direct"])
def test_replicas_run_beside_the_original_and_from_a_copy_of_the_store(world, snapshot, flags):
    server = Server(world, *flags)
    with socket.create_connection(("127.0.0.1", server.port)):
        described = snapshot("save", "a", "-p", server.pid)
    assert get(server.port) == server.answer and described["accelerated"]
    assert snapshot("list") == {"snapshots": [described], "pins": []}
    assert (described["ports"], described["gpus"]) == ([server.port], [GPU_0])
    assert described["chunk_bytes"] >= 8 << 20
    assert all(not path.stat().st_mode & 0o077 for path in snapshot.path.rglob("*"))

    refusal = snapshot.start("a", status=1)
    assert refusal["code"] == "busy" and "--port" in refusal["error"]
    snapshot.path = Path(shutil.copytree(old := snapshot.path, snapshot.path.with_name("copy")))
    shutil.rmtree(old)
    replicas = [snapshot.start("a", "--port", f"{server.port}=0") for _ in range(2)]
    assert sorted(copies_of(server)) == sorted([server.pid, *(each["pid"] for each in replicas)])
    assert snapshot("rm", "a")["freed_bytes"] > 8 << 20 and chunk_names(snapshot.path) == []
    for replica in replicas:
        world.ckptscope("suspend", "-p", replica["pid"], "--store", snapshot.path)
        assert [pin.state for pin in Store(snapshot.path).pins()] == ["in use"]
        world.ckptscope("resume", "-p", replica["pid"])
        assert get(replica["ports"][str(server.port)]) == server.answer
        assert os.getsid(replica["pid"]) == replica["pid"]
        os.kill(replica["pid"], signal.SIGTERM)
    wait_for(
        lambda: (
            not any(
                procfs.is_alive(parent, procfs.start_time(parent)) for parent, _ in snapshot.parents
            )
        )
    )


@needs_criu
@pytest.mark.parametrize("streams", ["pipes", "terminal", "socket"])
def test_a_tree_is_cut_loose_from_its_session_and_its_streams(world, snapshot, disk, streams):
    journal, settings = disk / "journal", disk / "settings"
    settings.write_text("one")
    if streams == "pipes":
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
    else:
        ends = pty.openpty() if streams == "terminal" else [s.detach() for s in socket.socketpair()]
        (ours_in, theirs_in), ours_out, theirs_out = ends, ends[0], ends[1]
    command = [*CKPTSCOPE, "run", "--direct", "--", sys.executable, HERE / "tree.py"]
    under_a_shell = ["sh", "-c", '"$@"; exit', "sh", *command, journal, settings]
    shell = world.popen(under_a_shell, stdin=theirs_in, stdout=theirs_out, stderr=theirs_out)
    heard = bytearray()

    def hear(words):
        wait_for(lambda: heard.extend(os.read(ours_in, 999)) or words in heard)

    hear(b"\n")
    root = procfs.descendants(shell.pid)[0]
    snapshot("save", "a", "-p", root)
    for line in (b"line 1", b"line 2"):
        os.write(ours_out, b"\n")
        hear(b"0 wrong, " + line)

    if streams == "pipes":
        settings.write_text("two")
        assert f"{settings} has changed" in snapshot.start("a", status=1)["error"]
        settings.write_text("one")
    for count in (1, 2) if streams == "pipes" else (1,):
        pid = snapshot.start("a")["pid"]
        assert len(procfs.descendants(pid)) == 2 and os.getsid(pid) == os.getpgid(pid) == pid
        name = f"@cuda-uvmfd-{os.stat(f'/proc/{pid}/ns/pid').st_ino}-{root}@"
        assert name in procfs.read("/proc/net/unix").split()
        Path(f"/proc/{pid}/fd/0").write_text("\n")
        wait_for(lambda n=count: snapshot.log.read_text() == "0 wrong, line 1\n" * n)
    assert journal.read_text() == "asked\n" * (2 + count)
    for fd in {ours_in, ours_out, theirs_in, theirs_out}:
        os.close(fd)


@needs_criu
def test_a_suspended_program_without_the_shim_is_saved_and_stays_suspended(world, snapshot):
    server = Server(world, shim=False)
    world.ckptscope("suspend", "-p", server.pid)
    done = world.ckptscope("snapshot", "save", "a", "-p", server.pid, "--store", snapshot.path)
    assert "Without the shim" in done.stderr
    assert ckptscope.Process(server.pid).state() == "checkpointed"
    server.popen.kill()
    server.popen.wait()
    snapshot.start("a")
    assert get(server.port) == server.answer


@needs_criu
def test_replicas_that_start_at_once_settle_who_gets_the_pids(snapshot, saved):
    with ThreadPoolExecutor() as pool:
        replicas = [*pool.map(lambda _: snapshot.start("a", f"--port={saved.port}=0"), range(3))]
    assert [get(each["ports"][str(saved.port)]) for each in replicas] == [saved.answer] * 3


@needs_criu
def test_a_replica_can_be_saved_in_its_turn(snapshot, saved):
    pid = snapshot.start("a")["pid"]
    if pid != saved.pid:
        pytest.skip("another process took its pid, so it is in a namespace")
    assert snapshot("save", "a", "-p", pid, status=1)["code"] == "exists"
    snapshot("save", "a", "-p", pid, "--replace", "--stop")
    snapshot.start("a")
    assert get(saved.port) == saved.answer


@needs_criu
@pytest.mark.parametrize("how", ["flipped", "missing"])
def test_a_snapshot_outlasts_its_shim_but_no_other_library(world, snapshot, disk, how):
    shim = preload.copy_library(disk / "installed")
    kernel = Path(shutil.copy(world.env["LD_PRELOAD"], disk))
    env = {"LD_PRELOAD": f"{shim}:{kernel}", "CKPTSCOPE_DIRECT": "1"}
    server = Server(world, shim=False, env=env)
    snapshot("save", "a", "-p", server.pid, "--stop")
    server.popen.wait(30)
    world.env["XDG_STATE_HOME"] = str(disk / "state")
    with harmed(kernel, how):
        assert snapshot.start("a", status=1)["code"] == "mismatch"
    shutil.copymode(world.env["LD_PRELOAD"], kernel)
    with harmed(shim, how):
        pid = snapshot.start("a")["pid"]
        assert get(server.port) == server.answer
        world.ckptscope("suspend", "-p", pid)
        assert ckptscope.Process(pid).status().direct.away_bytes >= 8 << 20
        if pid == server.pid:  # or else it is in a namespace, and cannot be saved from here
            snapshot("save", "a", "-p", pid, "--replace", "--stop")
            shutil.rmtree(disk / "state")
            snapshot.start("a")
            assert get(server.port) == server.answer


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_root_makes_a_store_for_another_users_process(world, disk):
    disk.chmod(0o711)
    (own_world := disk / "world").mkdir()
    world.env["STANDIN_DIR"] = str(own_world)
    target = Program(world)
    target("allocate(4)")
    for path in (own_world, *own_world.iterdir()):
        os.chown(path, NOBODY, NOBODY)
    target(f"os.setgid({NOBODY}) or os.setuid({NOBODY}) or ctypes.CDLL(None).prctl(4, 1)")
    world.ckptscope("suspend", "-p", target.pid, "--store", disk / "store")
    assert Store(disk / "store").remove() == 0
    assert {path.stat().st_uid for path in (disk / "store").rglob("*")} == {NOBODY}
    world.ckptscope("resume", "-p", target.pid)
    assert target.intact()


@needs_criu
def test_damage_to_each_kind_of_file_starts_nothing(snapshot, saved):
    place = snapshot.path / "snapshots" / "a"
    pages = max(place.glob("pages-*.img"), key=lambda path: path.stat().st_size)
    chunk = files_in(snapshot.path / "chunks")[0]
    kinds = [snapshot.path / "key", place / "record", *place.glob("manifest-*"), pages, chunk]
    for path, how in [*zip(kinds, itertools.repeat("flipped")), (pages, "cut"), (chunk, "cut")]:
        with harmed(path, how):
            refusal = snapshot.start("a", status=1)
            assert path.name in refusal["error"] and refusal["code"] == "damaged"
            assert copies_of(saved) == []
    with harmed(chunk, "missing"):
        assert snapshot.start("a", status=1)["code"] == "damaged"
        assert snapshot("verify", status=1)["problems"][0]["name"] == "a"
    assert snapshot("verify") == {"problems": []}
    os.chown(place, NOBODY, NOBODY)
    assert "Other users can change" in snapshot.start("a", status=1)["error"]
    os.chown(place, 0, 0)
    snapshot.start("a")
    assert get(saved.port) == saved.answer


@needs_criu
def test_another_machine_is_refused_or_mapped_to(world, snapshot, saved):
    place = snapshot.path / "snapshots" / "a"
    found = record.read(place)
    here, gpu = found.machine, found.machine.gpus[0]
    for then, words in [
        (here._replace(driver="570.1"), "under driver 570.1"),
        (here._replace(architecture="riscv64"), "riscv64"),
        (here._replace(cpu_features=["avx1024"]), "lacks avx1024"),
        (here._replace(gpus=[gpu._replace(name="H900")]), "needs the H900"),
    ]:
        (place / "record").write_bytes(record.encode(found._replace(machine=then)))
        refusal = snapshot.start("a", status=1)
        assert refusal["code"] == "mismatch" and words in refusal["error"]
    (place / "record").write_bytes(record.encode(found))

    world.set("free", 1 << 20)
    refusal = snapshot.start("a", status=1)
    assert refusal["code"] == "no_room" and "--force" not in refusal["error"]
    assert copies_of(saved) == []
    world.set("free", 1 << 34)
    world.set("gpus", 2)
    pid = snapshot.start("a", "--device-map", f"{GPU_0}={GPU_1},{GPU_1}={GPU_0}")["pid"]
    assert get(saved.port) == saved.answer
    assert (world.folder / f"tenant.{saved.pid}").read_text().startswith("1 ") and pid


@needs_criu
def test_a_file_that_changes_as_soon_as_it_goes_on_is_refused(world, snapshot, disk):
    target = Program(world)
    (disk / "state").touch()
    target(f"allocate(2) and (state := open({str(disk / 'state')!r}, 'rb')) and 0")

    def progress(step, *_):
        if step == "Resuming":
            with open(disk / "state", "a") as state:
                state.write(".")

    with pytest.raises(ckptscope.Refused, match="keeps changing"):
        Store(snapshot.path, progress=progress).save("a", target.pid)
    assert target.intact() and Store(snapshot.path).snapshots() == []


@needs_criu
def test_a_snapshot_that_is_replaced_under_a_start_starts_nothing(snapshot, saved):
    place = snapshot.path / "snapshots" / "a"

    def progress(step, *_):
        if step == "Restoring the processes" and not place.with_name("old").exists():
            shutil.copytree(place.rename(place.with_name("old")), place)

    with pytest.raises(ckptscope.Busy, match="replaced"):
        Store(snapshot.path, progress=progress).start("a", log=snapshot.log)
    assert copies_of(saved) == []


@needs_criu
def test_a_killed_start_leaves_no_replica(world, snapshot, saved):
    world.faults("hold-restore")
    words = ["snapshot", "start", "a", "--store", snapshot.path, "--log", snapshot.log]
    starting = world.popen([*CKPTSCOPE, *words])
    world.holding()
    starting.kill()
    world.faults()
    wait_for(lambda: not copies_of(saved))


@needs_criu
@pytest.mark.parametrize("how", ["kill", "full"])
def test_a_fault_at_any_step_of_a_save_loses_nothing(world, snapshot, how):
    server = Server(world, "--direct")
    snapshot("save", "a", "-p", server.pid)
    words = ["snapshot", "save", "a", "--replace", "-p", server.pid, "--store", snapshot.path]
    for step in itertools.count(1):
        done = world.run(
            [sys.executable, HERE / "interrupted.py", snapshot.path, step, how, *words]
        )
        if not done.returncode:  # what is left after the last step is tidying, which may fail
            break
        assert done.returncode == (-signal.SIGKILL if how == "kill" else 1), done.stderr
        assert how == "kill" or "No space left" in done.stderr
        assert get(server.port) == server.answer
        assert Store(snapshot.path).verify("a") == []
    assert step > 10 and ("met " not in done.stderr or "met sync/images" in done.stderr)
    assert os.listdir(snapshot.path / "snapshots") == ["a"]
    assert get(snapshot.start("a", "--port", f"{server.port}=0")["ports"][str(server.port)])


@needs_criu
def test_a_disk_that_really_fills_keeps_the_earlier_snapshot(world, snapshot):
    snapshot.path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", snapshot.path]).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        server, other = Server(world, "--direct"), world.start("run", mib=24)
        used = snapshot("save", "a", "-p", server.pid)["stored_bytes"]
        before = files_in(snapshot.path)
        for room in (3 << 20, 30 << 20):  # it ends in the chunks, and then in CRIU's files
            subprocess.run(
                ["mount", "-o", f"remount,size={used + room}", snapshot.path], check=True
            )
            assert snapshot("save", "b", "-p", other.pid, status=1)["code"] == "no_room"
            assert other.intact() and files_in(snapshot.path) == before
        assert snapshot("verify") == {"problems": []}
    finally:
        subprocess.run(["umount", "--lazy", snapshot.path], check=True)


@needs_criu
def test_what_criu_cannot_save_is_explained_and_runs_on(world, snapshot):
    target = world.start("run")
    target.ask("ctypes.CDLL(None).syscall(425, 4, bytes(128))")
    failure = snapshot("save", "a", "-p", target.pid, status=1)
    assert failure["code"] == "criu" and "switch io_uring off" in failure["error"]
    assert (
        target.intact() and chunk_names(snapshot.path) == [] and not snapshot("list")["snapshots"]
    )


def test_an_image_that_was_written_under_ptrace_stays_pinned_for_the_dump(world, disk):
    target = Program(world, store=disk)
    target("allocate(4)")
    service = service_thread(target.pid).tid
    target.do("lock")
    with freezer.frozen(target.pid) as threads, freezer.running(service):
        target.do("checkpoint", "restore", "unlock")
        assert freezer.threads(target.pid) == threads
    assert target.cycle() and Store(disk).remove(exited=True) == 0
    assert [pin.state for pin in Store(disk).pins()] == ["dumped"] and len(chunk_names(disk)) == 2


def test_bad_requests_are_refused_with_their_remedy(world, snapshot, disk):
    (old := disk / "criu").write_text("#!/bin/sh\necho Version: 3.17.1\n")
    old.chmod(0o700)
    pid = world.popen([*TARGET, 1]).pid
    assert snapshot("list", status=1)["code"] == "not_found"
    snapshot.path.mkdir()
    for words in (["start", "a"], ["verify", "a"], ["rm", "a"]):
        assert snapshot(*words, status=1)["code"] == "not_found"
    assert "cannot name" in snapshot("save", "../a", "-p", pid, status=2)["error"]
    for criu, words in [(disk / "none", "no program"), (old, "3.17.1|root's rights")]:
        failure = snapshot("save", "a", "-p", pid, env={program.VARIABLE: str(criu)}, status=1)
        assert any(each in failure["error"] for each in words.split("|"))
    assert "--store" in world.ckptscope("snapshot", "list", status=2).stderr


@needs_criu
@pytest.mark.skipif(not (shutil.which("curl") or os.getenv("CI")), reason="needs curl")
def test_the_guide(world, snapshot, disk):
    world.env["XDG_STATE_HOME"] = str(disk)
    server = ROOT / "tests" / "support" / "serve.py"
    first, *others = guides.tokens(guides.follow(world, "docs/guides/criu.md", disk, server))
    assert others == [first, first]
