"""No server stays on the GPU after its gateway is killed, and no state folder stops the service."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from ckptscope.checkpoint.host import procfs
from support.gateway import MODEL_MIB, SERVER, is_gone, model, room_for
from support.operating import needs_namespaces
from support.snapshots import needs_criu
from support.standin import MIB, wait_for

CHAT = "/v1/chat/completions"


def tenants(world):
    pids = (int(path.suffix[1:]) for path in world.folder.glob("tenant.*"))
    return {pid for pid in pids if not is_gone(pid)}


@needs_criu
def test_a_kill_during_a_start_from_a_snapshot_strands_nothing(world, serve, disk):
    room_for(world, 1)
    gateway = serve({"a": model(MODEL_MIB, snapshot=True)}, store=str(disk))
    gateway.chat("a")
    pid = gateway.row("a")["pid"]  # which its replicas have too
    gateway.ask("/admin/models/a/unload", b"")
    (world.folder / f"tenant.{pid}").unlink()
    world.faults("hold-restore", pid=pid)
    with suppress(OSError):
        (connection := gateway.connect()).request("GET", "/upstream/a/")
        stranded = world.holding()
    gateway.kill()
    connection.close()
    world.faults(pid=pid)
    gateway.start()
    wait_for(lambda: is_gone(stranded))
    assert tenants(world) == set()
    (world.folder / f"tenant.{pid}").unlink()
    gateway.chat("a")
    assert "snapshot" in gateway.events("swap", to="running")[0]["steps"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_worker_with_a_session_of_its_own_is_swapped_and_stopped(world, serve, is_killed):
    room_for(world, 1)
    script = '(setsid "$@" >/dev/null 2>&1 &); exec sleep 1000'
    models = {"a": {"cmd": ["sh", "-c", script, "sh", *SERVER, str(MODEL_MIB)]}}
    gateway = serve(models | {"b": model(MODEL_MIB)})
    worker = gateway.ask(CHAT, {"model": "a"})["id"]
    assert worker not in procfs.descendants(gateway.row("a")["pid"])
    gateway.chat("b")
    assert gateway.settled()["a"] == "parked"
    if is_killed:
        gateway.kill()
        gateway.start()
    assert gateway.ask(CHAT, {"model": "a"})["id"] == worker
    gateway.popen.terminate()
    assert gateway.popen.wait(30) == 0 and tenants(world) == set()


@pytest.mark.parametrize("change", ["link", "file", "state folder"])
def test_servers_are_adopted_though_the_file_or_the_folder_is_another(world, serve, change):
    room_for(world, 1)
    gateway = serve({"a": model(MODEL_MIB)})

    def release(name):
        copy = shutil.copy(gateway.file, world.folder / name)
        gateway.file.unlink()
        gateway.file.symlink_to(copy)

    gateway.kill()
    release("first.yaml")
    gateway.start()
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    gateway.kill()
    if change == "link":
        release("second.yaml")
    elif change == "file":
        gateway.file = world.folder / "first.yaml"
    else:
        gateway.env["XDG_STATE_HOME"] = str(world.folder / "other")
    gateway.start()
    assert gateway.ask(CHAT, {"model": "a"})["id"] == pid and tenants(world) == {pid}


class SmallDisk:
    """A gateway whose state is on a disk of 8 MiB, which only it and its servers see."""

    def __init__(self, world, serve, models):
        (world.folder / "state").mkdir()
        self.mounted_at = world.folder / "state"
        mount = f'mount -t tmpfs -o size=8M none {self.mounted_at} && exec "$@"'
        self.gateway = serve(models, under=["unshare", "--mount", "sh", "-c", mount, "sh"])
        self.folder = Path(f"/proc/{self.gateway.popen.pid}/root{self.mounted_at}")

    def remount(self, option):
        inside = ["nsenter", "--mount", "--target", str(self.gateway.popen.pid)]
        subprocess.run([*inside, "mount", "-o", f"remount,{option}", self.mounted_at], check=True)

    def records(self):
        return {int(path.stem) for path in self.folder.glob("**/serve/*/*.json")}


@needs_namespaces
@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_models_are_served_without_a_state_folder_and_it_catches_up(world, serve, trouble):
    room_for(world, 1)
    disk = SmallDisk(world, serve, {"a": model(MODEL_MIB), "b": model(MODEL_MIB, swap="restart")})
    gateway = disk.gateway
    try:
        if trouble == "full":
            with pytest.raises(OSError, match="No space"):
                (disk.folder / "filler").write_bytes(bytes(9 * MIB))
        else:
            disk.remount("ro")
        for name in "abab":
            gateway.chat(name)
        wait_for(lambda: "Cannot keep the records" in str(gateway.events("notice")))
        assert disk.records() == set()
        disk.remount("rw,size=16M")
        wait_for(lambda: disk.records() == {gateway.row(name)["pid"] for name in "ab"})
    finally:
        gateway.popen.terminate()
        assert gateway.popen.wait(30) == 0
    assert tenants(world) == set()


@needs_namespaces
def test_a_log_is_trimmed_on_a_disk_that_is_nearly_full(world, serve):
    script = 'seq 1000000; echo the end; exec "$@"'
    disk = SmallDisk(world, serve, {"a": {"cmd": ["sh", "-c", script, "sh", *SERVER]}})
    try:
        disk.gateway.chat("a")
        wait_for(lambda: shutil.disk_usage(disk.folder).used < MIB)
        assert disk.gateway.ask("/admin/models/a/log").endswith(b"1000000\nthe end\n")
    finally:
        disk.gateway.popen.terminate()
        disk.gateway.popen.wait(30)
