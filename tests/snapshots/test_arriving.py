"""A start that pulls its snapshot loads the GPU's memory while that arrives."""

import shutil

import pytest

from ckptscope import Store
from ckptscope.checkpoint.host import killing, procfs
from ckptscope.checkpoint.shim import store as shims_store
from ckptscope.store.remote.in_folder import FolderBucket
from support.snapshots import SERVER, Server, get, harmed, needs_criu
from support.standin import wait_for

pytestmark = needs_criu


def pushed(world, snapshot, disk, *flags):
    server = Server(world, *flags)
    snapshot("save", "a", "-p", server.pid, "--stop")
    snapshot("push", "a", url := f"file://{disk}/bucket")
    shutil.rmtree(snapshot.path)
    server.popen.wait(30)
    return server, url


def replicas(server):
    wanted = [*SERVER, str(server.port)]
    return [pid for pid in procfs.numbered("/proc") if procfs.command_line(pid) == wanted]


@pytest.mark.parametrize("flags", [[], ["--direct"]], ids=["staging", "direct"])
def test_the_shim_waits_for_chunks_that_are_yet_to_come(world, snapshot, disk, monkeypatch, flags):
    server, url = pushed(world, snapshot, disk, *flags)
    real_get, real_await, told = FolderBucket.get, shims_store.await_chunks, []

    def has_the_store_open():
        return told and str(snapshot.path) in procfs.descriptors(told[0]).values()

    def slow_get(bucket, key, most):
        if key.startswith("chunks/"):
            wait_for(has_the_store_open)
        return real_get(bucket, key, most)

    monkeypatch.setattr(FolderBucket, "get", slow_get)
    monkeypatch.setattr(shims_store, "await_chunks", lambda *a: told.append(a[0]) or real_await(*a))
    for name in ("LD_LIBRARY_PATH", "STANDIN_DIR"):
        monkeypatch.setenv(name, world.env[name])
    replica = Store(snapshot.path).start("a", pull=url, log=snapshot.log)
    try:
        assert get(server.port) == server.answer
        assert [each.name for each in Store(snapshot.path).snapshots()] == ["a"]
        assert Store(snapshot.path).verify() == []
    finally:
        killing.kill_trees([replica.pid])


def test_a_pull_that_fails_under_a_start_is_told_and_leaves_no_process(world, snapshot, disk):
    server, url = pushed(world, snapshot, disk, "--direct")
    with harmed(chunk := next(disk.glob("bucket/chunks/*")), "flipped"):
        failure = snapshot.start("a", "--pull", url, status=1)
    assert failure["code"] == "damaged" and f"{url}/chunks/{chunk.name}" in failure["error"]
    assert replicas(server) == [] and snapshot("list")["snapshots"] == []
    for _ in range(2):  # the second time, it is all there
        replica = snapshot.start("a", "--pull", url, f"--port={server.port}=0")
        assert get(replica["ports"][str(server.port)]) == server.answer
