"""Replicas of one snapshot never reach each other's listeners, files or shared memory."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptscope import Refused, Store
from ckptscope.checkpoint.host import killing, procfs
from ckptscope.snapshots import mounts, own_files, routes
from ckptscope.store import record
from support.snapshots import Tied, get, needs_criu
from support.standin import CKPTSCOPE, wait_for

pytestmark = needs_criu


def beside(snapshot, server):
    """Return a new replica, its port, and what it says if it hears its own worker."""
    replica = snapshot.start("a", f"--port={server.port}=0")
    return replica, replica["ports"][str(server.port)], f"{replica['id']} heard {replica['id']}"


def save_and_stop(snapshot, server):
    """Return the snapshot, once its pids are free."""
    workers = procfs.descendants(server.pid)
    saved = snapshot("save", "a", "-p", server.pid, "--stop")
    server.popen.wait(30)
    wait_for(lambda: not any(map(procfs.stat, workers)))
    return saved


def kill(pid):
    killing.kill_trees([pid])


@pytest.fixture
def shm_name():
    yield (name := f"ckptscope-test-{os.urandom(6).hex()}")
    for path in Path("/dev/shm").glob(f"*{name}"):
        path.unlink()


@pytest.mark.parametrize("kind", ["port", "path", "relative", "abstract"])
def test_each_worker_dials_its_own_front_end_and_can_still_reach_others(
    world, snapshot, disk, kind
):
    where = {"path": disk / "inner", "abstract": f"@{disk}"}.get(kind, kind)
    server = Tied(world, "dialling", where, cwd=disk)
    snapshot("save", "a", "-p", server.pid)
    first, second = (beside(snapshot, server) for _ in range(2))
    assert first[2] != second[2] and bool(first[0]["sockets"]) == (kind != "port")
    assert [get(first[1]), get(second[1])] == [first[2], second[2]]
    if kind in ("path", "relative"):
        assert get(first[1], "/unlink") == first[2]
    assert get(server.port) == "original heard original"
    with socket.create_server(("127.0.0.1", 0)) as outside:
        get(first[1], f"/{outside.getsockname()[1]}")
        with outside.accept()[0] as line:
            assert line.recv(9) == b"hello"


@pytest.mark.parametrize("where", ["port", "inner"])
def test_starts_at_once_do_not_share_what_was_free(world, snapshot, disk, where):
    server = Tied(world, "dialling", where, cwd=disk)
    snapshot("save", "a", "-p", server.pid, "--stop")
    with ThreadPoolExecutor() as pool:
        replicas = [*pool.map(lambda _: beside(snapshot, server), range(3))]
    ports = [port for replica, *_ in replicas for port in replica["ports"].values()]
    assert len(ports) == len({*ports})
    assert [get(port) for _, port, _ in replicas] == [own for *_, own in replicas]


def test_a_replica_whose_inner_port_was_moved_is_saved_and_moved_again(world, snapshot):
    server = Tied(world, "dialling", "port")
    (inner,) = {*save_and_stop(snapshot, server)["ports"]} - {server.port}
    first = snapshot.start("a", f"--port={inner}=0")
    if first["pid"] != server.pid:
        pytest.skip("another process took its pid, so it is in a namespace")
    snapshot("save", "a", "-p", first["pid"], "--replace")
    _, port, own = beside(snapshot, server)
    assert get(port) == own


def test_a_program_whose_shim_cannot_lead_it_keeps_its_inner_port(world, snapshot):
    server = Tied(world, "dialling", "port")
    snapshot("save", "a", "-p", server.pid)
    found = record.read(place := snapshot.path / "snapshots" / "a")
    (place / "record").write_bytes(record.encode(found._replace(follows_routes=False)))
    refusal = snapshot.start("a", f"--port={server.port}=0", status=1)
    assert refusal["code"] == "busy" and "ckptscope run" in refusal["error"]
    assert not routes.are_followed_by([world.start().pid])


@pytest.mark.parametrize(("owner", "reached"), [(0, "moved"), (65534, "asked")])
def test_only_a_table_of_roots_is_followed(world, owner, reached):
    with socket.create_server(("", 0)) as asked, socket.create_server(("", 0)) as moved:
        ports = {"asked": asked.getsockname()[1], "moved": moved.getsockname()[1]}
        code = f"import socket; print(socket.create_connection(('127.0.0.2', {ports['asked']}))"

        def dial(is_sealed):
            assert is_sealed
            mounts.renew_shared_memory(())
            table = routes.encode(b"", [routes.for_port("0.0.0.0", *ports.values())])
            Path(routes.PATH).write_bytes(table)
            os.chown(routes.PATH, owner, owner)
            os.chmod(routes.PATH, 0o644)
            return world.run(
                [*CKPTSCOPE, "run", "--", sys.executable, "-c", f"{code}.getpeername())"]
            )

        assert mounts.apart(dial).stdout == f"('127.0.0.2', {ports[reached]})\n"


@pytest.mark.parametrize("how", ["written", "mapped", "locked", "in /dev/shm"])
def test_each_replica_counts_in_its_own_file(world, snapshot, disk, shm_name, how):
    path = Path("/dev/shm", shm_name) if "shm" in how else disk / "count"
    server = Tied(world, "counting", "locked" if "shm" in how else how, path)
    assert get(server.port) == "1"
    snapshot("save", "a", "-p", server.pid)
    assert get(server.port) == "2"
    for _ in range(2):
        replica, port, _ = beside(snapshot, server)
        assert [get(port), get(port)] == ["2", "3"]
        assert replica["copies"] == ([] if "shm" in how else [str(path)])
    assert path.read_text() == "2"


def test_the_first_replica_goes_on_with_the_file_itself(world, snapshot, disk):
    save_and_stop(snapshot, server := Tied(world, "counting", "locked", path := disk / "count"))
    for change, is_copy in [(str, False), (str, True), (Path.unlink, False)]:
        change(path)
        replica = snapshot.start("a")
        assert get(server.port) == "1" and bool(replica["copies"]) == is_copy
        assert path.read_text() == "1"
        kill(replica["pid"])


def test_a_semaphore_keeps_its_name(world, snapshot, shm_name):
    server = Tied(world, "semaphore", shm_name)
    snapshot("save", "a", "-p", server.pid)
    ports = [beside(snapshot, server)[1] for _ in range(2)]
    assert [get(port) for port in (*ports, ports[0], server.port)] == ["1", "1", "2", "1"]


@pytest.mark.parametrize("kind", ["folder", "large file"])
def test_what_cannot_be_copied_is_refused_while_it_is_in_use(
    world, snapshot, disk, monkeypatch, kind
):
    monkeypatch.setattr(own_files, "LARGEST", 0)
    arguments = (
        ["locking_a_folder", disk] if kind == "folder" else ["counting", "locked", disk / "f"]
    )
    server = Tied(world, *arguments)
    Store(snapshot.path).save("a", server.pid)
    refusal = snapshot.start("a", f"--port={server.port}=0", status=1)
    assert refusal["code"] == "busy" and str(disk) in refusal["error"]
    server.popen.kill()
    server.popen.wait()
    snapshot.start("a")
    assert get(server.port) in ("intact", "1")


def test_without_mount_namespaces_one_replica_still_starts(world, snapshot, shm_name, monkeypatch):
    server = Tied(world, "counting", "locked", f"/dev/shm/{shm_name}")
    monkeypatch.setattr(mounts, "_unshare", lambda: False)
    for name in ("LD_LIBRARY_PATH", "STANDIN_DIR"):
        monkeypatch.setenv(name, world.env[name])
    store = Store(snapshot.path)
    with pytest.raises(Refused, match="without stopping it"):
        store.save("a", server.pid, stop=True)
    assert "not tried out" in store.save("a", server.pid).notes[0]
    server.popen.kill()
    server.popen.wait(30)
    replica = store.start("a", log=snapshot.log)
    try:
        assert get(server.port, "/health") == "up" and not mounts.is_replica(replica.pid)
        with pytest.raises(Refused, match="cannot listen"):
            store.start("a", log=snapshot.log)
    finally:
        kill(replica.pid)
